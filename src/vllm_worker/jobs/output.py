"""What a queued job uploads: chunks for /stream, and the result for /status.

The output of a prompt or messages job has OpenAI's keys and the older workers' keys in one object.
"""

from collections.abc import Iterator
from typing import Any

import orjson

from vllm_worker.config.settings import Settings
from vllm_worker.failures import Code, Failure
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import Body, Call
from vllm_worker.jobs.limits import batch_length, choice_count
from vllm_worker.jobs.sse import Event
from vllm_worker.jobs.stream_copy import StreamCopy


def with_old_keys(result: Body, warnings: tuple[str, ...]) -> Body:
    choices = [choice | {"tokens": [_text_of(choice)]} for choice in result["choices"]]
    usage = result.get("usage") or {}
    usage = usage | {"input": usage.get("prompt_tokens", 0), "output": usage.get("completion_tokens", 0)}
    all_warnings = [*warnings, *result.get("warnings", ())]
    return result | {"choices": choices, "usage": usage} | ({"warnings": all_warnings} if all_warnings else {})


def _text_of(choice: Body) -> str:
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


class PlainStream:
    """Turns each batch of a stream into one object that has every choice, in order, and the usage so far."""

    def __init__(self, choice_count: int, *, is_chat: bool, warnings: tuple[str, ...]) -> None:
        self._is_chat = is_chat
        self._warnings = warnings
        self._completion_tokens = [0] * choice_count
        self._usage: Body = {}

    def fold(self, events: list[Event]) -> Body:
        count = len(self._completion_tokens)
        choices = [{"index": index, "finish_reason": None} | self._empty() for index in range(count)]
        header: Body = {}
        for event in events:
            header |= {key: value for key, value in (event.data or {}).items() if value is not None}
            for choice in event.choices:
                _extend(choices[choice["index"]], choice)
            if event.data and event.data.get("usage"):
                self._count(event.data["usage"], event.choices)
        warnings = self._warnings
        self._warnings = ()
        return with_old_keys(header | {"choices": choices, "usage": self._usage}, warnings)

    def _empty(self) -> Body:
        return {"delta": {"content": ""}} if self._is_chat else {"text": ""}

    def _count(self, usage: Body, choices: list[Body]) -> None:
        """vLLM counts each choice by itself, until the last event."""
        if choices:
            self._completion_tokens[choices[0]["index"]] = usage["completion_tokens"]
            total = sum(self._completion_tokens)
            usage = usage | {"completion_tokens": total, "total_tokens": usage["prompt_tokens"] + total}
        self._usage = usage


