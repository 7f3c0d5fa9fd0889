"""One job, from its input to its answer."""

import math
import os
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import aiohttp
import orjson

from vllm_worker.failures import Failure, quoted
from vllm_worker.jobs import replies, routes, sse
from vllm_worker.jobs.calls import Body, Call, printable
from vllm_worker.jobs.continuation import Continuation
from vllm_worker.jobs.limits import as_batch, sequence_count
from vllm_worker.jobs.preparation import Request, prepare
from vllm_worker.jobs.sse import Event, merged
from vllm_worker.logs import log
from vllm_worker.startup.launcher import Engine


@dataclass(frozen=True)
class Slot:
    notice_s: float = 0  # how long before its last token `on_ending` is wanted; 0 for never
    on_ending: Callable[[], None] = lambda: None
    on_answered: Callable[[], None] = lambda: None  # the engine is done with the call; uploads remain


UNWATCHED = Slot()


@dataclass
class Timing:
    began_s: float
    admitted_s: float | None = None
    first_token_s: float | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    replays: int = 0
    model: str | None = None  # or the adapter; only a name that was served
    reply_id: str | None = None

    def milliseconds(self) -> dict[str, int]:
        now_s = time.monotonic()
        admitted_s = self.admitted_s or now_s
        spans_s = {"wait_ms": admitted_s - self.began_s, "total_ms": now_s - self.began_s}
        if self.first_token_s:
            spans_s["first_token_ms"] = self.first_token_s - admitted_s
        return {name: round(1000 * seconds) for name, seconds in spans_s.items()}


def worker_report(timing: Timing, gpu: str) -> dict[str, Any]:
    worker_id = os.environ.get("RUNPOD_POD_ID") or socket.gethostname()
    return {"id": worker_id, "gpu": gpu, "replays": timing.replays} | timing.milliseconds()


def log_job(job_id: str, outcome: str, call: Call | None, timing: Timing | None, failure: Failure | None) -> None:
    fields: dict[str, Any] = {"route": call and call.route}
    if timing:
        fields |= {"reply_id": timing.reply_id, "model": timing.model, "tokens_in": timing.prompt_tokens}
        fields |= {"tokens_out": timing.tokens, "replays": timing.replays} | timing.milliseconds()
    fields["reason"] = failure and failure.loggable_reason
    fields = {name: value for name, value in fields.items() if value is not None}
    pairs = " ".join(f"{name}={value!r}" for name, value in fields.items())
    log.info(
        "job %r %s: %s",
        job_id[:64],
        outcome,
        pairs,
        extra={"fields": {"job": job_id[:64], "outcome": outcome} | fields},
    )


Send = Callable[[list[Event]], Awaitable[None]]

_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_MOST_INPUTS_MEASURED = 32


