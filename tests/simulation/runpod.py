"""RunPod's queue as several workers see it, with a network that is slow and loses things."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

import aiohttp

from tests.simulation.scenario import Request

ONE_WAY_S = 0.015
_LONG_POLL_S = 85
_UNCLAIMED_S = 40
_UPLOAD_TIMEOUT_S = 60
_UPLOAD_FAULTS = ("slow", "slow", "refused", "refused", "lost", "answer lost", "hangs")


@dataclass(eq=False)
class Delivery:
    """One stay of a job on one worker."""

    host: object
    at_s: float
    runs_s: list = field(default_factory=list)  # when it reached an engine
    chunks: list = field(default_factory=list)
    ends: list = field(default_factory=list)  # each that the worker tried to upload
    upload_faults: list = field(default_factory=list)
    released_s: float | None = None


@dataclass(eq=False)
class Job:
    id: str
    request: Request
    status: str = "IN_QUEUE"
    end: dict | None = None
    times_sent: int = 0
    deliveries: list = field(default_factory=list)

    @property
    def failure(self):
        return json.loads(self.end["error"]) if self.end and "error" in self.end else None

    @property
    def has_ended(self):
        return self.status not in ("IN_QUEUE", "IN_PROGRESS")


class Queue:
    def __init__(self, chance, upload_fault_rate):
        self.chance = chance
        self.upload_fault_rate = upload_fault_rate
        self.jobs = {}
        self.changed = asyncio.Event()

    def notify(self):
        self.changed.set()
        self.changed.clear()

    async def until(self, condition, timeout_s):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self.changed.wait()

    def submit(self, request):
        job = self.jobs[f"job-{len(self.jobs)}"] = Job(f"job-{len(self.jobs)}", request)
        self.notify()
        return job

    def waiting(self):
        return [job for job in self.jobs.values() if job.status == "IN_QUEUE"]

    def cancel(self, job):
        if job.status == "IN_PROGRESS":
            job.api.to_stop.append(job.id)
        if not job.has_ended:
            job.status = "CANCELLED"
        self.notify()

    def deliver_again(self, job):
        """As after heartbeats that were lost."""
        if job.status == "IN_PROGRESS" and job.id in job.api.held and not job.deliveries[-1].ends:
            job.api.repeats.append(job)
            self.notify()

    def send_out(self, job, api):
        job.status = "IN_PROGRESS"
        job.api = api
        job.times_sent += 1
        asyncio.get_running_loop().call_later(_UNCLAIMED_S, self._look_after, job)

    def _look_after(self, job):
        """A job that no heartbeat names is sent out once more."""
        if job.status != "IN_PROGRESS":
            return
        if job.id in job.api.held:
            asyncio.get_running_loop().call_later(_UNCLAIMED_S, self._look_after, job)
            return
        job.status = "IN_QUEUE" if job.times_sent == 1 else "TIMED_OUT"
        self.notify()


class JobApi:
    """In place of serving.sdk.JobApi."""

    def __init__(self, queue, host):
        self.queue = queue
        self.host = host
        self.held = {}
        self.most_held = 0
        self.first_poll_s = None
        self.to_stop = []
        self.repeats = []

    async def take(self, count):
        self.first_poll_s = self.first_poll_s or self._now_s
        await asyncio.sleep(ONE_WAY_S)
        await self.queue.until(lambda: self.queue.waiting() or self.repeats, _LONG_POLL_S)
        jobs = self.queue.waiting()[:count]
        for job in jobs:
            self.queue.send_out(job, self)
        await asyncio.sleep(ONE_WAY_S)
        # Once its end is on its way, the same id means /retry.
        jobs += [job for job in self.repeats if self._is_running(job)]
        self.repeats = []
        return [{"id": job.id, "input": job.request.as_input()} for job in jobs]

    def _is_running(self, job):
        return job.status == "IN_PROGRESS" and job.id in self.held and not self.held[job.id].ends

    async def stopped_ids(self):
        await self.queue.until(lambda: self.to_stop, _LONG_POLL_S)
        job_ids, self.to_stop = self.to_stop, []
        await asyncio.sleep(ONE_WAY_S)
        return job_ids

    async def keep_heartbeat(self):
        await self.queue.until(lambda: "heartbeat" in self.host.bugs, None)
        self.host.meet_bug("heartbeat")

    async def post_chunk(self, job_id, body):
        delivery = self.held.get(job_id) or Delivery(self.host, self._now_s)
        await self._upload(delivery, lambda: delivery.chunks.append(json.loads(body)["output"]))

    async def post_result(self, job_id, body):
        job, delivery = self.queue.jobs[job_id], self.held[job_id]
        delivery.ends.append(json.loads(body))

        def store():
            if job.status == "IN_PROGRESS":
                job.end = delivery.ends[-1]
                job.status = "FAILED" if job.failure else "COMPLETED"
                self.queue.notify()

        await self._upload(delivery, store)

    async def _upload(self, delivery, store):
        chance = self.queue.chance
        fault = chance.choice(_UPLOAD_FAULTS) if chance.random() < self.queue.upload_fault_rate else None
        if fault:
            delivery.upload_faults.append(fault)
        await asyncio.sleep(chance.uniform(0, 8) if fault == "slow" else ONE_WAY_S)
        if fault == "refused":
            raise aiohttp.ClientResponseError(None, (), status=chance.choice((429, 500, 503)))
        if fault == "hangs":
            await asyncio.sleep(_UPLOAD_TIMEOUT_S)
            raise TimeoutError
        if fault != "lost":
            store()
        await asyncio.sleep(ONE_WAY_S)
        if fault in ("lost", "answer lost"):
            raise aiohttp.ServerDisconnectedError

    def hold(self, job_id):
        self.host.meet_bug("dispatcher")
        self.held[job_id] = Delivery(self.host, self._now_s)
        self.queue.jobs[job_id].deliveries.append(self.held[job_id])
        self.most_held = max(self.most_held, len(self.held))

    def release(self, job_id):
        self.held.pop(job_id).released_s = self._now_s
        self.queue.notify()

    async def close(self): ...

    @property
    def _now_s(self):
        return asyncio.get_running_loop().time()
