"""Takes jobs from RunPod's queue whenever there is room and an engine. Driven by events, with no polling pauses."""

import asyncio
import bisect
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from functools import partial
from typing import Any

from vllm_worker.logs import log
from vllm_worker.serving.delivery import finish, work_on
from vllm_worker.serving.sdk import JobApi
from vllm_worker.serving.worker import Worker

_MOST_BEYOND_THE_SLOTS = 64  # each job is named in the heartbeat's URL
_ROUND_TRIPS_REMEMBERED = 8
_LONGEST_ROUND_TRIP_S = 0.2
_BRIEF_WAIT_S = 0.2  # with a job taken for every quick fetch, the worker would hoard what others could run


class Slots:
    """Which of the jobs in hand may use the engine, and how many more to ask for. A job waits, runs and uploads.

    One that waits for another host, for its media or its adapter, stands aside meanwhile.
    """

    def __init__(self, count: Callable[[], int], on_room: Callable[[], None]) -> None:
        self._count = count
        self._on_room = on_room
        self._waiting: dict[Hashable, asyncio.Event] = {}  # oldest first
        self._running: set[Hashable] = set()
        self._uploading: set[Hashable] = set()
        self._aside: set[Hashable] = set()
        self._answers_s: deque[float] = deque(maxlen=_MOST_BEYOND_THE_SLOTS * _ROUND_TRIPS_REMEMBERED)

    def room(self, ahead: int = 0) -> int:
        """Jobs that only upload need no slot. Their number is bounded for when uploads are slow."""
        count = self._count()
        in_hand = len(self._waiting) + len(self._running) + len(self._uploading) + len(self._aside)
        beyond_the_slots = min(ahead, count) + min(len(self._uploading), count) + len(self._aside)
        return count + min(beyond_the_slots, _MOST_BEYOND_THE_SLOTS) - in_hand

    def answers_per_round_trip(self, round_trip_s: float, now_s: float) -> int:
        """About as many slots will come free while a poll is on its way. With long jobs, that is none."""
        since_s = now_s - _ROUND_TRIPS_REMEMBERED * round_trip_s
        lately = len(self._answers_s) - bisect.bisect(self._answers_s, since_s)
        return round(lately / _ROUND_TRIPS_REMEMBERED)

    def add(self, job: Hashable) -> asyncio.Event:
        """The event is set when the job may run."""
        turn = self._waiting[job] = asyncio.Event()
        self._fill()
        return turn

    @contextlib.asynccontextmanager
    async def aside(self, job: Hashable) -> AsyncIterator[None]:
        def step_aside() -> None:
            self.remove(job)
            self._aside.add(job)

        timer = asyncio.get_running_loop().call_later(_BRIEF_WAIT_S, step_aside)
        try:
            yield
        finally:
            timer.cancel()
        if job in self._aside:
            self._aside.remove(job)
            turn = asyncio.Event()
            self._waiting = {job: turn} | self._waiting
            self._fill()
            await turn.wait()

    def free(self, job: Hashable, now_s: float) -> None:
        if job in self._running:
            self._answers_s.append(now_s)
        self.remove(job)
        self._uploading.add(job)

    def remove(self, job: Hashable) -> None:
        self._waiting.pop(job, None)
        self._running.discard(job)
        self._uploading.discard(job)
        self._aside.discard(job)
        self._fill()
        self._on_room()

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._count():
            job = next(iter(self._waiting))
            self._running.add(job)
            self._waiting.pop(job).set()


_POLL_TIMEOUT_S = 90
_YOUNG_POLL_S = 0.5  # under a backlog, a poll this young has jobs on their way back
_EMPTY_POLL_FLOOR_S = 0.05  # in case the API answers at once rather than holding the poll
_EARLY_STOP_S = 2
_LAST_POLL_S = 2


