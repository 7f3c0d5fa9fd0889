"""Lets jobs onto the engine: all together, with one group of suspects at a time among them, or a suspect alone."""

import asyncio
import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_worker.failures import Failure
from vllm_worker.supervision.blame import Suspicion

# These count only the time in which an engine is up.
_SHORTEST_TURN_S = 3
_LONGEST_TURN_S = 15
_LONGEST_WAIT_TO_BE_ALONE_S = 5
_LONGEST_HELD_S = 15  # after that, only a suspect that runs alone still holds a job up


@dataclass(eq=False)
class Ticket:
    """One job's history with the engine."""

    deaths: list[int] = field(default_factory=list)  # the engine's lives that ended under it
    alone: bool = False
    cause: "asyncio.Future[Failure] | None" = None  # of the death of the engine that it is on
    suspicion: Suspicion = field(default_factory=Suspicion)
    request: Any = None  # None if it gives the model no work
    number: int = field(default_factory=itertools.count().__next__)  # in order of arrival
    ran_s: float = 0  # since it was last let in
    waited_s: float = 0  # since it last came to the gate
    held_s: float = 0  # over all of its waits
    turn_s: float = _SHORTEST_TURN_S  # a suspect that runs well for this long is cleared


class Gate:
    """The likeliest suspects go first, so that a search ends soon. Other jobs wait only while a suspect runs alone."""

    def __init__(self) -> None:
        self.inside: set[Ticket] = set()
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self._open = False
        self._refusal: Failure | None = None

    @property
    def waiting(self) -> list[Ticket]:
        return list(self._waiting)

    @property
    def is_isolating(self) -> bool:
        is_alone_inside = len(self.inside) == 1 and next(iter(self.inside)).alone
        return is_alone_inside or any(ticket.alone for ticket in self._waiting)

    async def enter(self, ticket: Ticket) -> None:
        """Raises the refusal, if there is one. Always pair it with `leave`."""
        ticket.waited_s = 0
        admitted = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        self._admit()
        await admitted

    def leave(self, ticket: Ticket) -> None:
        self.inside.discard(ticket)
        self._waiting.pop(ticket, None)
        self._admit()

    def open(self) -> None:
        self._open = True
        self._admit()

    def close(self) -> set[Ticket]:
        """Returns those who were inside."""
        self._open = False
        inside = self.inside
        self.inside = set()
        for ticket in inside:  # a culprit would take about as long to kill the next engine
            ticket.turn_s = min(max(_SHORTEST_TURN_S, 2 * ticket.ran_s), _LONGEST_TURN_S)
        return inside

    def pass_time(self, seconds: float) -> None:
        """However long the suspects' own jobs are, the search goes on."""
        for ticket in self.inside:
            ticket.ran_s += seconds
            if ticket.suspicion.needs_a_turn and ticket.ran_s >= ticket.turn_s:
                ticket.suspicion = ticket.suspicion.cleared()
                ticket.alone = False
        for ticket in self._waiting:
            ticket.waited_s += seconds
            ticket.held_s += seconds
        self._admit()

    def refuse(self, failure: Failure | None) -> None:
        self._refusal = failure
        self._admit()

    def _admit(self) -> None:
        self._waiting = {ticket: admitted for ticket, admitted in self._waiting.items() if not admitted.cancelled()}
        if self._refusal:
            for admitted in self._waiting.values():
                admitted.set_exception(replace(self._refusal))  # a copy, or its traceback would grow with every job
            self._waiting.clear()
        if self._open and self._waiting:
            for ticket in self._next():
                ticket.ran_s = 0
                self.inside.add(ticket)
                self._waiting.pop(ticket).set_result(None)

    def _next(self) -> list[Ticket]:
        if self.is_isolating:
            return self._next_alone()
        suspects = [ticket for ticket in self._waiting if ticket.suspicion.group]
        if not suspects:
            return self.waiting
        groups_inside = [ticket.suspicion.group for ticket in self.inside if ticket.suspicion.group]
        likeliest = max(suspects, key=lambda ticket: ticket.suspicion.strikes)
        group = groups_inside[0] if groups_inside else likeliest.suspicion.group
        return [
            ticket
            for ticket in self._waiting
            if ticket.suspicion.group in (None, group) or ticket.held_s >= _LONGEST_HELD_S
        ]

    def _next_alone(self) -> list[Ticket]:
        """One that cannot have the engine to itself runs in company. If it kills that, it is the first on the next."""
        alone = [ticket for ticket in self._waiting if ticket.alone]
        if not self.inside:
            return [max(alone, key=lambda ticket: ticket.suspicion.strikes)]
        if any(ticket.alone for ticket in self.inside):
            return []
        return [ticket for ticket in alone if ticket.waited_s >= _LONGEST_WAIT_TO_BE_ALONE_S][:1]
