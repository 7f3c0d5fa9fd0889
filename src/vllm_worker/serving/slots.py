"""Which of the jobs in hand may use the engine, and how many more to ask for."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager

_MAX_BEYOND_THE_SLOTS = 64  # each job is named in the heartbeat's URL
_BRIEF_WAIT_S = 0.2  # with a job taken for every quick fetch, the worker would hoard what others could run


class Slots:
    """A job is taken only for a free slot, as nothing says how long the others will run.

    A job needs no slot while it uploads, or waits for its media or its adapter. There are at most as many of those.
    """

    def __init__(self, count: Callable[[], int], on_room: Callable[[], None]) -> None:
        self._count = count
        self._on_room = on_room
        self._in_hand: set[Hashable] = set()
        self._needing_none: set[Hashable] = set()
        self._running: set[Hashable] = set()
        self._waiting: dict[Hashable, asyncio.Event] = {}  # oldest first

    def room(self) -> int:
        count = self._count()
        max_in_hand = count + min(len(self._needing_none), count, _MAX_BEYOND_THE_SLOTS)
        return max_in_hand - len(self._in_hand)

    def add(self, job: Hashable) -> None:
        self._in_hand.add(job)

    @asynccontextmanager
    async def aside(self, job: Hashable) -> AsyncIterator[None]:
        timer = asyncio.get_running_loop().call_later(_BRIEF_WAIT_S, self.free, job)
        try:
            yield
        finally:
            timer.cancel()
            self._needing_none.discard(job)

    @asynccontextmanager
    async def slot(self, job: Hashable) -> AsyncIterator[None]:
        """It has to wait only if a job that stood aside has come back."""
        turn = asyncio.Event()
        self._waiting[job] = turn
        self._fill()
        try:
            await turn.wait()
            yield
        finally:
            self.free(job)

    def free(self, job: Hashable) -> None:
        self._needing_none.add(job)
        self._waiting.pop(job, None)
        self._running.discard(job)
        self._fill()
        self._on_room()

    def remove(self, job: Hashable) -> None:
        self.free(job)
        self._needing_none.discard(job)
        self._in_hand.discard(job)

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._count():
            job = next(iter(self._waiting))
            self._running.add(job)
            self._waiting.pop(job).set()
