"""Whose fault a failure is, and how many more deaths a worker may have."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from vllm_worker.diagnosis.wording import is_only_a_death, lasting_exception
from vllm_worker.failures import Code, Failure, Fault

_SIGNALS_OF_A_BUG = ("SIGSEGV", "SIGABRT", "SIGFPE")  # the others come from the host, or from outside
_NEVER_OF_A_HOST = ("ValueError", "TypeError", "KeyError", "AttributeError", "AssertionError", "NotImplementedError")
_CAN_PASS = (Code.DISK_FULL, Code.MODEL_GATED, Code.MODEL_NOT_FOUND, Code.REVISION_NOT_FOUND)

Group = tuple[int, int]  # the life of the engine that it was formed after, and its first member


class Whose(Enum):
    DEPLOYMENT = "deployment"  # it would fail on any host that the endpoint can get
    HOST = "host"
    EITHER = "either"


def of_a_failed_start(failures: Sequence[Failure]) -> tuple[Whose, Failure]:
    """Takes the failure of each attempt, in order. Returns whose fault it is, and what callers are told."""
    last = failures[-1]
    cause = last.cause
    has_recurred = any(_same(last, earlier) for earlier in failures[:-1])
    if is_only_a_death(last) and cause.exception and has_recurred:
        last = lasting_exception(cause.exception, cause.exception_text or "", cause.phase)
    if last.may_pass_elsewhere:
        return Whose.EITHER, last
    if last.fault is Fault.DEPLOYMENT or last.code == Code.GPU_OUT_OF_MEMORY:
        return Whose.DEPLOYMENT, last.as_lasting()
    is_a_hang = last.code == Code.STARTUP_TIMEOUT and cause.phase != "download"
    if last.code == Code.GPU_FAULT or (last.fault is Fault.HOST and not is_a_hang):
        return Whose.HOST, last
    return Whose.EITHER, last


def _same(one: Failure, other: Failure) -> bool:
    """Addresses and sizes differ from one start to the next."""

    def words(failure: Failure) -> list[str]:
        return [word for word in (failure.cause.exception_text or "").split() if word.isalpha()]

    return (one.code, one.cause.exception, words(one)) == (other.code, other.cause.exception, words(other))


def can_pass(failure: Failure) -> bool:
    """Says whether it can end with no change to the deployment, as when someone frees the disk."""
    return failure.code in _CAN_PASS


def a_request_can_cause(failure: Failure) -> bool:
    cause = failure.cause
    if failure.fault is not Fault.ENGINE or cause.hardware:
        return False
    if failure.code == Code.ENGINE_DEAD:
        return bool(cause.exception) or cause.signal in _SIGNALS_OF_A_BUG
    return cause.signal is None  # a process that was stopped also hangs


@dataclass(frozen=True)
class Suspicion:
    """What the deaths under one job say about it."""

    strikes: int = 0  # the deaths that it was present at
    replays: int = 0  # its first death, and those that neither narrowed the search nor led to a safer plan
    group: Group | None = None  # suspects of different groups never share the engine
    alone: bool = False
    last_cause: tuple[str, str | None, str | None] | None = None
    accused: bool = False
    ran_well: bool = False  # since the last death, for longer than it took to die; it then holds up no other job

    @property
    def needs_a_turn(self) -> bool:
        return self.group is not None or self.alone

    def cleared(self) -> "Suspicion":
        return replace(self, group=None, alone=False, ran_well=True)


def after_a_death(
    victims: Sequence[Suspicion], failure: Failure, *, life: int, has_safer_plan: bool
) -> list[Suspicion]:
    """After a first crash all jobs run together again, since most crashes are not caused by a job.

    From its second crash on, a job is a suspect. Each crash halves the suspects, until one runs alone.
    """
    cause = (failure.code, failure.cause.exception, failure.cause.signal)
    after = [replace(victim, strikes=victim.strikes + 1, last_cause=cause, ran_well=False) for victim in victims]
    has_likelier_suspects = any(victim.strikes and not victim.ran_well for victim in victims)
    bystanders = [number for number, victim in enumerate(victims) if victim.ran_well and has_likelier_suspects]
    suspects_by_group: dict[Group | None, list[int]] = defaultdict(list)
    for number, victim in enumerate(victims):
        if victim.strikes and not failure.cause.hardware and number not in bystanders:
            suspects_by_group[victim.group].append(number)

    for group, suspects in suspects_by_group.items():
        if len(victims) == 1:
            is_proven = victims[0].last_cause == cause and a_request_can_cause(failure) and not has_safer_plan
            after[0] = replace(after[0], accused=is_proven)
        elif len(suspects) == 1 and group is not None:
            after[suspects[0]] = replace(after[suspects[0]], alone=True)
        else:
            middle = (len(suspects) + 1) // 2
            for half in (suspects[:middle], suspects[middle:]):
                for number in half:
                    after[number] = replace(after[number], group=(life, half[0]))

    for number, before in enumerate(victims):
        now = after[number]
        has_moved = now.group != before.group or now.alone != before.alone
        has_narrowed = now.accused or (has_moved and not before.ran_well)  # or a slow culprit would go round for ever
        if number in bystanders:
            after[number] = before
        elif not (before.strikes and (has_narrowed or has_safer_plan)):
            after[number] = replace(now, replays=before.replays + 1)
    return after


@dataclass
class Accusations:
    """A sick host fails under some jobs and not under others, so it looks like one poison job after another."""

    _first_by_cause: dict[object, int] = field(default_factory=dict)

    def fall_on_the_host(self, failure: Failure, request: object) -> bool:
        """Notes one. The same request, sent again, is no second job."""
        is_of_the_software = failure.code == Code.ENGINE_DEAD and failure.cause.exception in _NEVER_OF_A_HOST
        if is_of_the_software or failure.code in (Code.GPU_OUT_OF_MEMORY, Code.HOST_OUT_OF_MEMORY):
            return False
        fingerprint = hash(repr(request))
        return self._first_by_cause.setdefault((failure.code, failure.cause.signal), fingerprint) != fingerprint


def blamed(failure: Failure, deaths: int) -> Failure:
    message = f"{failure.message} It died {deaths} times under this job, at last alone, and works without it."
    fix = "Change the request (a shorter prompt, fewer images, a smaller n)."
    if failure.remedy and failure.code != Code.ENGINE_DEAD:
        fix += f" Or on the endpoint: {failure.remedy}"
    return replace(failure.as_lasting(), message=message, fix=fix)


_WINDOW_S = 600
# A worker may blame a few jobs for its deaths. It earns the right to blame more only by serving others.
_CULPRITS_AT_FIRST = 3
_MOST_CULPRITS = 5
_JOBS_PER_CULPRIT = 4


def deaths_on_account(searches: Sequence[Sequence[int]]) -> int:
    """Counts the deaths that narrowed a search for a culprit. Only a few searches count at once."""
    longest = max(map(len, searches), default=0)
    return min(len({life for search in searches for life in search}), _CULPRITS_AT_FIRST * longest)


@dataclass
class RestartBudget:
    most_restarts: int
    _deaths_s: dict[int, float] = field(default_factory=dict)  # by the engine's life
    _last_served_s: float = float("-inf")
    _culprits_left: float = _CULPRITS_AT_FIRST

    def note_served(self, now_s: float) -> None:
        self._last_served_s = now_s
        self._culprits_left = min(_MOST_CULPRITS, self._culprits_left + 1 / _JOBS_PER_CULPRIT)

    def is_long_past(self, death_s: float, now_s: float) -> bool:
        """An old death is forgotten only if a job has been served since."""
        return now_s - death_s >= _WINDOW_S and death_s <= self._last_served_s

    def note_death(self, life: int, now_s: float) -> None:
        for earlier, at_s in list(self._deaths_s.items()):
            if self.is_long_past(at_s, now_s):
                del self._deaths_s[earlier]
        self._deaths_s[life] = now_s

    def is_spent(self, on_account: int = 0) -> bool:
        """`on_account` is the deaths of a search for a culprit that is still going on."""
        return len(self._deaths_s) - on_account > self.most_restarts

    def charge_to_a_job(self, lives: Iterable[int]) -> bool:
        """These deaths then no longer count against the worker. Returns False if too many jobs have been blamed."""
        if self._culprits_left < 1:
            return False
        self._culprits_left -= 1
        for life in lives:
            self._deaths_s.pop(life, None)
        return True
