"""Runs calls to their end: through engine deaths, within their time, with one line in the log."""

import asyncio
import os
from collections import Counter
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any

from vllm_worker.config.settings import Settings
from vllm_worker.engine.installation import cache_home
from vllm_worker.failures import Failure, unexpected
from vllm_worker.jobs import replies, routes
from vllm_worker.jobs.adapters import Adapter, Adapters
from vllm_worker.jobs.calls import Call
from vllm_worker.jobs.continuation import DivergedError
from vllm_worker.jobs.job import UNWATCHED, Exchange, Send, Slot, Timing, log_job
from vllm_worker.jobs.replies import NoAnswerError
from vllm_worker.logs import log, log_bug
from vllm_worker.startup.launcher import Engine
from vllm_worker.supervision.gate import Ticket
from vllm_worker.supervision.supervisor import Supervisor

_CANNOT_CONTINUE = " This stream cannot be continued faithfully, so it ends here."


class Runner:
    def __init__(self, supervisor: Supervisor, settings: Settings) -> None:
        self.outcomes: Counter[str] = Counter()
        self.slots: AbstractAsyncContextManager[None] = nullcontext()  # waiting for one counts against the deadline
        self.adapters = Adapters(cache_home() / "adapters" / os.urandom(6).hex())
        self._supervisor, self._settings = supervisor, settings
        self._deadlines: set[asyncio.Timeout] = set()
        self._stopping = False

    async def run(
        self,
        job_id: str,
        call: Call,
        send: Send,
        *,
        paced: bool = False,
        timing: Timing | None = None,
        slot: Slot = UNWATCHED,
    ) -> Any:
        """Gives the reply, or None after a stream has gone to `send`. Raises only Failure.

        `paced` says that each send takes a round trip, so the engine need not deliver tokens more often.
        """
        exchange = Exchange(call, send, paced=paced, job_id=job_id, timing=timing, slot=slot)
        outcome, failure = "cancelled", None
        try:
            result = await self._within_deadline(exchange, call)
            outcome = "completed"
            return result
        except Failure as known:
            outcome, failure = known.code, known
            raise
        except Exception as error:
            log_bug(error)
            outcome = "internal_error"
            raise unexpected(error) from error
        finally:
            self.outcomes[outcome] += 1
            log_job(job_id, outcome, call, exchange.timing, failure)

    def record(self, job_id: str, outcome: str, summary: str = "not run") -> None:
        """For a job that never became a call."""
        self.outcomes[outcome] += 1
        log.info(
            "job %r %s: %s", job_id[:64], outcome, summary, extra={"fields": {"job": job_id[:64], "outcome": outcome}}
        )

    @property
    def in_flight(self) -> int:
        return len(self._deadlines)

    def stop(self) -> None:
        """Fails every call, now and later, as worker_stopping."""
        self._stopping = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def _within_deadline(self, exchange: Exchange, call: Call) -> Any:
        timeout_s = self._settings.request_timeout
        deadline = asyncio.timeout(0 if self._stopping else timeout_s)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                async with self.slots:
                    return await self._prepared(exchange, call)
        except TimeoutError:
            if self._stopping:
                raise stopping() from None
            fix = "Retry, ask for fewer tokens, or raise REQUEST_TIMEOUT."
            raise Failure("request_timeout", f"The job was not finished after {timeout_s:g} s.", fix) from None
        finally:
            self._deadlines.discard(deadline)

    async def _prepared(self, exchange: Exchange, call: Call) -> Any:
        engine = self._supervisor.engine or await self._first_engine()
        body = (await exchange.prepare(engine)).body
        async with self.adapters.using(body and body["model"], engine) as adapter:
            ticket = Ticket(request=None if call.route in routes.WITHOUT_THE_MODEL else body)
            return await self._with_replays(exchange, ticket, adapter)

    async def _with_replays(self, exchange: Exchange, ticket: Ticket, adapter: Adapter | None) -> Any:
        cause = None
        while True:
            async with self._supervisor.lease(ticket) as engine:
                try:
                    if adapter:
                        await self.adapters.load(adapter, engine)
                    return await exchange.attempt(engine)
                except DivergedError:
                    assert cause
                    raise replace(cause, message=cause.message + _CANNOT_CONTINUE) from None
                except NoAnswerError as error:
                    if not await engine.is_down():
                        raise replies.on_a_live_engine(error, ticket.request) from None
                    assert ticket.cause
                    cause = await ticket.cause  # while still inside, or the supervisor would not count this job
            if ticket.standing.accused or ticket.standing.replays > self._settings.max_job_replays:
                raise cause
            if not exchange.can_go_on:
                raise replace(cause, message=cause.message + _CANNOT_CONTINUE)
            exchange.timing.replays += 1

    async def _first_engine(self) -> Engine:
        async with self._supervisor.lease(Ticket()) as engine:
            return engine


def stopping() -> Failure:
    return Failure("worker_stopping", "The worker was told to stop before the job was finished.", "Retry.")
