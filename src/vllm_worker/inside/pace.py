"""A stream on its way to RunPod's queue sends no more often than it can be uploaded."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import ClassVar

# An upload costs the worker as much as dozens of tokens do, so many streams each send less often.
_UPLOADS_PER_S, _SLOWEST_PACE_S = 250, 0.1
_EAGER_SENDS = 3  # the first text may follow an opening event, and a token that a parser hides


class Pace:
    _under_way: ClassVar[set["Pace"]] = set()

    def __init__(self, least_s: float) -> None:
        self._least_s, self._due_s = least_s, 0.0
        self._under_way.add(self)

    def seconds_to_wait(self) -> float:
        return max(0, self._due_s - time.monotonic())

    def note_sent(self) -> None:
        rest_s = max(self._least_s, len(self._under_way) / _UPLOADS_PER_S)
        self._due_s = time.monotonic() + min(rest_s, _SLOWEST_PACE_S)

    def close(self) -> None:
        self._under_way.discard(self)


class Gatherer:
    """Sends a stream's bytes in batches, for where its outputs must reach a parser one by one."""

    def __init__(self, least_s: float, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._pace, self._send = Pace(least_s), send
        self._held: list[bytes] = []
        self._sends = 0
        self._sending = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None

    async def add(self, content: bytes) -> None:
        async with self._sending:  # a slow reader holds up the stream, as it would without this
            self._held.append(content)
            self._timer = self._timer or asyncio.create_task(self._send_when_due())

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
            held, self._held, self._timer = self._held, [], None
            self._sends += 1
            if self._sends >= _EAGER_SENDS:
                self._pace.note_sent()
            await self._send(b"".join(held))
