"""The long polls that ask RunPod for jobs. A job is ours once RunPod has sent it, so a poll is rarely hung up."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from vllm_worker import clock
from vllm_worker.logs import log
from vllm_worker.serving.sdk import JobApi
from vllm_worker.serving.worker import Worker

POLL_TIMEOUT_S = 90
LAST_WORD_S = 2  # for a reply that is on its way, before its poll is hung up
_POLLS_WHEN_IDLE = 2  # so that one which has gone silent does not stop the intake
_POLLS_UNDER_A_BACKLOG = 12
_EMPTY_POLL_FLOOR_S = 0.1  # in case the API answers at once rather than holding the poll
_LARGEST_JOB_BYTES = 20_000_000  # RunPod's limit
_MOST_JOBS_OF_A_POLL = 16  # its reply is in memory three times while it is parsed

OnJob = Callable[[str, Any], None]


class OddReplyError(Exception):
    """It has something in it, and no job."""


@dataclass(eq=False)
class _Poll:
    jobs_asked: int
    wakings: int  # of the clock, when it began
    has_a_reply: bool = False
    deadline: asyncio.Timeout | None = None


class Polls:
    def __init__(self, worker: Worker, api: JobApi) -> None:
        self._worker = worker
        self._api = api
        self._trusted: list[_Poll] = []
        self._tasks: set[asyncio.Task[int]] = set()
        self._has_backlog = False

    def size_of_the_next(self, free_slots: int) -> int:
        """Returns how many jobs a new poll may ask for. Under a backlog, a free slot waits for no other poll."""
        for poll in [poll for poll in self._trusted if poll.wakings != self._worker.clock.wakings]:
            self._give_up(poll)
        if len(self._trusted) >= (_POLLS_UNDER_A_BACKLOG if self._has_backlog else _POLLS_WHEN_IDLE):
            return 0
        largest_bytes = min(_LARGEST_JOB_BYTES, self._worker.settings.max_request_bytes)
        jobs_that_fit = int(self._worker.memory.free_bytes // largest_bytes)
        room = min(free_slots, jobs_that_fit) - sum(poll.jobs_asked for poll in self._trusted)
        return min(room, math.ceil(self._worker.concurrency / _POLLS_WHEN_IDLE), _MOST_JOBS_OF_A_POLL)

    def begin(self, jobs_asked: int, on_job: OnJob) -> "asyncio.Task[int]":
        """The task gives the number of jobs that came."""
        poll = _Poll(jobs_asked, self._worker.clock.wakings)
        task = self._worker.tasks.spawn(self._take(poll, on_job))
        self._trusted.append(poll)
        self._tasks.add(task)
        task.add_done_callback(partial(self._forget, poll))
        return task

    async def hang_up(self) -> None:
        await asyncio.sleep(0)  # one that has just been begun gets its deadline
        for poll in list(self._trusted):
            self._give_up(poll)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2 * LAST_WORD_S)

    def _give_up(self, poll: _Poll) -> None:
        """Others take its place at once. It may still deliver what has arrived, or is about to."""
        self._trusted.remove(poll)
        if poll.deadline and not (poll.has_a_reply or poll.deadline.expired()):
            poll.deadline.reschedule(clock.now_s() + LAST_WORD_S)

    def _forget(self, poll: _Poll, task: "asyncio.Task[int]") -> None:
        self._tasks.remove(task)
        if poll in self._trusted:
            self._trusted.remove(poll)
        self._worker.changed.set()

    async def _take(self, poll: _Poll, on_job: OnJob) -> int:
        began_s = clock.now_s()
        try:
            jobs = _with_ids(await self._reply_to(poll))
        except Exception as error:  # the SDK raises plain exceptions too
            self._has_backlog = False
            if poll in self._trusted:
                await pause_after(error, "Taking jobs")
            return 0
        self._has_backlog = len(jobs) >= poll.jobs_asked
        for job in jobs:
            on_job(str(job["id"]), job.get("input"))
        if not jobs:
            await asyncio.sleep(began_s + _EMPTY_POLL_FLOOR_S - clock.now_s())
        return len(jobs)

    async def _reply_to(self, poll: _Poll) -> list[Any]:
        def note_reply() -> None:
            poll.has_a_reply = True
            if not deadline.expired():
                deadline.reschedule(clock.now_s() + POLL_TIMEOUT_S)

        try:
            async with asyncio.timeout(POLL_TIMEOUT_S) as deadline:
                poll.deadline = deadline
                return await self._api.take(poll.jobs_asked, note_reply)
        finally:
            poll.deadline = None


def _with_ids(reply: list[Any]) -> list[dict[str, Any]]:
    jobs = [job for job in reply if isinstance(job, dict) and "id" in job]
    if reply and not jobs:
        raise OddReplyError
    return jobs


async def pause_after(error: Exception, what: str) -> None:
    if not isinstance(error, TimeoutError):
        status = getattr(error, "status", None)  # not its text, which has the URL
        log.warning("%s failed (%s).", what, f"HTTP {status}" if status else type(error).__name__)
        await asyncio.sleep(5 if status == 429 else 0.5)
