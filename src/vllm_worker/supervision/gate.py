"""Lets jobs onto the engine, and holds them while there is none."""

import asyncio
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_worker import clock
from vllm_worker.failures import Failure
from vllm_worker.supervision.blame import Death


@dataclass(eq=False)
class Ticket:
    """One job's history with the engine."""

    request: Any = None  # None if it gives the model no work
    number: int = field(default_factory=itertools.count().__next__)  # in order of arrival
    entered_s: float = 0  # when it was last let in
    cause: "asyncio.Future[Failure] | None" = None  # of the death of the engine that it is on
    deaths: list[Death] = field(default_factory=list)  # of the engines that it was on
    is_accused: bool = False
    saw_a_job_leave_early: bool = False  # on its present engine, which that job may have hung or harmed

    def tell(self, cause: Failure) -> None:
        if self.cause and not self.cause.done():
            self.cause.set_result(replace(cause))  # a copy, or its traceback would grow with every job


class Gate:
    def __init__(self) -> None:
        self.inside: set[Ticket] = set()
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self._is_open = False
        self._head_start: set[Ticket] = set()
        self._refusal: Failure | None = None

    @property
    def waiting(self) -> list[Ticket]:
        return list(self._waiting)

    @property
    def is_isolating(self) -> bool:
        """Says whether some jobs have a head start, so that all others must wait."""
        return bool(self._head_start)

    async def enter(self, ticket: Ticket) -> None:
        """Raises the refusal, if there is one. Always pair it with `leave`."""
        admitted = asyncio.get_running_loop().create_future()
        self._waiting[ticket] = admitted
        self._admit()
        await admitted

    def leave(self, ticket: Ticket) -> None:
        self.inside.discard(ticket)
        self._waiting.pop(ticket, None)
        self._head_start.discard(ticket)
        self._admit()

    def note_early_leave(self, ticket: Ticket) -> None:
        """Takes a job that leaves before the engine has answered it, such as one that is cancelled."""
        if ticket in self.inside and ticket.request is not None:
            for other in self.inside:
                other.saw_a_job_leave_early = True

    def open(self, head_start: Collection[Ticket] = ()) -> None:
        """The jobs with a head start run by themselves, until they have all left or the gate is opened again."""
        self._is_open = True
        self._head_start = set(head_start)
        self._admit()

    def close(self) -> set[Ticket]:
        """Returns those who were inside."""
        inside = self.inside
        self.inside = set()
        self._is_open = False
        self._head_start = set()
        return inside

    def refuse(self, failure: Failure | None) -> None:
        self._refusal = failure
        self._admit()

    def _admit(self) -> None:
        for ticket, admitted in list(self._waiting.items()):
            if admitted.cancelled():
                continue  # it is about to leave
            if self._refusal:
                del self._waiting[ticket]
                admitted.set_exception(replace(self._refusal))
            elif self._may_enter(ticket):
                del self._waiting[ticket]
                self.inside.add(ticket)
                ticket.entered_s = clock.now_s()
                ticket.saw_a_job_leave_early = False
                admitted.set_result(None)

    def _may_enter(self, ticket: Ticket) -> bool:
        if self._head_start:
            return ticket in self._head_start
        return self._is_open
