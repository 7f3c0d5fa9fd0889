"""One run of a job on one engine: its request goes to vLLM's app, and the answer comes back."""

import math
from contextlib import AbstractAsyncContextManager
from typing import Any
from urllib.parse import unquote

import aiohttp
import orjson
from multidict import CIMultiDict

from vllm_worker.engine.client import broken_off, no_answer
from vllm_worker.engine.engine import Engine
from vllm_worker.engine.protocol import USAGE_HEADER
from vllm_worker.failures import Failure
from vllm_worker.jobs import lengths, replies, routes, speech, sse, tenants
from vllm_worker.jobs.calls import Body, printable
from vllm_worker.jobs.continuation import Continuation, DivergedError
from vllm_worker.jobs.job import Job, PassOn
from vllm_worker.jobs.limits import sequence_count
from vllm_worker.jobs.merging import merged
from vllm_worker.jobs.sse import Event

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_EVENTS = "text/event-stream"


async def attempt(job: Job, engine: Engine) -> Any:
    """Returns the reply, or None after a stream. Raises Failure, NoAnswerError or DivergedError."""
    job.usage.note_admitted()
    job.gpu = engine.gpu
    job.features = engine.facts.features
    engine.process.usage_listeners[job.ticket.number] = job.note_usage
    try:
        try:
            return await _ask(job, engine)
        except Failure as refusal:
            # A length that the caller did not ask for must not get a long prompt refused.
            if not (job.has_default_length and refusal.cause.is_about_length and job.usage.first_token_s is None):
                raise await lengths.with_the_input_at_fault(refusal, job, engine) from None
        await lengths.shorten_length(job, engine)
        return await _ask(job, engine)
    except (aiohttp.ClientError, ValueError) as error:
        raise broken_off(error) from error
    finally:
        del engine.process.usage_listeners[job.ticket.number]


async def _ask(job: Job, engine: Engine) -> Any:
    call = job.call
    async with _request(job, engine) as response:
        if job.pass_on:
            job.reply_headers = list(response.headers.items())
        if job.pass_on and await _is_for_the_caller_as_it_is(job, response, engine):
            return await _pass_on(job, job.pass_on, response)
        if not response.ok:
            raise replies.error_of_response(call.route, response.status, await response.read(), engine.facts.tasks)
        if call.stream:
            assert job.continuation
            return await _relay_stream(job, response, job.continuation)
        content = await response.read()
    job.on_answered()

    reply = orjson.loads(content) if content else {"status": "ok"}  # /health has no body
    error = replies.error_of_result(reply)
    if error:
        raise error
    if call.route in routes.AUDIO and speech.lacks_word_times(call.body or {}, reply):
        job.warnings.append(speech.NO_WORD_TIMES)
    job.usage.note_end(reply)
    _note_beginning(job, reply)
    if call.route in routes.AUDIO:
        return speech.in_format(call.body or {}, reply)
    if call.route == routes.MODELS:
        reply = tenants.public_models(reply, engine)
    return _one_model(reply, call.model_id) if call.model_id else reply


def _request(job: Job, engine: Engine) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
    call = job.call
    headers = CIMultiDict(call.headers or ())
    # vLLM builds the ids of its reply and of its trace from this header, or else from the body's request_id.
    if job.id and ("X-Request-Id" in headers or not (job.body or {}).get("request_id")):
        headers["X-Request-Id"] = printable(job.id)

    if call.opened:
        if job.body is not None:
            headers["Content-Type"] = "application/json"
        content = call.opened.content if job.body is None else orjson.dumps(job.body)
        return engine.client.forward(call.opened.method, f"{call.route}?{call.opened.query}", content, headers)

    if "usage" in job.features:
        headers[USAGE_HEADER] = str(job.ticket.number)
    envelope = None
    if call.stream:
        continuation = _continuation_on(engine, job)
        continuation.rewind()
        envelope = continuation.envelope()
        if "pacing" in job.features:
            headers.update(continuation.pacing_headers())
    return engine.client.request(call.route, job.body, headers, envelope)


