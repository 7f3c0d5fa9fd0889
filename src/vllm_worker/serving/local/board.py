"""The jobs of the local endpoint, and what may happen to each."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from vllm_worker.failures import invalid_request

_RETENTION_S = 1800
_UNCLAIMED_S = 40  # as RunPod: a job that no heartbeat names is sent out once more


class Signal:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._event.wait()


@dataclass(eq=False)
class Job:
    input: Any
    timeout_s: float
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: str = "IN_QUEUE"
    outcome: dict[str, Any] = field(default_factory=dict)  # output or error
    unread: list[Any] = field(default_factory=list)
    retries: int = 0
    queued_s: float = field(default_factory=time.monotonic)
    taken_s: float = 0
    seen_s: float = 0  # last heard of
    changed: Signal = field(default_factory=Signal)

    @property
    def ended(self) -> bool:
        return self.status not in ("IN_QUEUE", "IN_PROGRESS")

    def read(self) -> list[Any]:
        chunks, self.unread = self.unread, []
        return chunks

    def describe(self) -> dict[str, Any]:
        times = {"delayTime": self.taken_s - self.queued_s, "executionTime": self.seen_s - self.taken_s}
        milliseconds = {name: round(1000 * seconds) for name, seconds in times.items() if self.taken_s}
        return {"id": self.id, "status": self.status} | milliseconds | self.outcome


class Board:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.queue: deque[Job] = deque()
        self.to_stop: list[str] = []
        self.queued, self.stopped = Signal(), Signal()
        self.retried = 0
        self.worker_seen = False

    def submit(self, job_input: Any, timeout_s: float = 600) -> Job:
        try:
            orjson.dumps([{"input": job_input}])  # or it would take a whole batch down with it
        except TypeError:
            raise invalid_request("The input is nested too deeply.", "Flatten it.") from None
        job = Job(job_input, timeout_s)
        self.jobs[job.id] = job
        self.enqueue(job)
        return job

    def enqueue(self, job: Job) -> None:
        job.status, job.outcome, job.unread, job.taken_s = "IN_QUEUE", {}, [], 0
        self.queue.append(job)
        self.queued.notify()

    def take(self, count: int) -> list[Job]:
        jobs = [self.queue.popleft() for _ in range(min(count, len(self.queue)))]
        for job in jobs:
            job.status = "IN_PROGRESS"
            job.taken_s = job.seen_s = time.monotonic()
        return jobs

    def end(self, job: Job, status: str, outcome: dict[str, Any] | None = None) -> None:
        if job.ended:
            return
        if job.status == "IN_QUEUE":
            self.queue.remove(job)
        elif status in ("CANCELLED", "TIMED_OUT"):
            self.to_stop.append(job.id)
            self.stopped.notify()
        job.status, job.outcome, job.seen_s = status, outcome or {}, time.monotonic()
        job.changed.notify()

    def sweep(self) -> None:
        now = time.monotonic()
        for job in list(self.jobs.values()):
            if job.ended and now - job.seen_s > _RETENTION_S:
                del self.jobs[job.id]
            elif job.status == "IN_PROGRESS" and now - job.taken_s > job.timeout_s:
                self.end(job, "TIMED_OUT", {"error": "executionTimeout exceeded"})
            elif job.status == "IN_PROGRESS" and now - job.seen_s > _UNCLAIMED_S:
                job.retries += 1
                if job.retries > 1:
                    self.end(job, "FAILED", {"error": "job timed out after 1 retries"})
                else:
                    self.enqueue(job)

    def health(self) -> dict[str, Any]:
        counts = Counter(job.status for job in self.jobs.values())
        names = {"completed": "COMPLETED", "failed": "FAILED", "inProgress": "IN_PROGRESS", "inQueue": "IN_QUEUE"}
        running = int(counts["IN_PROGRESS"] > 0)
        return {
            "jobs": {name: counts[status] for name, status in names.items()} | {"retried": self.retried},
            "workers": {
                "initializing": int(not self.worker_seen),
                "idle": self.worker_seen - running,
                "running": running,
            },
        }
