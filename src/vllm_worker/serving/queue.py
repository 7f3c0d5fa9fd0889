"""Takes jobs from RunPod's queue whenever there is room and an engine. Driven by events, with no polling pauses."""

import asyncio
import contextlib
import time
from collections import deque
from functools import partial
from typing import Any

from vllm_worker.failures import Failure
from vllm_worker.logs import log
from vllm_worker.serving.delivery import Place, finish, work_on
from vllm_worker.serving.sdk import JobApi
from vllm_worker.serving.slots import Slots
from vllm_worker.serving.worker import Worker
from vllm_worker.tasks import cleaning_up

_POLL_TIMEOUT_S = 90
_MAX_POLLS = 12  # at once
_POLL_GAP_S = 0.003  # jobs end together, and one poll should ask for all of their slots
_YOUNG_POLL_S = 0.5  # under a backlog, a poll this young has jobs on their way back
_EMPTY_POLL_FLOOR_S = 0.05  # in case the API answers at once rather than holding the poll
_EARLY_STOP_S = 2
_LAST_POLL_S = 2


class Dispatcher:
    def __init__(self, worker: Worker, api: JobApi) -> None:
        self._worker = worker
        self._api = api
        self._slots = Slots(lambda: worker.concurrency, worker.changed.set)
        self._cancellable: dict[str, asyncio.Task[None]] = {}
        self._early_stops: deque[tuple[str, float]] = deque(maxlen=1000)
        self._has_told_a_job = False
        self._polls: dict[asyncio.Task[int], int] = {}  # with the jobs that each asks for
        self._last_poll_s = 0.0
        self._has_backlog = False

    async def run(self) -> None:
        worker = self._worker
        watchers = [worker.tasks.spawn(self._watch_stops()), worker.tasks.spawn(self._api.keep_heartbeat())]
        while not worker.ending.is_set():
            worker.changed.clear()
            if self._polls and not self._wants_jobs():
                await self._hang_up()
            elif worker.supervisor.word_for_one_job:
                await self._tell_one_job()
            elif self._room() > 0:
                self._begin_a_poll(self._room())
                await asyncio.sleep(_POLL_GAP_S)
            else:
                await worker.changed.wait()
        await self._hang_up()
        await self._tell_one_job()

        await worker.drain(worker.jobs)
        for watcher in watchers:
            watcher.cancel()
        with cleaning_up():
            await self._api.close()

    def _wants_jobs(self) -> bool:
        return self._worker.supervisor.wants_jobs and not self._worker.ending.is_set()

    def _room(self) -> int:
        """Returns how many jobs a new poll may ask for. Under a backlog, a free slot waits for no other poll."""
        max_polls = _MAX_POLLS if self._has_backlog else 1
        if len(self._polls) >= max_polls or self._worker.memory.is_full or not self._wants_jobs():
            return 0
        return self._slots.room() - sum(self._polls.values())

    def _begin_a_poll(self, room: int) -> None:
        def forget(poll: asyncio.Task[int]) -> None:
            del self._polls[poll]
            self._worker.changed.set()

        poll = self._worker.tasks.spawn(self._take(room))
        poll.add_done_callback(forget)
        self._polls[poll] = room
        self._last_poll_s = time.monotonic()

    async def _hang_up(self) -> None:
        """Ends the polls, so that the next job goes to a worker that can serve it."""
        if self._polls:
            await asyncio.wait(self._polls, timeout=max(0, self._last_poll_s + _YOUNG_POLL_S - time.monotonic()))
        for poll in self._polls:
            poll.cancel()
        if self._polls:
            await asyncio.wait(self._polls)

    async def _tell_one_job(self) -> None:
        """A failed job is final, so a worker that cannot start fails only one."""
        supervisor = self._worker.supervisor
        failure = supervisor.word_for_one_job
        supervisor.word_for_one_job = None
        if failure is None or self._has_told_a_job:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_POLL_S):
                self._has_told_a_job = await self._take(1, failure) > 0

    async def _take(self, room: int, refusal: Failure | None = None) -> int:
        """Returns how many jobs came."""
        began_s = time.monotonic()
        try:
            async with asyncio.timeout(_POLL_TIMEOUT_S):
                jobs = await self._api.take(room)
        except Exception as error:  # the SDK raises plain exceptions too
            self._has_backlog = False
            await _pause_after(error, "Taking jobs")
            return 0
        self._has_backlog = len(jobs) == room
        for job in jobs:
            if isinstance(job, dict) and "id" in job:
                self._begin(str(job["id"]), job.get("input"), refusal)
        if not jobs:
            await asyncio.sleep(began_s + _EMPTY_POLL_FLOOR_S - time.monotonic())
        return len(jobs)

    def _begin(self, job_id: str, job_input: Any, refusal: Failure | None) -> None:
        is_running_here = job_id in self._cancellable  # RunPod has sent it again
        if is_running_here or self._was_cancelled_on_its_way(job_id):
            return
        self._api.hold(job_id)
        key = object()  # not the id, which can come again while its end is still being uploaded
        self._slots.add(key)
        task = self._worker.begin_job(self._work(job_id, job_input, key, refusal))
        self._cancellable[job_id] = task
        task.add_done_callback(lambda _: self._forget(job_id, task, key))

    def _was_cancelled_on_its_way(self, job_id: str) -> bool:
        since_s = time.monotonic() - _EARLY_STOP_S
        return any(job_id == other and at_s > since_s for other, at_s in self._early_stops)

    async def _work(self, job_id: str, job_input: Any, key: object, refusal: Failure | None) -> None:
        slots = self._slots
        place = Place(slot=partial(slots.slot, key), aside=partial(slots.aside, key), free=partial(slots.free, key))
        body = await work_on(job_id, job_input, self._worker, self._api.post_chunk, place, refusal)
        place.free()
        self._cancellable.pop(job_id, None)  # from here on, the same id may come again through /retry
        await finish(job_id, body, self._api.post_result)

    def _forget(self, job_id: str, task: asyncio.Task[None], key: object) -> None:
        self._slots.remove(key)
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
