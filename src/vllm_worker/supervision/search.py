"""The search for a job that kills the engine. Pure decisions, by one rule.

The suspects are the jobs that were on the engine at each of its last deaths. From the second death on, half of them get
a head start on the next engine. If that one dies too, the culprit is among them, and otherwise among the rest.
"""

from collections.abc import Sequence

from vllm_worker.supervision import blame
from vllm_worker.supervision.blame import Death
from vllm_worker.supervision.gate import Ticket

MIN_TURN_S = 3
MAX_TURN_S = 15


class Search:
    def __init__(self) -> None:
        self.turn_s: float = MIN_TURN_S  # jobs that run well for this long are cleared
        self._suspects: set[int] = set()  # by their numbers, so that a job that has ended is not kept in memory
        self._has_recurred = False

    def note_death(self, victims: Sequence[Ticket], death: Death) -> bool:
        """Takes the jobs that gave the engine work. Returns whether this death narrows the search."""
        if death.failure.cause.hardware:
            return False  # it says nothing about any job, so the search stands where it was
        again = [ticket for ticket in victims if ticket.number in self._suspects]
        suspects = again or victims
        self._has_recurred = bool(again)
        self._suspects = {ticket.number for ticket in suspects}

        # The culprit would take about as long to kill the next engine.
        ran_s = max((death.at_s - ticket.entered_s for ticket in suspects), default=0)
        self.turn_s = min(max(MIN_TURN_S, 2 * ran_s), MAX_TURN_S)
        return self._has_recurred and len(victims) > 1

    def head_start(self, waiting: Sequence[Ticket]) -> list[Ticket]:
        """After a first death all jobs run together again, since most deaths are not caused by a job."""
        if not self._has_recurred:
            return []
        suspects = [ticket for ticket in waiting if ticket.number in self._suspects]
        suspects.sort(key=lambda ticket: ticket.number)
        half = max(1, len(suspects) // 2)
        return suspects[:half]

    def clear(self, tickets: Sequence[Ticket]) -> None:
        self._suspects -= {ticket.number for ticket in tickets}


def culprit_among(victims: Sequence[Ticket]) -> Ticket | None:
    """A job is accused after two deaths of one kind, if it was alone at the last and no safer plan is left."""
    if len(victims) != 1 or len(victims[0].deaths) < 2:
        return None
    if victims[0].saw_a_job_leave_early:
        return None
    before, last = victims[0].deaths[-2:]
    if last.led_to_safer_plan or not blame.a_request_can_cause(last.failure):
        return None
    if blame.kind_of(before.failure) != blame.kind_of(last.failure):
        return None
    return victims[0]
