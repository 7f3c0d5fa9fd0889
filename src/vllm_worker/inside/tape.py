"""The tape of a stream: every output of the engine, as token ids, in the pieces in which vLLM's app got them.

New entries travel to the worker inside the stream, ahead of the events that they lead to. After a crash the worker
sends the tape back in the request's envelope. This works alike for every route, whatever its parsers hold back.
"""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_worker.engine.protocol import ENVELOPE_HEADER, MAY_JOIN, PACE_S, PROMPT_TOKENS, TAPE
from vllm_worker.inside.pace import Gatherer

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]


class Entry(NamedTuple):
    call: int  # a request with several prompts calls `generate` once for each
    choice: int
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class Tape:
    earlier: list[Entry]
    pace_s: float
    may_join: bool
    calls: int = 0
    prompt_tokens: int = 0
    new: list[Entry] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)

    def take_news(self) -> bytes:
        if not (self.new or self.flags):
            return b""
        news = json.dumps({TAPE: self.new, PROMPT_TOKENS: self.prompt_tokens, **dict.fromkeys(self.flags, True)})
        self.new, self.flags = [], set()
        return f"event: {TAPE}\ndata: {news}\n\n".encode()


current: ContextVar[Tape | None] = ContextVar("tape", default=None)


class TapeMiddleware:
    def __init__(self, app: Callable[[AsgiMessage, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        envelope_bytes = int(dict(scope.get("headers", ())).get(ENVELOPE_HEADER.encode(), 0))
        if not envelope_bytes:
            return await self._app(scope, receive, send)
        content = bytearray()
        while len(content) < envelope_bytes:
            if (message := await receive())["type"] != "http.request":
                return None
            content += message["body"]
        envelope = json.loads(content[:envelope_bytes])
        tape = Tape([Entry(*entry) for entry in envelope[TAPE]], envelope[PACE_S], envelope[MAY_JOIN])
        unread = [{**message, "body": bytes(content[envelope_bytes:])}]

        async def receive_rest() -> AsgiMessage:
            return unread.pop() if unread else await receive()

        token, response = current.set(tape), _Response(tape, send)
        try:
            return await self._app(scope, receive_rest, response.send)
        finally:
            response.close()
            current.reset(token)


class _Response:
    """Puts the tape's news ahead of each part of a stream."""

    def __init__(self, tape: Tape, send: Send) -> None:
        self._tape, self._send, self._is_stream = tape, send, False
        self._gatherer = Gatherer(tape.pace_s, self._send_body) if tape.pace_s and not tape.may_join else None

    async def send(self, message: AsgiMessage) -> None:
        content, has_more = message.get("body", b""), message.get("more_body", False)
        if not self._is_stream:
            self._is_stream = message.get("status") == 200
            await self._send(message)
        elif not self._gatherer:
            await self._send_body(content, has_more)
        elif has_more:
            await self._gatherer.add(content)
        else:
            await self._send_body(await self._gatherer.take_rest() + content, has_more=False)

    async def _send_body(self, content: bytes, has_more: bool = True) -> None:
        await self._send(
            {"type": "http.response.body", "body": self._tape.take_news() + content, "more_body": has_more}
        )

    def close(self) -> None:
        if self._gatherer:
            self._gatherer.close()
