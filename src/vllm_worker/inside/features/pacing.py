"""The feature `pacing`: a stream on its way to RunPod's queue sends no more often than it can be uploaded.

Outputs that come between two sends are joined, which saves a JSON event for each token. Where a parser needs them one
by one, only their events are sent in batches.
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from vllm_worker.engine import protocol
from vllm_worker.inside import features
from vllm_worker.inside.features import App, AsgiMessage, Feature, Generate, Hook, Outputs, Receive, Send

# An upload costs the worker as much as dozens of tokens do, so many streams each send less often.
_UPLOADS_PER_S = 250
_SLOWEST_PACE_S = 0.1
_EAGER_SENDS = 3  # the first text may follow an opening event, and a token that a parser hides

_join_for_s: ContextVar[float] = ContextVar("join_for_s", default=0)


class Pacing(Feature):
    hooks = (features.GENERATE, Hook("vllm.outputs:RequestOutput", "add", ("next_output", "aggregate")))

    def configure(self, args: argparse.Namespace) -> None:
        features.add_middleware(args, PacingMiddleware)

    def wrap_generate(self, generate: Generate, engine: Any) -> Generate:
        def generate_paced(*args: Any, **kwargs: Any) -> Outputs:
            outputs = generate(*args, **kwargs)
            return _joined(outputs, _join_for_s.get()) if _join_for_s.get() else outputs

        return generate_paced


class Pace:
    _under_way: ClassVar[set["Pace"]] = set()

    def __init__(self, least_s: float) -> None:
        self._least_s = least_s
        self._due_s = 0.0
        self._under_way.add(self)

    def seconds_to_wait(self) -> float:
        return max(0, self._due_s - time.monotonic())

    def note_sent(self) -> None:
        rest_s = max(self._least_s, len(self._under_way) / _UPLOADS_PER_S)
        self._due_s = time.monotonic() + min(rest_s, _SLOWEST_PACE_S)

    def close(self) -> None:
        self._under_way.discard(self)


async def _joined(outputs: Outputs, least_s: float) -> Outputs:
    """The first and the last output never wait."""
    held = None
    pace = Pace(least_s)
    try:
        async with aclosing(outputs):
            async for output in outputs:
                if held is None:
                    held = output
                else:
                    held.add(output, aggregate=True)
                if held.finished or not pace.seconds_to_wait():
                    pace.note_sent()
                    yield held
                    held = None
    finally:
        pace.close()


class Batcher:
    """Sends a stream's bytes in batches."""

    def __init__(self, least_s: float, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._pace = Pace(least_s)
        self._send = send
        self._held: list[bytes] = []
        self._sends = 0
        self._sending = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None

    async def add(self, content: bytes) -> None:
        async with self._sending:  # a slow reader holds up the stream, as it would without this
            self._held.append(content)
            if self._timer is None:
                self._timer = asyncio.create_task(self._send_when_due())

    async def take_rest(self) -> bytes:
        async with self._sending:
            self.close()
            return b"".join(self._held)

    def close(self) -> None:
        self._pace.close()
        if self._timer:
            self._timer.cancel()

    async def _send_when_due(self) -> None:
        await asyncio.sleep(self._pace.seconds_to_wait())
        async with self._sending:
            batch = b"".join(self._held)
            self._held.clear()
            self._timer = None
            self._sends += 1
            if self._sends >= _EAGER_SENDS:
                self._pace.note_sent()
            await self._send(batch)


@dataclass
class PacingMiddleware:
    app: App

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        _join_for_s.set(float(features.header(scope, protocol.JOIN_HEADER) or 0))
        batch_for_s = features.header(scope, protocol.BATCH_HEADER)
        if batch_for_s is None:
            return await self.app(scope, receive, send)

        async def send_batch(content: bytes) -> None:
            await send({"type": "http.response.body", "body": content, "more_body": True})

        async def send_in_batches(message: AsgiMessage) -> None:
            if message["type"] != "http.response.body":
                await send(message)
            elif message.get("more_body"):
                await batcher.add(message.get("body", b""))
            else:
                await send({**message, "body": await batcher.take_rest() + message.get("body", b"")})

        batcher = Batcher(float(batch_for_s), send_batch)
        try:
            return await self.app(scope, receive, send_in_batches)
        finally:
            batcher.close()


FEATURE = Pacing()
