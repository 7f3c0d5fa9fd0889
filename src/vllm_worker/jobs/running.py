"""Runs jobs to their end: through engine deaths, within their time, with one line in the log."""

import asyncio
import os
from collections import Counter
from dataclasses import replace
from typing import Any

from vllm_worker.adapters.keeper import Adapter, Adapters
from vllm_worker.config.settings import Settings
from vllm_worker.engine.client import NoAnswerError
from vllm_worker.engine.engine import Engine
from vllm_worker.engine.installation import cache_home
from vllm_worker.failures import Code, Failure, unexpected
from vllm_worker.jobs import relay, replies
from vllm_worker.jobs.continuation import DivergedError
from vllm_worker.jobs.job import Job, log_outcome
from vllm_worker.jobs.preparation import prepare
from vllm_worker.logs import log_bug, warn_once
from vllm_worker.supervision import blame
from vllm_worker.supervision.gate import Ticket
from vllm_worker.supervision.supervisor import Supervisor
from vllm_worker.tasks import Tasks

_CANNOT_CONTINUE = " This stream cannot be continued faithfully, so it ends here."


class Runner:
    def __init__(self, supervisor: Supervisor, settings: Settings, tasks: Tasks | None = None) -> None:
        self.outcomes: Counter[str] = Counter()
        self.adapters = Adapters(cache_home() / "adapters" / os.urandom(6).hex(), tasks or Tasks())
        self._supervisor = supervisor
        self._settings = settings
        self._deadlines: list[asyncio.Timeout] = []
        self._reason_to_stop: Failure | None = None

    async def answer(self, job: Job) -> Any:
        """Returns the reply, or None after a stream has gone to the job's `send`. Raises only Failure."""
        outcome = "cancelled"
        failure = None
        try:
            reply = await self._within_deadline(job)
            outcome = "completed"
            return reply
        except Exception as error:
            failure = as_failure(error)
            warning = replies.warning_about_a_setting(failure)
            if warning:
                warn_once(warning, warning)
            raise failure from None
        finally:
            outcome = failure.code if failure else outcome
            self.outcomes[outcome] += 1
            job.log_end(outcome, failure)

    def record(self, job_id: str, outcome: str, summary: str = "not run") -> None:
        """Counts and logs a job that was refused before it could be read."""
        self.outcomes[outcome] += 1
        log_outcome(job_id, outcome, summary, {})

    @property
    def in_flight(self) -> int:
        return len(self._deadlines)

    def stop(self, reason: Failure | None = None) -> None:
        """Fails every job, now and later, whatever it waits for. The first reason stands."""
        self._reason_to_stop = self._reason_to_stop or reason or stopping()
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def _within_deadline(self, job: Job) -> Any:
        timeout_s = self._settings.request_timeout
        if self._reason_to_stop:
            raise replace(self._reason_to_stop)
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                self._deadlines.append(deadline)
                engine = self._supervisor.engine or await self._first_engine()
                await prepare(job, engine)
                model = job.body and job.body.get("model")
                async with self.adapters.using(model, engine, job.aside) as adapter, job.slot():
                    return await self._with_replays(job, adapter)
        except TimeoutError:
            if self._reason_to_stop:
                raise replace(self._reason_to_stop) from None
            fix = "Retry, ask for fewer tokens, or raise REQUEST_TIMEOUT."
            raise Failure(Code.REQUEST_TIMEOUT, f"The job was not finished after {timeout_s:g} s.", fix) from None
        finally:
            self._deadlines.remove(deadline)

    async def _with_replays(self, job: Job, adapter: Adapter | None) -> Any:
        cause = None
        while True:
            async with self._supervisor.lease(job.ticket) as engine:
                try:
                    if adapter:
                        await self.adapters.load(adapter, engine)
                    return await relay.attempt(job, engine)
                except DivergedError:
                    assert cause
                    raise replace(cause, message=cause.message + _CANNOT_CONTINUE) from None
                except NoAnswerError as error:
                    if not await engine.is_down():
                        raise replies.on_a_live_engine(error, job.ticket.request) from None
                    assert job.ticket.cause
                    cause = await job.ticket.cause  # while still inside, or the supervisor would not count this job
            if job.ticket.is_accused:
                continue  # its next lease gives the verdict
            if not blame.may_run_again(job.ticket.deaths, self._settings.max_job_replays):
                raise cause
            if not job.can_go_on:
                raise replace(cause, message=cause.message + _CANNOT_CONTINUE)
            job.replays += 1

    async def _first_engine(self) -> Engine:
        async with self._supervisor.lease(Ticket()) as engine:
            return engine


def as_failure(error: Exception) -> Failure:
    """A bug that one job's input meets ends that job, and not the worker."""
    if isinstance(error, Failure):
        return error
    log_bug(error)
    return unexpected(error)


def stopping() -> Failure:
    return Failure(Code.WORKER_STOPPING, "The worker was told to stop before the job was finished.", "Retry.")
