"""Which of the jobs in hand may use the engine, and how many more to ask for."""

import asyncio
from collections.abc import Callable, Hashable

_MOST_BEYOND_THE_SLOTS = 64  # each job is named in the heartbeat's URL


class Slots:
    """A job waits, runs and uploads. It only waits if it was fetched for a slot whose job was about to end."""

    def __init__(self, count: Callable[[], int], on_room: Callable[[], None]) -> None:
        self._count, self._on_room = count, on_room
        self._waiting: dict[Hashable, asyncio.Event] = {}  # oldest first
        self._running: set[Hashable] = set()
        self._ending: set[Hashable] = set()  # of those that run
        self._uploading: set[Hashable] = set()

    def room(self) -> int:
        """Jobs that only upload need no slot. Their number is bounded for when uploads are slow."""
        count = self._count()
        in_hand = len(self._waiting) + len(self._running) + len(self._uploading)
        leaving = len(self._ending) + min(len(self._uploading), count)
        return count + min(leaving, _MOST_BEYOND_THE_SLOTS) - in_hand

    def add(self, job: Hashable) -> asyncio.Event:
        """The event is set when the job may run."""
        turn = self._waiting[job] = asyncio.Event()
        self._fill()
        return turn

    def expect_end(self, job: Hashable) -> None:
        if job in self._running:
            self._ending.add(job)
            self._on_room()

    def expect_no_ends(self) -> None:
        """The engine is down, so its jobs begin again."""
        self._ending.clear()

    def free(self, job: Hashable) -> None:
        self.remove(job)
        self._uploading.add(job)

    def remove(self, job: Hashable) -> None:
        self._waiting.pop(job, None)
        for jobs in (self._running, self._ending, self._uploading):
            jobs.discard(job)
        self._fill()
        self._on_room()

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._count():
            job = next(iter(self._waiting))
            self._running.add(job)
            self._waiting.pop(job).set()
