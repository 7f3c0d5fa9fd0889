"""Takes jobs from RunPod's queue whenever there is room and an engine, and holds each until its end is uploaded."""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from vllm_worker import clock
from vllm_worker.failures import Failure
from vllm_worker.serving.delivery import End, Place, finish, work_on
from vllm_worker.serving.polls import POLL_TIMEOUT_S, Polls, pause_after
from vllm_worker.serving.sdk import JobApi
from vllm_worker.serving.slots import Slots
from vllm_worker.serving.worker import Worker
from vllm_worker.tasks import cleaning_up, first_of

_POLL_GAP_S = 0.003  # jobs end together, and one poll should ask for all of their slots
_IDS_REMEMBERED = 1000


class Dispatcher:
    def __init__(self, worker: Worker, api: JobApi) -> None:
        self._worker = worker
        self._api = api
        self._polls = Polls(worker, api)
        self._slots = Slots(lambda: worker.concurrency, worker.changed.set)
        self._cancellable: dict[str, asyncio.Task[None]] = {}
        self._answered: dict[str, End] = {}  # while their results are uploaded
        self._held: list[str] = []  # one that has come again is here twice
        self._ended: deque[str] = deque(maxlen=_IDS_REMEMBERED)
        self._stopped_on_their_way: deque[str] = deque(maxlen=_IDS_REMEMBERED)
        self._posting: set[asyncio.Timeout] = set()  # of results; a pause ends them
        self._has_told_a_job = False

    async def run(self) -> None:
        worker = self._worker
        watchers = [
            worker.tasks.spawn(watch()) for watch in (self._watch_stops, self._watch_pauses, self._api.keep_heartbeat)
        ]
        while not worker.ending.is_set():
            worker.changed.clear()
            jobs_to_ask = self._polls.size_of_the_next(self._slots.room())
            if worker.supervisor.word_for_one_job:
                await self._tell_one_job()
            elif jobs_to_ask > 0 and worker.supervisor.wants_jobs:
                self._polls.begin(jobs_to_ask, self._begin)
                await asyncio.sleep(_POLL_GAP_S)
            else:
                await worker.changed.wait()
        await self._polls.hang_up()
        await self._tell_one_job()

        await worker.drain(worker.jobs)
        for watcher in watchers:
            watcher.cancel()
        with cleaning_up():
            await self._api.close()

    async def _tell_one_job(self) -> None:
        """A failed job is final, so a worker that cannot start fails only one."""
        supervisor = self._worker.supervisor
        failure = supervisor.word_for_one_job
        supervisor.word_for_one_job = None
        if failure is None or self._has_told_a_job:
            return
        poll = self._polls.begin(1, partial(self._begin, refusal=failure))
        await self._polls.hang_up()
        self._has_told_a_job = not poll.done() or poll.result() > 0

    def _begin(self, job_id: str, job_input: Any, refusal: Failure | None = None) -> None:
        if job_id in self._cancellable:  # RunPod has sent it again
            return
        if job_id in self._stopped_on_their_way:
            self._stopped_on_their_way.remove(job_id)
            return
        if job_id not in self._held:
            self._api.hold(job_id)
        self._held.append(job_id)
        key = object()  # not the id, which can come again while its end is still being uploaded
        self._slots.add(key)
        task = self._worker.begin_job(self._work(job_id, job_input, key, refusal))
        self._cancellable[job_id] = task
        task.add_done_callback(lambda _: self._forget(job_id, task, key))

    async def _work(self, job_id: str, job_input: Any, key: object, refusal: Failure | None) -> None:
        slots = self._slots
        place = Place(slot=partial(slots.slot, key), aside=partial(slots.aside, key), free=partial(slots.free, key))
        end = self._answered.get(job_id)
        end = end or await work_on(job_id, job_input, self._worker, self._api.post_chunk, place, refusal)
        place.free()
        self._cancellable.pop(job_id, None)
        if not end.is_a_failure:  # one that has failed may come again through /retry, to be run again
            self._answered[job_id] = end
        await finish(job_id, end, self._post_result)

    async def _post_result(self, job_id: str, body: bytes) -> None:
        """A result may arrive twice, so it does not wait for a connection from before a pause."""
        async with asyncio.timeout(None) as deadline:
            self._posting.add(deadline)
            try:
                await self._api.post_result(job_id, body)
            finally:
                self._posting.discard(deadline)

    def _forget(self, job_id: str, task: asyncio.Task[None], key: object) -> None:
        self._slots.remove(key)
        if self._cancellable.get(job_id) is task:
            del self._cancellable[job_id]
        self._held.remove(job_id)
        if job_id not in self._held:
            self._answered.pop(job_id, None)
            self._ended.append(job_id)
            self._api.release(job_id)

    async def _watch_pauses(self) -> None:
        while True:
            await self._worker.clock.until_woken(self._worker.clock.wakings)
            while self._posting:
                self._posting.pop().reschedule(0)

    async def _watch_stops(self) -> None:
        """After a pause another poll begins at once. The old one is left to deliver what it has."""
        worker = self._worker
        while True:
            wakings = worker.clock.wakings
            poll = worker.tasks.spawn(self._take_stops())
            await first_of(asyncio.shield(poll), worker.clock.until_woken(wakings))

    async def _take_stops(self) -> None:
        began_s = clock.now_s()
        try:
            async with asyncio.timeout(POLL_TIMEOUT_S):
                job_ids = await self._api.stopped_ids()
        except Exception as error:
            await pause_after(error, "Asking for cancelled jobs")
            return
        for job_id in job_ids:
            if job_id in self._cancellable:
                self._cancellable.pop(job_id).cancel()
            elif job_id not in self._held and job_id not in self._ended:
                self._stopped_on_their_way.append(job_id)
        if not job_ids:
            await asyncio.sleep(began_s + 1 - clock.now_s())
