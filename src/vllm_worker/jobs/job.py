"""One job: all that is known of it from its input to its end, and what an operator learns of it."""

import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.engine.protocol import Used
from vllm_worker.failures import Failure, Fault
from vllm_worker.jobs.calls import Body, Call, Headers
from vllm_worker.jobs.continuation import Continuation
from vllm_worker.jobs.memory import Share
from vllm_worker.jobs.sse import Event
from vllm_worker.jobs.usage import Usage
from vllm_worker.logs import log
from vllm_worker.supervision.gate import Ticket

Send = Callable[[list[Event]], Awaitable[None]]
PassOn = Callable[[int, str, bytes], Awaitable[None]]  # a status, a content type, and the next part of a body
Aside = Callable[[], AbstractAsyncContextManager[None]]
Slot = Callable[[], AbstractAsyncContextManager[None]]


@dataclass(eq=False, kw_only=True)
class Job:
    ticket: Ticket = field(default_factory=Ticket)  # its history with the engine
    usage: Usage = field(default_factory=Usage)

    # From whoever took it.
    id: str
    call: Call
    send: Send  # gets the events of a stream
    paced: bool = False  # each send takes a round trip, so the engine need not deliver tokens more often
    on_answered: Callable[[], None] = lambda: None  # the engine is done with it, and only uploads remain
    aside: Aside = nullcontext  # within it, the job waits for another host and needs no slot
    slot: Slot = nullcontext  # within it, the job is one of those that may run at once
    memory: Share = field(default_factory=Share)
    pass_on: PassOn | None = None  # in HTTP mode, gets an answer that is to reach the caller as it is

    # From its preparation.
    body: Body | None = None  # as vLLM gets it
    has_default_length: bool = False  # or one that is only a bound, and may be cut to the context
    warnings: list[str] = field(default_factory=list)

    # From its runs.
    continuation: Continuation | None = None
    replays: int = 0
    model: str | None = None  # or the adapter; only a name that was served
    reply_id: str | None = None
    reply_headers: Headers = field(default_factory=list)
    has_passed_on: bool = False
    gpu: str = ""
    features: tuple[str, ...] = ()  # of the engine that it last ran on

    @property
    def can_go_on(self) -> bool:
        return not self.has_passed_on and (self.continuation is None or self.continuation.is_possible)

    def note_usage(self, used: Used) -> None:
        """After a crash, the engine takes a stream's reply so far for a part of its prompt."""
        if not (self.replays and self.usage.first_token_s):
            self.usage.note_report(used)

    def worker_report(self) -> dict[str, Any]:
        """Returns `worker` of its result."""
        worker_id = os.environ.get("RUNPOD_POD_ID") or socket.gethostname()
        report = {"id": worker_id, "gpu": self.gpu, "features": list(self.features), "replays": self.replays}
        return report | self.usage.milliseconds()

    def log_end(self, outcome: str, failure: Failure | None) -> None:
        """Never logs its content."""
        was_refused = failure is not None and failure.fault is Fault.REQUEST
        facts = {
            "route": self.call.route,
            "reply_id": self.reply_id,
            "model": self.model,
            **self.usage.for_the_log(is_completed=outcome == "completed", was_refused=was_refused),
            "replays": self.replays,
            **self.usage.milliseconds(),
            "param": failure.param[:80] if failure and failure.param else None,
            "reason": failure.reason_without(self.call.body) if failure else None,
        }
        facts = {name: value for name, value in facts.items() if value is not None}
        log_outcome(self.id, outcome, " ".join(f"{name}={value!r}" for name, value in facts.items()), facts)


def log_outcome(job_id: str, outcome: str, summary: str, facts: dict[str, Any]) -> None:
    fields = {"job": job_id[:64], "outcome": outcome} | facts
    log.info("job %r %s: %s", job_id[:64], outcome, summary, extra={"fields": fields})