class Exchange:
    def __init__(
        self,
        call: Call,
        send: Send,
        *,
        paced: bool,
        job_id: str | None = None,
        timing: Timing | None = None,
        slot: Slot = UNWATCHED,
    ) -> None:
        self.timing = timing or Timing(time.monotonic())
        # vLLM builds the ids of its reply and of its trace from this.
        self._headers = call.trace_headers | ({"X-Request-Id": printable(job_id)} if job_id else {})
        self._call, self._send, self._paced, self._slot = call, send, paced, slot
        self._request: Request | None = None
        self._continuation: Continuation | None = None

    @property
    def can_go_on(self) -> bool:
        return self._continuation is None or self._continuation.is_possible

    async def prepare(self, engine: Engine) -> Request:
        self._request = self._request or await prepare(self._call, engine)
        return self._request

    async def attempt(self, engine: Engine) -> Any:
        """Gives the reply, or None after a stream. Raises Failure, NoAnswerError or DivergedError."""
        self.timing.admitted_s = self.timing.admitted_s or time.monotonic()
        request = await self.prepare(engine)
        try:
            try:
                return await self._ask(engine, request.body)
            except Failure as refusal:
                if not await self._shorten_default_length(engine, request, refusal):
                    raise await self._with_the_input_at_fault(engine, request.body or {}, refusal) from None
            return await self._ask(engine, request.body)
        except (aiohttp.ClientError, ValueError) as error:
            raise replies.no_answer(f"broke off its answer ({type(error).__name__})") from error

    async def _shorten_default_length(self, engine: Engine, request: Request, refusal: Failure) -> bool:
        """A length that the caller did not ask for must not get a long prompt refused."""
        has_begun = self.timing.first_token_s is not None
        if not (request.body and request.has_default_length and replies.is_about_length(refusal)) or has_begun:
            return False
        body, request.has_default_length, self._continuation = request.body, False, None
        if self._call.route == routes.CHAT:
            del body["max_tokens"]  # vLLM then takes what is left of the context
            return True
        longest = max([await _token_count(engine, body["model"], prompt) for prompt in as_batch(body.get("prompt"))])
        body["max_tokens"] = max(1, engine.facts.max_model_len - longest)
        return True

    async def _with_the_input_at_fault(self, engine: Engine, body: Body, refusal: Failure) -> Failure:
        """vLLM does not say which input of a batch is too long."""
        if engine.facts.generates or not replies.is_about_length(refusal):
            return refusal
        key = next((key for key in ("input", "documents", "text_2", "data_2") if key in body), "input")
        texts = enumerate(as_batch(body.get(key)))
        by_length = sorted(((len(text), n, text) for n, text in texts if isinstance(text, str | list)), reverse=True)
        for _, index, text in by_length[:_MOST_INPUTS_MEASURED]:
            if await _token_count(engine, body["model"], text) > engine.facts.max_model_len:
                refusal = replace(
                    refusal, message=f"{key}.{index} is too long. {refusal.message}", details={"index": index}
                )
                break
        return replace(refusal, fix="Shorten it, or send truncate_prompt_tokens=-1 to have it cut to the context.")

    async def _ask(self, engine: Engine, body: Body | None) -> Any:
        envelope = None
        if body is not None and self._call.stream:
            is_parsed = bool(body.get("tools")) or engine.parses_reasoning  # parsers are written for a token at a time
            self._continuation = self._continuation or Continuation(
                self._call.route, body, paced=self._paced, may_join=not is_parsed
            )
            body, envelope = self._continuation.next_request(), self._continuation.envelope()
        notice_s = self._slot.notice_s if _is_one_sequence(self._call.route, body or {}) else 0
        with engine.client.notice(notice_s, self._slot.on_ending) as asking:
            async with engine.client.request(self._call.route, body, self._headers | asking, envelope) as response:
                if not response.ok:
                    raise replies.error_of_response(self._call.route, response.status, await response.read())
                if self._continuation:
                    return await self._relay(response, self._continuation, body or {})
                content = await response.read()
        self._slot.on_answered()
        result = orjson.loads(content) if content else {"status": "ok"}  # /health has no body
        if error := replies.error_of_result(result):
            raise error
        self._count_tokens(result)
        self._note_beginning(result)
        return _one_model(result, self._call.model_id) if self._call.model_id else result

    def _note_beginning(self, first: Any) -> None:
        """With a reply, or with the first event of a stream."""
        if not isinstance(first, dict) or not (self._request and self._request.body):
            return
        inner = first.get("response") or first.get("message") or first
        self.timing.reply_id, self.timing.model = inner.get("id"), self._request.body["model"]
        if self._request.warning:
            first["warnings"] = [self._request.warning]

    async def _relay(self, response: aiohttp.ClientResponse, continuation: Continuation, body: Body) -> None:
        """Each read takes all that arrived during the last send, so nothing needs a queue or a timer."""
        parser, held = sse.Parser(), []
        is_audio = self._call.route in routes.AUDIO  # there, each half minute ends with a finish_reason
        unfinished = math.inf if is_audio else sequence_count(body)
        ended = False
        while not ended:
            if not (chunk := await response.content.readany()):
                raise replies.no_answer("ended its stream early")
            for event in parser.feed(chunk):
                if continuation.takes(event):
                    continue
                if error := replies.error_of_event(event):
                    raise error
                held.append(event)
                unfinished -= len([choice for choice in event.choices if choice.get("finish_reason")])
                ended = ended or event.data is None or event.data.get("type") in _LAST_EVENTS
            if ended:
                await response.read()  # the connection can then be used again
                self._slot.on_answered()
            # The role is followed at once by the first token, and the finish by usage and [DONE]. Each is one send.
            if held and (ended or (unfinished > 0 and not _is_opening(held[-1]))):
                events, held = merged(continuation.only_new(held)), []
                if events and self.timing.first_token_s is None:
                    self.timing.first_token_s = time.monotonic()
                    self._note_beginning(events[0].data)
                self.timing.tokens, self.timing.prompt_tokens = continuation.token_count, continuation.prompt_tokens
                for event in events[-2:]:
                    self._count_tokens(event.data)
                if events:
                    await self._send(events)

    def _count_tokens(self, result: Any) -> None:
        usage = result.get("response", result).get("usage") if isinstance(result, dict) else None
        if isinstance(usage, dict):
            self.timing.tokens = usage.get("completion_tokens") or usage.get("output_tokens") or self.timing.tokens
            self.timing.prompt_tokens = (
                usage.get("prompt_tokens") or usage.get("input_tokens") or self.timing.prompt_tokens
            )


def _is_one_sequence(route: str, body: Body) -> bool:
    """Then the call ends when that does."""
    return route in routes.RESUMABLE and sequence_count(body) == 1 and not body.get("use_beam_search")


def _one_model(listing: Body, model_id: str) -> Body:
    found: list[Body] = [model for model in listing["data"] if model["id"].strip("/") == unquote(model_id).strip("/")]
    if not found:
        fix = "Use a name that /v1/models lists."
        raise Failure("invalid_request", f"The model {quoted(model_id)} does not exist.", fix, http_status=404)
    return found[0]


def _is_opening(event: Event) -> bool:
    return any((choice.get("delta") or {}).get("role") for choice in event.choices)


async def _token_count(engine: Engine, model: str, prompt: Any) -> int:
    if isinstance(prompt, list):
        return len(prompt)
    async with engine.client.request(routes.TOKENIZE, {"model": model, "prompt": prompt}) as response:
        return int(orjson.loads(await response.read()).get("count", engine.facts.max_model_len))
