"""What callers get of the engine's answer, through the queue and over HTTP. The engine is a script."""

import asyncio
import contextlib
import json

import aiohttp
import pytest
from aiohttp import web

from benchmarks.rig import free_port
from tests.support.endpoint import chat, events_in
from tests.support.processes import wait_until
from tests.support.scripted import REPLY, scripted
from vllm_worker.config.access import why_closed
from vllm_worker.failures import invalid_request
from vllm_worker.jobs.sse import Event
from vllm_worker.jobs.tenants import with_own_caches
from vllm_worker.serving import polls
from vllm_worker.serving.delivery import End, finish
from vllm_worker.serving.http import HttpServer
from vllm_worker.serving.queue import Dispatcher

CHAT = chat()["openai_input"]
LISTING = {"data": [{"id": "m"}, {"id": "acme/private", "root": "/its/path", "parent": "m"}]}


async def breaking_off(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(Event({"id": "a", "choices": [{"index": 0, "delta": {"content": "Hi"}}]}).encode())
    await asyncio.sleep(0.05)
    await response.write(Event({"error": {"message": "It broke.", "code": 500}}).encode())
    return response


async def test_a_plain_job_has_the_old_workers_keys_too(schema):
    async with scripted(schema) as world:
        result = await world.run({"prompt": "Hi", "metadata": {"row": 7}})
    assert (result["usage"]["input"], result["usage"]["output"]) == (5, 3)
    assert (result["choices"][0]["tokens"], result["metadata"], result["worker"]["replays"]) == (["Hi"], {"row": 7}, 0)
    assert world.chunks[0]["choices"] == result["choices"]


async def test_a_stream_that_fails_ends_with_its_error(schema):
    async with scripted(schema) as world:
        world.answer = breaking_off
        failure = await world.run(chat(stream=True))
    text, error = events_in(world.chunks)
    assert (text["choices"][0]["delta"], error) == ({"content": "Hi"}, {"error": failure})


async def test_a_result_that_is_too_large_fails(schema):
    async with scripted(schema, MAX_RESULT_BYTES="50") as world:
        assert (await world.run(chat()))["code"] == "result_too_large"


async def test_a_copy_of_a_stream_that_runpod_refuses_is_shortened():
    posts = []

    async def post(job_id, body):
        posts.append(body)
        if body == b"whole":
            raise aiohttp.ClientResponseError(None, (), status=413)

    await finish("job", End(b"whole", shortened=lambda: b"short"), post)
    assert posts == [b"whole", b"short"]


@pytest.mark.parametrize(("env", "names"), [({}, ["m", "acme/private"]), ({"LORA_SOURCES": "acme"}, ["m"])])
async def test_an_adapter_that_a_caller_has_named_is_not_listed(schema, env, names):
    async with scripted(schema, **env) as world:
        world.answer = lambda request: web.json_response(LISTING)
        assert [model["id"] for model in (await world.run({"route": "/v1/models"}))["data"]] == names
        world.answer = lambda request: web.Response(text='vllm:lora_requests_info{running="acme/private"} 1\n')
        assert ("acme/private" in await world.run({"route": "/metrics"})) == (not env)


@contextlib.asynccontextmanager
async def over_http(schema, **env):
    port = free_port()
    async with (
        scripted(schema, lambda worker: HttpServer(worker).run(port), WORKER_MODE="http", **env) as world,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as world.session,
    ):
        while not world.worker.supervisor.engine:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.02)
        yield world


@pytest.mark.parametrize(("status", "should_retry"), [(400, "false"), (503, "true")])
async def test_a_client_is_told_whether_to_retry(schema, status, should_retry):
    async with over_http(schema) as world:
        world.answer = lambda request: web.json_response({"error": {"message": "No.", "code": status}}, status=status)
        async with world.session.post("/v1/chat/completions", json=CHAT) as response:
            assert response.headers["x-should-retry"] == should_retry
            assert ("Retry-After" in response.headers) == (should_retry == "true")


async def test_each_key_has_its_own_prefix_cache_and_none_reaches_vllm(schema):
    async with over_http(schema, API_KEY='["first-key", "second-key"]') as world:
        for key in ("first-key", "second-key", "first-key"):
            headers = {"Authorization": f"Bearer {key}", "x-api-key": key}
            (await world.session.post("/v1/chat/completions", json=CHAT | {"cache_salt": "a"}, headers=headers)).close()
    first, second, again = (body["cache_salt"] for _, body, _ in world.requests)
    assert first == again != second
    assert "-key" not in str([list(headers.values()) for *_, headers in world.requests])


async def test_a_closed_worker_answers_the_ping_and_tells_every_other_caller_what_to_set(schema):
    async with over_http(schema) as world:
        world.worker.closed = why_closed(world.worker.settings.model_copy(update={"http_host": "192.0.2.1"}), {})
        assert (await world.session.get("/ping")).status == 200
        for path in ("/v1/models", "/metrics", "/health"):
            assert "ALLOW_NO_API_KEY" in await (await world.session.get(path)).text()
    assert world.requests == []


