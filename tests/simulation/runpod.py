"""RunPod's queue as several workers see it, with a network that is slow and loses things."""

import asyncio
import contextlib
import contextvars
import json
import time
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from tests.simulation.scenario import Request

ONE_WAY_S = 0.015
_LONG_POLL_S = 85
_UNCLAIMED_S = 40
_PROMPTLY_S = 1
_HANGING_UP_S = 4.5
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
    has_reported: bool = False  # RunPod has got one of its ends


@dataclass(eq=False)
class Job:
    id: str
    request: Request
    status: str = "IN_QUEUE"
    end: dict | None = None
    times_sent: int = 0
    times_repeated: int = 0
    queued_s: float = 0
    deliveries: list = field(default_factory=list)

    @property
    def failure(self):
        return json.loads(self.end["error"]) if self.end and "error" in self.end else None

    @property
    def has_ended(self):
        return self.status not in ("IN_QUEUE", "IN_PROGRESS")


class Queue:
    def __init__(self, chance, scenario, hosts):
        self.chance = chance
        self.upload_fault_rate = scenario.upload_fault_rate
        self.reply_s = scenario.reply_s
        self.hosts = hosts
        self.complaints = []
        self.outside = contextvars.copy_context()  # of every host, so never paused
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
        job.queued_s = time.monotonic()
        self.expect_intake()
        self.notify()
        return job

    def later(self, seconds, call, *arguments):
        self.outside.copy().run(asyncio.get_running_loop().call_later, seconds, call, *arguments)

    def expect_intake(self):
        self.later(_PROMPTLY_S + 0.01, self._check_intake)

    def _check_intake(self):
        for job in self.waiting():
            if time.monotonic() - job.queued_s > _PROMPTLY_S and any(host.api.should_ask for host in self.hosts):
                self.complaints.append(f"{job.id} waits, though a worker is idle")

    def _check_cancel(self, job, api, losses):
        delivery = api.held.get(job.id)
        has_had_time = not api.host.is_paused and api.host.now_s - max(api.host.may_hang_up_s, default=0) > _PROMPTLY_S
        if delivery and not delivery.ends and has_had_time and job.times_sent == 1 and api.hears_stops_since(losses):
            self.complaints.append(f"{job.id} goes on after its cancel")

    def waiting(self):
        return [job for job in self.jobs.values() if job.status == "IN_QUEUE"]

    def cancel(self, job):
        if job.status == "IN_PROGRESS":
            job.api.to_stop.append(job.id)
            self.later(2 + _PROMPTLY_S, self._check_cancel, job, job.api, job.api.losses)
        if not job.has_ended:
            job.status = "CANCELLED"
        self.notify()

    def deliver_again(self, job):
        """As after heartbeats that were lost."""
        if job.status == "IN_PROGRESS" and job.id in job.api.held:
            job.times_repeated += 1
            job.api.repeats.append(job)
            self.notify()

    def send_out(self, job, api):
        job.status = "IN_PROGRESS"
        job.api = api
        job.times_sent += 1
        self.later(_UNCLAIMED_S, self._look_after, job)

    def _look_after(self, job):
        """A job that no heartbeat names is sent out once more."""
        if job.status != "IN_PROGRESS":
            return
        if job.id in job.api.held:
            self.later(_UNCLAIMED_S, self._look_after, job)
            return
        job.status = "IN_QUEUE" if job.times_sent == 1 else "TIMED_OUT"
        job.queued_s = time.monotonic()
        self.notify()