def _extend(total: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        before = total.get(key)
        if isinstance(value, dict):
            total[key] = before or {}
            _extend(total[key], value)
        elif isinstance(value, list):
            total[key] = before or []
            total[key].extend(value)
        elif isinstance(value, str) and key in ("text", "content", "reasoning"):
            total[key] = (before or "") + value
        elif value is not None:
            total[key] = value


MAX_CHUNK_BYTES = 1_000_000  # RunPod's limit


def error_event(route: str, failure: Failure) -> Event:
    """Puts the failure under "error", where OpenAI's and Anthropic's clients look."""
    if route in (routes.MESSAGES, routes.RESPONSES):
        return Event({"type": "error", "error": failure.to_dict()}, "error")
    return Event({"error": failure.to_dict()})


def result_too_large(what: str, fix: str = "Ask for less: fewer tokens, choices, logprobs or inputs.") -> Failure:
    return Failure(Code.RESULT_TOO_LARGE, what, fix)


class JobOutput:
    """Makes the JSON bodies to upload. The result repeats a stream with all of its text joined, so it is small."""

    def __init__(self, call: Call, settings: Settings) -> None:
        self._call = call
        self._max_result_bytes = settings.max_result_bytes
        self._as_objects = call.plain and settings.plain_stream_format == "objects"
        self._as_chunks = not (call.plain or settings.raw_openai_output) and call.route in (
            routes.CHAT,
            routes.COMPLETIONS,
        )
        self._copy = StreamCopy(settings.max_result_bytes)
        self._plain: PlainStream | None = None

    def chunks(self, events: list[Event]) -> list[bytes]:
        if self._as_objects:
            self._plain = self._plain or self._new_plain_stream()
        bodies = list(self._bodies(events))
        self._copy.add(events)  # only now, as it changes them
        return bodies

    def error_chunk(self, failure: Failure) -> bytes:
        event = error_event(self._call.route, failure)
        return _body(event.data if self._as_objects else self._item([event], None))

    def reply_chunk(self, reply: Any) -> bytes | None:
        """An unstreamed reply is on /stream too, if it fits. One JSON value cannot be split."""
        body = _body(self._reply_item(reply))
        return body if len(body) <= MAX_CHUNK_BYTES else None

    def result(self, reply: Any, worker: dict[str, Any] | None = None) -> bytes:
        if not self._call.stream:
            body = self._result_of(self._reply_item(reply), worker)
            self._check_size(len(body))
            return body
        body = self._result_of(self._copied_stream(), worker)
        for _ in range(2):  # escaping makes it larger than its events
            if len(body) > self._max_result_bytes:
                self._copy.shorten()
                body = self._result_of(self._copied_stream(), worker)
        return body

    def result_without_the_copy(self, worker: dict[str, Any]) -> bytes:
        self._copy.keep_only_the_end()
        return self._result_of(self._copied_stream(), worker)

    def _copied_stream(self) -> Any:
        events = self._copy.events
        if self._copy.warning:
            events = [Event({"choices": [], "warnings": [self._copy.warning]}), *events]
        return self._item(events, self._new_plain_stream() if self._as_objects else None)

    def _result_of(self, item: Any, worker: dict[str, Any] | None) -> bytes:
        if isinstance(item, dict) and self._call.plain and worker is not None:
            item["worker"] = worker
        if isinstance(item, dict) and self._call.metadata is not None:
            item["metadata"] = self._call.metadata
        return _body([item])

    def _reply_item(self, reply: Any) -> Any:
        return with_old_keys(reply, self._call.warnings) if self._call.plain else reply

    def _item(self, events: list[Event], plain: PlainStream | None) -> Any:
        if plain:
            return plain.fold(events)
        if self._as_chunks:
            return [event.data for event in events if event.data is not None]
        return b"".join(event.encode() for event in events).decode()

    def _bodies(self, events: list[Event]) -> Iterator[bytes]:
        # Halved by the size of the SSE text, which escaping can at most double. Folding cannot be undone afterwards.
        if len(events) > 1 and sum(len(event.encode()) for event in events) > MAX_CHUNK_BYTES // 3:
            middle = len(events) // 2
            yield from self._bodies(events[:middle])
            yield from self._bodies(events[middle:])
        elif any(event.data for event in events) or not (self._as_objects or self._as_chunks):
            body = _body(self._item(events, self._plain))
            if len(body) > MAX_CHUNK_BYTES:
                raise result_too_large("One event of the stream is larger than RunPod's 1 MB.", "Send it unstreamed.")
            yield body

    def _new_plain_stream(self) -> PlainStream:
        body = self._call.body or {}
        count = choice_count({"n": body.get("n", body.get("num_return_sequences"))}) * batch_length(body.get("prompt"))
        return PlainStream(count, is_chat=self._call.route == routes.CHAT, warnings=self._call.warnings)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes <= self._max_result_bytes:
            return
        what = f"The result is larger than {self._max_result_bytes:,} bytes (MAX_RESULT_BYTES)."
        if self._call.route == "/v1/embeddings" and (self._call.body or {}).get("encoding_format") != "base64":
            raise result_too_large(
                what, "Set encoding_format to base64, which takes a third of the room, or send fewer inputs."
            )
        raise result_too_large(what)


def _body(output: Any) -> bytes:
    return orjson.dumps({"output": output})
