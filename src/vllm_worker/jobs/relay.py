"""One run of a job on one engine: its request goes to vLLM's app, and the answer comes back."""

import math
import time
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import aiohttp
import orjson

from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.jobs import replies, routes, sse
from vllm_worker.jobs.calls import Body, printable
from vllm_worker.jobs.continuation import Continuation, DivergedError
from vllm_worker.jobs.job import Job
from vllm_worker.jobs.limits import as_batch, sequence_count
from vllm_worker.jobs.sse import Event
from vllm_worker.startup.launcher import Engine

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_MOST_INPUTS_MEASURED = 32


async def attempt(job: Job, engine: Engine) -> Any:
    """Returns the reply, or None after a stream. Raises Failure, NoAnswerError or DivergedError."""
    job.admitted_s = job.admitted_s or time.monotonic()
    job.gpu = engine.gpu
    job.features = engine.facts.features
    try:
        try:
            return await _ask(job, engine)
        except Failure as refusal:
            # A length that the caller did not ask for must not get a long prompt refused.
            if not (job.has_default_length and replies.is_about_length(refusal) and job.first_token_s is None):
                raise await _with_the_input_at_fault(refusal, job.body or {}, engine) from None
        await _shorten_default_length(job, engine)
        return await _ask(job, engine)
    except (aiohttp.ClientError, ValueError) as error:
        raise replies.no_answer(f"broke off its answer ({type(error).__name__})") from error


async def _ask(job: Job, engine: Engine) -> Any:
    call = job.call
    headers = dict(call.trace_headers)
    if job.id:
        headers["X-Request-Id"] = printable(job.id)  # vLLM builds the ids of its reply and of its trace from it
    envelope = None
    if call.stream:
        continuation = _continuation_on(engine, job)
        continuation.next_request()
        envelope = continuation.envelope()
        if "pacing" in job.features:
            headers |= continuation.pacing_headers()
    async with engine.client.request(call.route, job.body, headers, envelope) as response:
        if not response.ok:
            raise replies.error_of_response(call.route, response.status, await response.read())
        if call.stream:
            return await _relay_stream(job, response, continuation)
        content = await response.read()
    job.on_answered()
    reply = orjson.loads(content) if content else {"status": "ok"}  # /health has no body
    error = replies.error_of_result(reply)
    if error:
        raise error
    _count_tokens(job, reply)
    _note_beginning(job, reply)
    return _one_model(reply, call.model_id) if call.model_id else reply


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
            raise replies.no_answer("ended its stream early")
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
            await _send(job, sse.merged(continuation.only_new(held)), continuation)
            held = []


async def _send(job: Job, events: list[Event], continuation: Continuation) -> None:
    if not events:
        return
    if job.first_token_s is None:
        job.first_token_s = time.monotonic()
        _note_beginning(job, events[0].data)
    job.tokens = continuation.token_count or job.tokens
    job.prompt_tokens = continuation.prompt_tokens or job.prompt_tokens
    for event in events[-2:]:
        _count_tokens(job, event.data)
    await job.send(events)


def _note_beginning(job: Job, first: Any) -> None:
    """Takes a reply, or the first event of a stream."""
    if not (isinstance(first, dict) and job.body):
        return
    inner = first.get("response") or first.get("message") or first
    job.reply_id = inner.get("id")
    job.model = job.body["model"]
    if job.warning:
        first["warnings"] = [job.warning]


def _count_tokens(job: Job, reply: Any) -> None:
    usage = reply.get("response", reply).get("usage") if isinstance(reply, dict) else None
    if isinstance(usage, dict):
        job.tokens = usage.get("completion_tokens") or usage.get("output_tokens") or job.tokens
        job.prompt_tokens = usage.get("prompt_tokens") or usage.get("input_tokens") or job.prompt_tokens


async def _shorten_default_length(job: Job, engine: Engine) -> None:
    assert job.body is not None
    job.has_default_length = False
    if job.call.route == routes.CHAT:
        del job.body["max_tokens"]  # vLLM then takes what is left of the context
        return
    lengths = [await _token_count(engine, job.body["model"], prompt) for prompt in as_batch(job.body.get("prompt"))]
    job.body["max_tokens"] = max(1, engine.facts.max_model_len - max(lengths))


async def _with_the_input_at_fault(refusal: Failure, body: Body, engine: Engine) -> Failure:
    """vLLM does not say which input of a batch is too long."""
    if engine.facts.generates or not replies.is_about_length(refusal):
        return refusal
    refusal = replace(refusal, fix="Shorten it, or send truncate_prompt_tokens=-1 to have it cut to the context.")
    key = next((key for key in ("input", "documents", "text_2", "data_2") if key in body), "input")
    texts = {index: text for index, text in enumerate(as_batch(body.get(key))) if isinstance(text, str | list)}
    longest_first = sorted(texts, key=lambda index: len(texts[index]), reverse=True)
    for index in longest_first[:_MOST_INPUTS_MEASURED]:
        if await _token_count(engine, body["model"], texts[index]) > engine.facts.max_model_len:
            return replace(refusal, message=f"{key}.{index} is too long. {refusal.message}", details={"index": index})
    return refusal


async def _token_count(engine: Engine, model: str, prompt: Any) -> int:
    if isinstance(prompt, list):
        return len(prompt)
    async with engine.client.request(routes.TOKENIZE, {"model": model, "prompt": prompt}) as response:
        return int(orjson.loads(await response.read()).get("count", engine.facts.max_model_len))


def _one_model(listing: Body, model_id: str) -> Body:
    found: list[Body] = [model for model in listing["data"] if model["id"].strip("/") == unquote(model_id).strip("/")]
    if not found:
        fix = "Use a name that /v1/models lists."
        raise Failure(Code.INVALID_REQUEST, f"The model {quoted(model_id)} does not exist.", fix, http_status=404)
    return found[0]


def _is_opening(event: Event) -> bool:
    return any((choice.get("delta") or {}).get("role") for choice in event.choices)