@dataclass(eq=False)
class Poll:
    reply: asyncio.Future
    server: asyncio.Task | None = None
    jobs: list = field(default_factory=list)  # that RunPod has handed over
    handed_s: float = 0
    is_dead: bool = False
    is_known_dead: bool = False  # the worker has had a pause to tell it so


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
        self.takes = []
        self.stop_polls = []
        self.losses = 0  # how often its connections have all died
        self.dropped = []  # the jobs that it has hung up on, with no excuse
        self.odd_replies = 0

    @property
    def has_jobs_on_their_way(self):
        return any(poll.jobs and not poll.is_dead for poll in self.takes)

    @property
    def should_ask(self):
        host = self.host
        is_idle = host.supervisor.wants_jobs and not (self.held or host.is_paused or host.is_leaving)
        silent = [poll for poll in self.takes if poll.is_dead and not poll.is_known_dead]
        has_one_to_spare = len(silent) < min(2, host.world.settings.max_concurrency)
        return is_idle and has_one_to_spare and host.now_s - host.disturbed_s > _PROMPTLY_S

    def hears_stops_since(self, losses):
        return losses == self.losses and not any(poll.is_dead and not poll.is_known_dead for poll in self.stop_polls)

    def suffer(self, what):
        waiting = [poll for poll in self.takes if not (poll.is_dead or poll.reply.done())]
        if what == "odd reply":
            self.odd_replies += 1
            self.queue.notify()
        elif waiting:
            self._lose(self.queue.chance.choice(waiting))

    def lose_connections(self, *, is_noticed):
        """A reply that has arrived can still be read."""
        self.losses += 1
        for poll in self.takes + self.stop_polls:
            if not poll.reply.done():
                self._lose(poll)
                poll.is_known_dead = is_noticed

    def _lose(self, poll):
        poll.is_dead = True
        poll.server.cancel()

    async def _poll(self, polls, serve):
        poll = Poll(asyncio.get_running_loop().create_future())
        poll.server = asyncio.create_task(serve(poll), context=self.queue.outside.copy())
        polls.append(poll)
        try:
            return await asyncio.shield(poll.reply)
        except asyncio.CancelledError:
            poll.server.cancel()
            came_too_late = any(0 < poll.handed_s - at_s < _HANGING_UP_S for at_s in self.host.may_hang_up_s)
            if not (poll.is_dead or came_too_late):
                self.dropped += poll.jobs
            raise
        finally:
            polls.remove(poll)
            self.host.disturbed_s = max(self.host.disturbed_s, self.host.now_s)

    async def take(self, count, on_reply):
        self.first_poll_s = self.first_poll_s or self._now_s
        reply = await self._poll(self.takes, partial(self._serve_a_take, count))
        on_reply()
        # Once a failure is on its way, the same id means /retry.
        repeats = [{"id": job.id, "input": job.request.as_input()} for job in self.repeats if self._has_not_failed(job)]
        self.repeats = []
        if isinstance(reply, Exception):
            raise reply
        return reply + repeats

    async def _serve_a_take(self, count, poll):
        await asyncio.sleep(ONE_WAY_S)
        await self.queue.until(lambda: self.queue.waiting() or self.repeats or self.odd_replies, _LONG_POLL_S)
        if self.odd_replies:
            self.odd_replies -= 1
            return poll.reply.set_result(self.queue.chance.choice(([{}], [None], ValueError())))
        poll.jobs = self.queue.waiting()[:count]
        poll.handed_s = self.host.now_s
        for job in poll.jobs:
            self.queue.send_out(job, self)
        reply_s = self.queue.chance.choice(self.queue.reply_s)
        self.host.disturbed_s = max(self.host.disturbed_s, self.host.now_s + reply_s)
        await asyncio.sleep(reply_s)
        poll.reply.set_result([{"id": job.id, "input": job.request.as_input()} for job in poll.jobs])

    def _has_not_failed(self, job):
        delivery = self.held.get(job.id)
        return job.status == "IN_PROGRESS" and delivery and not any("error" in end for end in delivery.ends)

    async def stopped_ids(self):
        return await self._poll(self.stop_polls, self._serve_stops)

    async def _serve_stops(self, poll):
        await self.queue.until(lambda: self.to_stop, _LONG_POLL_S)
        job_ids, self.to_stop = self.to_stop, []
        await asyncio.sleep(ONE_WAY_S)
        poll.reply.set_result(job_ids)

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
            delivery.has_reported = True
            if job.status == "IN_PROGRESS":
                job.end = delivery.ends[-1]
                job.status = "FAILED" if job.failure else "COMPLETED"
                self.queue.notify()

        await self._upload(delivery, store)

    async def _upload(self, delivery, store):
        chance = self.queue.chance
        fault = chance.choice(_UPLOAD_FAULTS) if chance.random() < self.queue.upload_fault_rate else None
        losses = self.losses
        await asyncio.sleep(chance.uniform(0, 8) if fault == "slow" else ONE_WAY_S)
        fault = "hangs" if losses != self.losses else fault
        if fault:
            delivery.upload_faults.append(fault)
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