class Queue:
    """In place of sdk.JobApi."""

    def __init__(self):
        self.replies = asyncio.Queue()
        self.stops = asyncio.Queue()
        self.asked = []
        self.held = set()
        self.ends = []
        self.takes_results = asyncio.Event()
        self.takes_results.set()
        self.hold = self.held.add
        self.release = self.held.remove
        self.stopped_ids = self.stops.get

    async def take(self, count, on_reply):
        self.asked.append(count)
        return await self.replies.get()

    async def post_result(self, job_id, body):
        await self.takes_results.wait()
        self.ends.append(json.loads(body))

    async def post_chunk(self, job_id, body): ...

    async def keep_heartbeat(self): ...

    async def close(self): ...

    def hand_over(self, job_id="a"):
        self.replies.put_nowait([{"id": job_id, "input": chat()}])


@contextlib.asynccontextmanager
async def behind_a_queue(schema, **env):
    queue = Queue()
    async with scripted(schema, lambda worker: Dispatcher(worker, queue).run(), **env) as world:
        yield world, queue


async def until(condition):
    await asyncio.to_thread(wait_until, condition, 5)


@pytest.fixture(autouse=True)
def quick_to_hang_up(monkeypatch):
    monkeypatch.setattr(polls, "LAST_WORD_S", 0.01)


async def test_a_job_is_in_the_heartbeat_and_gets_its_grace_period(schema):
    may_answer = asyncio.Event()

    async def slowly(request):
        await may_answer.wait()
        return web.json_response(REPLY)

    async with behind_a_queue(schema) as (world, queue):
        world.answer = slowly
        queue.hand_over()
        await until(lambda: world.requests)
        assert queue.held == {"a"}
        world.worker.end()
        await asyncio.sleep(0.1)
        may_answer.set()
    assert (queue.ends, queue.held, world.main.result()) == ([{"output": [REPLY]}], set(), 0)


async def test_a_job_that_comes_again_while_its_result_is_uploaded_runs_once(schema):
    async with behind_a_queue(schema) as (world, queue):
        queue.takes_results.clear()
        for _ in range(2):
            queue.hand_over()
            await asyncio.sleep(0.1)
        queue.takes_results.set()
    assert (len(world.requests), queue.ends) == (1, [{"output": [REPLY]}] * 2)


async def test_a_job_whose_cancel_has_overtaken_it_does_not_run_but_a_retry_does(schema):
    async with behind_a_queue(schema) as (world, queue):
        for job_id, ends in (("cancelled", 0), ("a", 1), ("a", 2)):
            if job_id == "cancelled" or ends == 2:
                queue.stops.put_nowait([job_id])
                await asyncio.sleep(0.05)
            queue.hand_over(job_id)
            await asyncio.sleep(0.1)
            await until(lambda ends=ends: len(queue.ends) == ends)
    assert len(world.requests) == 2


async def test_replies_with_no_job_in_them_are_not_asked_for_in_a_hurry(schema):
    async with behind_a_queue(schema) as (_, queue):
        for _ in range(100):
            queue.replies.put_nowait([{}])
        await asyncio.sleep(0.3)
    assert len(queue.asked) <= 6


async def test_no_more_jobs_are_asked_for_than_the_memory_holds_at_their_largest(schema):
    async with behind_a_queue(schema, MAX_CONCURRENCY="128") as (world, queue):
        await until(lambda: len(queue.asked) == 2)
        assert sum(queue.asked) * 20_000_000 <= world.worker.memory.free_bytes


async def test_a_queued_job_counts_against_the_memory_while_it_runs(schema):
    async with scripted(schema) as world:
        free_bytes = [world.worker.memory.free_bytes]

        def answer(request):
            free_bytes.append(world.worker.memory.free_bytes)
            return web.json_response(REPLY)

        world.answer = answer
        await world.run({"prompt": "a" * 100_000})
        assert free_bytes[0] - free_bytes[1] >= 100_000
        assert world.worker.memory.free_bytes == free_bytes[0]


def test_two_callers_names_for_their_media_never_meet_in_vllms_cache():
    def name_for(tenant):
        body = {"messages": [{"role": "user", "content": [{"type": "image_url", "uuid": "logo"}]}]}
        return with_own_caches(body, tenant)["messages"][0]["content"][0]["uuid"]

    assert name_for("one") == name_for("one") != name_for("two")


async def test_a_job_that_could_not_be_read_fails_with_that_reason(schema):
    async with scripted(schema) as world:
        failure = await world.run(invalid_request("It has too many brackets.", "Send fewer."))
        assert (failure["message"], world.requests) == ("It has too many brackets.", [])


async def test_a_plain_stream_asks_for_its_usage_in_every_chunk(schema):
    async with scripted(schema) as world:
        world.answer = breaking_off
        await world.run({"messages": CHAT["messages"], "stream": True})
        assert world.requests[0][1]["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}
