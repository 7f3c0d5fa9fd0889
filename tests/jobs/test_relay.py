"""One run of a job, through the real HTTP client, against an engine that says what the test tells it to."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from vllm_worker.engine.client import Client, NoAnswerError
from vllm_worker.engine.protocol import Facts
from vllm_worker.failures import Failure
from vllm_worker.jobs import relay, replies
from vllm_worker.jobs.calls import Call
from vllm_worker.jobs.job import Job
from vllm_worker.jobs.merging import merged
from vllm_worker.jobs.sse import Event

USAGE = {"prompt_tokens": 5, "completion_tokens": 3}


def token(text, **more):
    return Event({"id": "a", "choices": [{"index": 0, "text": text, "finish_reason": None}]} | more)


@contextlib.asynccontextmanager
async def engine_that(handle, folder):
    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    await web.UnixSite(runner, folder / "s").start()
    client = Client(folder / "s")
    try:
        process = SimpleNamespace(usage_listeners={})
        facts = Facts(2048, 8, 0, True)
        yield SimpleNamespace(client=client, process=process, gpu="", facts=facts, parses_reasoning=False)
    finally:
        await client.close()
        await runner.cleanup()


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("s")  # a socket's path must be short


def job_for(send, stream=True):
    body = {"model": "m", "prompt": "Hi", "stream": stream}
    return Job(id="job", call=Call("/v1/completions", body), send=send, body=body)


def streaming(*parts):
    """A part is an event, or something to wait for."""

    async def handle(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            await (response.write(part.encode()) if isinstance(part, Event) else part.wait())
        return response

    return handle


async def test_each_event_is_sent_once_and_counted(folder):
    sent, first_is_sent = [], asyncio.Event()

    async def send(events):
        sent.extend(events)
        first_is_sent.set()

    job = job_for(send)
    handle = streaming(token("a"), first_is_sent, token("b"), token("c", usage=USAGE), Event(None))
    async with engine_that(handle, folder) as engine:
        await relay.attempt(job, engine)
    assert "".join(choice["text"] for event in sent for choice in event.choices) == "abc"
    assert ([event.data for event in sent].count(None), job.usage.prompt_tokens, job.usage.tokens) == (1, 5, 3)


def test_usage_is_kept_when_events_are_joined():
    (joined,) = merged([token("a", usage={"completion_tokens": 1}), token("b", usage=USAGE)])
    assert (joined.choices[0]["text"], joined.data["usage"]) == ("ab", USAGE)


async def test_a_stream_that_ends_without_its_last_event_is_no_answer(folder):
    async with engine_that(streaming(token("a")), folder) as engine:
        with pytest.raises(NoAnswerError):
            await relay.attempt(job_for(lambda events: asyncio.sleep(0)), engine)


@pytest.mark.parametrize("moment", ["before the headers", "while it reads", "while it uploads"])
async def test_a_wait_ends_with_the_engine_though_its_socket_stays_open(folder, moment):
    uploads = []

    async def send(events):
        if moment == "while it reads":
            asyncio.get_running_loop().call_later(0.01, engine.client.hang_up)
        else:
            await engine.client.close()
        uploads.append("whole")

    async def say_nothing(request):
        engine.client.hang_up()
        await asyncio.Event().wait()

    handle = say_nothing if moment == "before the headers" else streaming(token("a"), asyncio.Event())
    async with engine_that(handle, folder) as engine, asyncio.timeout(10):
        with pytest.raises(NoAnswerError):
            await relay.attempt(job_for(send), engine)
    assert uploads == ["whole"] * (moment != "before the headers")


async def test_a_refusal_of_vllms_keeps_its_status_and_its_field(folder):
    async def refuse(request):
        return web.Response(status=422, text=json.dumps({"error": {"message": "It is bad.", "param": "body.n"}}))

    async with engine_that(refuse, folder) as engine:
        with pytest.raises(Failure) as raised:
            await relay.attempt(job_for(None, stream=False), engine)
    assert (raised.value.status, raised.value.param, raised.value.retryable) == (422, "n", False)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tool_choice": {"type": "auto"}}, None),
        ({"tool_choice": "auto", "response_format": {"type": "text"}}, None),
        ({"response_format": "verbose_json"}, None),
        ({"text": {"verbosity": "low"}, "output_config": {"effort": "high"}}, None),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"text": {"format": {"type": "json_object"}}}, "text"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs"),
    ],
)
def test_a_500_is_the_requests_only_if_it_has_a_grammar(body, param):
    failure = replies.on_a_live_engine(replies.error_of_response("/v1/messages", 500, b"{}"), body)
    assert (failure.param, failure.code) == (param, "invalid_request" if param else "internal_error")