async def _is_for_the_caller_as_it_is(job: Job, response: aiohttp.ClientResponse, engine: Engine) -> bool:
    """That holds for the routes that a setting opens, for bytes, and for what the operator's middleware answers."""
    if response.status == 200 and not job.call.opened:
        usual_type = _EVENTS if job.call.stream else "application/json"
        return response.content_type != usual_type and response.content_length != 0
    if response.ok:
        return True
    content = await response.read()
    if replies.is_unknown_route(response.status, content):
        if job.call.opened:
            raise routes.not_served(job.call.route, job.call.opened.method)
        return False
    is_of_middleware = "middleware" in engine.deployment.options and not replies.is_vllms_error(content)
    return bool(job.call.opened or is_of_middleware) and not await engine.is_down()


async def _pass_on(job: Job, pass_on: PassOn, response: aiohttp.ClientResponse) -> None:
    content_type = response.headers.get("Content-Type", response.content_type)
    first = b"" if response.content_type == _EVENTS and response.ok else await response.read()
    job.has_passed_on = True
    await pass_on(response.status, content_type, first)
    async for chunk in response.content.iter_any():
        await pass_on(response.status, content_type, chunk)


def _continuation_on(engine: Engine, job: Job) -> Continuation:
    assert job.body is not None
    if job.continuation is None:
        is_parsed = bool(job.body.get("tools")) or engine.parses_reasoning  # parsers are written for a token at a time
        job.continuation = Continuation(job.call.route, job.body, paced=job.paced, may_join=not is_parsed)
    if "resume" not in engine.facts.features:
        job.continuation.do_without_tape()
    if not job.continuation.is_possible:  # it began on an engine that had the feature
        raise DivergedError
    return job.continuation


async def _relay_stream(job: Job, response: aiohttp.ClientResponse, continuation: Continuation) -> None:
    """Each read takes all that arrived during the last send, so nothing needs a queue or a timer."""
    parser = sse.Parser()
    held: list[Event] = []
    is_audio = job.call.route in routes.AUDIO  # there, each half minute ends with a finish_reason
    unfinished = math.inf if is_audio else sequence_count(job.body or {})
    ended = False
    while not ended:
        chunk = await response.content.readany()
        if not chunk:
            raise no_answer("ended its stream early")
        for event in parser.feed(chunk):
            if continuation.takes(event):
                continue
            error = replies.error_of_event(event)
            if error:
                raise error
            held.append(event)
            unfinished -= len([choice for choice in event.choices if choice.get("finish_reason")])
            ended = ended or event.data is None or event.data.get("type") in _LAST_EVENTS
        if ended:
            await response.read()  # the connection can then be used again
            job.on_answered()
        # The role is followed at once by the first token, and the finish by usage and [DONE]. Each is one send.
        if held and (ended or (unfinished > 0 and not _is_opening(held[-1]))):
            await _send(job, merged(continuation.only_new(held)), continuation)
            held = []


async def _send(job: Job, events: list[Event], continuation: Continuation) -> None:
    if not events:
        return
    if job.usage.first_token_s is None:
        job.usage.note_first_token()
        _note_beginning(job, events[0].data)
    job.usage.note_tape(continuation.prompt_tokens, continuation.token_count)
    for event in events[-3:]:  # the finish, the usage and [DONE]
        job.usage.note_end(event.data)
    await job.send(events)


def _note_beginning(job: Job, first: Any) -> None:
    """Takes a reply, or the first event of a stream."""
    if not isinstance(first, dict):
        return
    if job.warnings:
        first["warnings"] = job.warnings
    if job.body and not job.call.opened:
        inner = first.get("response") or first.get("message") or first
        job.reply_id = inner.get("id") if isinstance(inner, dict) else None
        job.model = job.body["model"]


def _one_model(listing: Body, model_id: str) -> Body:
    found: list[Body] = [model for model in listing["data"] if model["id"].strip("/") == unquote(model_id).strip("/")]
    if not found:
        raise replies.no_such_model(model_id)
    return found[0]


def _is_opening(event: Event) -> bool:
    return any((choice.get("delta") or {}).get("role") for choice in event.choices)
