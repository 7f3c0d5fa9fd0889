"""serving/sdk.py sends what the RunPod SDK's own functions send. If this fails, read the SDK's changes."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.endpoint import serving
from vllm_worker.clock import Clock
from vllm_worker.serving import sdk
from vllm_worker.tasks import Tasks

JOB = {"id": "a-job", "input": {}}
RESULT = {"output": "Hi"}
HEADERS = ("Authorization", "Content-Type", "charset", "X-Request-ID", "User-Agent")


class RunPod:
    def __init__(self):
        self.requests = []
        self.ports = []
        self.answer = lambda request: web.json_response([JOB] if "batch" in request.path else JOB)

    async def handle(self, request):
        content = await request.read()
        headers = {name: request.headers.get(name) for name in HEADERS}
        self.requests.append((request.method, request.path_qs, headers, content and json.loads(content)))
        self.ports.append(request.transport.get_extra_info("peername")[1])
        answer = self.answer(request)
        return await answer if asyncio.iscoroutine(answer) else answer


@pytest.fixture
async def runpod(monkeypatch):
    runpod = RunPod()
    async with serving(runpod.handle) as url:
        monkeypatch.setenv("RUNPOD_AI_API_KEY", "the-workers-key")
        monkeypatch.setenv("RUNPOD_WEBHOOK_POST_STREAM", "set")
        monkeypatch.setattr(sdk.rp_job, "JOB_GET_URL", f"{url}/job-take/w?gpu=x")
        monkeypatch.setattr(sdk.rp_http, "JOB_DONE_URL", f"{url}/job-done/w/$ID?gpu=x")
        monkeypatch.setattr(sdk.rp_http, "JOB_STREAM_URL", f"{url}/job-stream/w/$ID?gpu=x")
        runpod.clock = Clock()
        tasks = Tasks()
        runpod.api = sdk.JobApi(runpod.clock, tasks)
        yield runpod
        await runpod.api.close()
        await tasks.cancel_all(1)


async def test_our_requests_are_the_sdks(runpod):
    body = json.dumps(RESULT).encode()
    assert [await runpod.api.take(count, lambda: None) for count in (1, 3)] == [[JOB], [JOB]]
    await runpod.api.post_chunk("a-job", body)
    await runpod.api.post_result("a-job", body)
    ours = runpod.requests[:]
    runpod.requests.clear()

    async with sdk.http_client.AsyncClientSession() as session:
        for count in (1, 3):
            await sdk.rp_job.get_job(session, count)
        await sdk.rp_http.stream_result(session, RESULT, JOB)
        await sdk.rp_http.send_result(session, RESULT, JOB, is_stream=True)
    assert ours == runpod.requests


async def test_a_job_that_is_held_is_in_what_the_heartbeat_sends(runpod):
    runpod.api.hold("a-job")
    assert sdk.worker_state.JobsProgress().get_job_list() == "a-job"
    runpod.api.release("a-job")
    assert not sdk.worker_state.JobsProgress().get_job_list()


async def test_no_connection_is_used_again_after_a_pause(runpod):
    for is_after_a_pause in (False, False, True):
        if is_after_a_pause:
            runpod.clock.note_pause(10)
        await runpod.api.post_result("a-job", b"{}")
    first, second, third = runpod.ports
    assert first == second != third


@pytest.mark.parametrize("status", [200, 503])
async def test_a_reply_whose_body_is_cut_counts_by_its_status(runpod, status):
    async def cut_off(request):
        response = web.StreamResponse(status=status, headers={"Content-Length": "100"})
        await response.prepare(request)
        await response.write(b"{")
        await asyncio.sleep(0.02)
        request.transport.abort()
        return response

    runpod.answer = cut_off
    if status == 200:
        await runpod.api.post_chunk("a-job", b"{}")
        assert len(runpod.requests) == 1
    else:
        with pytest.raises(aiohttp.ClientResponseError):
            await runpod.api.post_chunk("a-job", b"{}")
