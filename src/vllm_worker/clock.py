"""The worker's one clock, which counts running time. FlashBoot pauses a container, and the system's clocks run on.

It is the event loop's own, so every timer, time-out and `now_s` stands still during a pause.
"""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any, NoReturn

_TICK_S = 0.25
_SHORTEST_PAUSE_S = 1


def now_s() -> float:
    return asyncio.get_running_loop().time()


class Clock:
    """A pause shows as a gap between two looks, so it needs `tick` to be running."""

    def __init__(self) -> None:
        self.paused_s = 0.0
        self._wakings = 0
        self._woken = asyncio.Event()
        self._looked_s: float | None = None

    def look(self) -> float:
        """Returns the running time."""
        system_s = time.monotonic()
        if self._looked_s is not None:
            gap_s = system_s - self._looked_s
            self._looked_s = system_s
            if gap_s > _SHORTEST_PAUSE_S:
                self.note_pause(gap_s)
        return system_s - self.paused_s

    def note_pause(self, seconds: float) -> None:
        self.paused_s += seconds
        self._wakings += 1
        self._woken.set()
        self._woken.clear()

    @property
    def wakings(self) -> int:
        """A connection is trusted only while this stays the same."""
        self.look()
        return self._wakings

    async def until_woken(self, since: int) -> None:
        while self.wakings == since:
            await self._woken.wait()

    async def tick(self) -> NoReturn:
        self._looked_s = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_S)


class RunningTime:
    """Makes an event loop go by its clock. `set_alarm` is the loop's own `call_later`."""

    clock: Clock
    set_alarm: Callable[..., asyncio.TimerHandle]

    def time(self) -> float:
        return self.clock.look()

    def call_later(
        self, delay_s: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Any:
        return _Timer(self, self.time() + delay_s, callback, args, context)

    def call_at(
        self, when_s: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> Any:
        return _Timer(self, when_s, callback, args, context)


class _Timer:
    """If its alarm has rung early because of a pause, it sets another."""

    __slots__ = ("_alarm", "_args", "_callback", "_context", "_loop", "_paused_s", "_when_s")

    def __init__(
        self,
        loop: RunningTime,
        when_s: float,
        callback: Callable[..., object],
        args: tuple[Any, ...],
        context: Context | None,
    ) -> None:
        self._loop = loop
        self._when_s = when_s
        self._callback = callback
        self._args = args
        self._context = context
        self._set()

    def when(self) -> float:
        return self._when_s

    def cancel(self) -> None:
        self._alarm.cancel()

    def cancelled(self) -> bool:
        return self._alarm.cancelled()

    def _set(self) -> None:
        delay_s = self._when_s - self._loop.time()
        self._paused_s = self._loop.clock.paused_s
        self._alarm = self._loop.set_alarm(max(0, delay_s), self._ring, context=self._context)

    def _ring(self) -> None:
        is_due = self._loop.time() >= self._when_s
        if is_due or self._loop.clock.paused_s == self._paused_s:
            self._callback(*self._args)
        else:
            self._set()