class Dispatcher:
    def __init__(self, worker: Worker, api: JobApi) -> None:
        self._worker = worker
        self._api = api
        self._has_backlog = False  # the last poll brought all that it asked for
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = Slots(lambda: worker.concurrency, worker.changed.set)
        self._round_trips_s: deque[float] = deque(maxlen=20)
        self._cancellable: dict[str, asyncio.Task[None]] = {}
        self._early_stops: deque[tuple[str, float]] = deque(maxlen=1000)

    async def run(self) -> None:
        worker = self._worker
        watchers = [asyncio.create_task(watch) for watch in (self._watch_stops(), self._api.keep_heartbeat())]
        while not worker.ending.is_set():
            worker.changed.clear()
            room = self._room()
            if room > 0 and self._wants_jobs():
                await self._poll(room)
            else:
                await worker.changed.wait()
        if worker.supervisor.should_tell_one_job:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._take(1), _LAST_POLL_S)
        await worker.drain(self._tasks)
        for watcher in watchers:
            watcher.cancel()
        await self._api.close()

    def _wants_jobs(self) -> bool:
        return self._worker.supervisor.wants_jobs and not self._worker.ending.is_set()

    def _room(self) -> int:
        """Under a backlog, jobs are fetched ahead, so that no slot stands empty for a round trip."""
        if not self._has_backlog:
            return self._slots.room()
        round_trip_s = min(_LONGEST_ROUND_TRIP_S, *self._round_trips_s) if self._round_trips_s else 0
        return self._slots.room(self._slots.answers_per_round_trip(round_trip_s, time.monotonic()))

    async def _poll(self, room: int) -> None:
        """Hangs up on the poll when the engine goes down, so that the next job goes to a worker that can serve it."""
        began_s = time.monotonic()
        changed = self._worker.changed
        taking = asyncio.create_task(self._take(room))
        taking.add_done_callback(lambda _: changed.set())
        while not taking.done() and self._wants_jobs():
            changed.clear()
            await changed.wait()
        if not taking.done():
            await asyncio.wait([taking], timeout=max(0, began_s + _YOUNG_POLL_S - time.monotonic()))
            taking.cancel()

    async def _take(self, room: int) -> None:
        began_s = time.monotonic()
        try:
            async with asyncio.timeout(_POLL_TIMEOUT_S):
                jobs = await self._api.take(room)
        except Exception as error:  # the SDK raises plain exceptions too
            return await _pause_after(error, "Taking jobs")
        self._has_backlog = len(jobs) >= room
        for job in jobs:
            if isinstance(job, dict) and "id" in job:
                self._begin(str(job["id"]), job.get("input"))
        if not jobs:
            await asyncio.sleep(began_s + _EMPTY_POLL_FLOOR_S - time.monotonic())
        return None

    def _begin(self, job_id: str, job_input: Any) -> None:
        stopped = any(job_id == other and time.monotonic() - at_s < _EARLY_STOP_S for other, at_s in self._early_stops)
        if job_id in self._cancellable or stopped:  # sent again while it runs here, or cancelled on its way
            return
        self._api.hold(job_id)
        place = object()  # not the id, which can come again while its end is still being uploaded
        work = self._work(job_id, job_input, place, self._slots.add(place))
        task = self._cancellable[job_id] = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._forget(job_id, task, place))

    async def _work(self, job_id: str, job_input: Any, place: object, turn: asyncio.Event) -> None:
        def free_the_slot() -> None:
            self._slots.free(place, time.monotonic())

        await turn.wait()
        aside = partial(self._slots.aside, place)
        body = await work_on(job_id, job_input, self._worker, self._api.post_chunk, free_the_slot, aside)
        free_the_slot()
        del self._cancellable[job_id]  # from here on, the same id may come again through /retry
        began_s = time.monotonic()
        await finish(job_id, body, self._api.post_result)
        self._round_trips_s.append(time.monotonic() - began_s)

    def _forget(self, job_id: str, task: asyncio.Task[None], place: object) -> None:
        self._tasks.discard(task)
        self._slots.remove(place)
        if self._cancellable.get(job_id) is task:
            del self._cancellable[job_id]
        if job_id not in self._cancellable:
            self._api.release(job_id)

    async def _watch_stops(self) -> None:
        while True:
            began_s = time.monotonic()
            try:
                async with asyncio.timeout(_POLL_TIMEOUT_S):
                    job_ids = await self._api.stopped_ids()
            except Exception as error:
                await _pause_after(error, "Asking for cancelled jobs")
                continue
            for job_id in job_ids:
                if job_id in self._cancellable:
                    self._cancellable.pop(job_id).cancel()
                else:
                    self._early_stops.append((job_id, time.monotonic()))
            if not job_ids:
                await asyncio.sleep(began_s + 1 - time.monotonic())


async def _pause_after(error: Exception, what: str) -> None:
    if not isinstance(error, TimeoutError):
        status = getattr(error, "status", None)  # not its text, which has the URL
        log.warning("%s failed (%s).", what, f"HTTP {status}" if status else type(error).__name__)
        await asyncio.sleep(5 if status == 429 else 0.5)
