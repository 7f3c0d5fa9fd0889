"""Whose fault a failure is, and how many more deaths a worker may have."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from vllm_worker.diagnosis.wording import lasting_exception
from vllm_worker.failures import Failure, Fault

_SIGNALS_OF_A_BUG = ("SIGSEGV", "SIGABRT", "SIGFPE")  # the others come from the host, or from outside
_CAN_PASS = ("disk_full", "model_gated", "model_not_found", "revision_not_found")


class Whose(Enum):
    DEPLOYMENT = "deployment"  # it would fail on any host that the endpoint can get
    HOST = "host"
    EITHER = "either"


def of_a_failed_start(failures: Sequence[Failure]) -> tuple[Whose, Failure]:
    """From the failure of each attempt, in order: whose fault it is, and what callers are told."""
    last = failures[-1]
    cause = last.cause
    if last.code == "engine_dead" and cause.exception and sum(_same(last, other) for other in failures) > 1:
        last = lasting_exception(cause.exception, cause.exception_text or "", cause.phase)
    if last.may_pass_elsewhere:
        return Whose.EITHER, last
    if last.fault is Fault.DEPLOYMENT or last.code == "gpu_out_of_memory":
        return Whose.DEPLOYMENT, last.as_lasting()
    is_a_hang = last.code == "startup_timeout" and cause.phase != "download"
    if last.code == "gpu_fault" or (last.fault is Fault.HOST and not is_a_hang):
        return Whose.HOST, last
    return Whose.EITHER, last


def _same(one: Failure, other: Failure) -> bool:
    """Addresses and sizes differ from one start to the next."""

    def words(failure: Failure) -> list[str]:
        return [word for word in (failure.cause.exception_text or "").split() if word.isalpha()]

    return (one.code, one.cause.exception, words(one)) == (other.code, other.cause.exception, words(other))


def can_pass(failure: Failure) -> bool:
    """Without a change to the deployment: someone frees the disk, or accepts a model's terms."""
    return failure.code in _CAN_PASS


def a_request_can_cause(failure: Failure) -> bool:
    cause = failure.cause
    if failure.fault is not Fault.ENGINE or cause.hardware:
        return False
    if failure.code == "engine_dead":
        return bool(cause.exception) or cause.signal in _SIGNALS_OF_A_BUG
    return cause.signal is None  # a process that was stopped also hangs


@dataclass(frozen=True)
class Standing:
    """What the deaths under one job say about it."""

    strikes: int = 0
    replays: int = 0  # its first death, and those that neither narrowed the search nor led to a safer plan
    group: tuple[int, int] | None = None  # suspects of different groups never share the engine
    alone: bool = False
    last_cause: tuple[str, str | None, str | None] | None = None
    accused: bool = False


def after_a_death(victims: Sequence[Standing], failure: Failure, *, life: int, has_safer_plan: bool) -> list[Standing]:
    """Most deaths are nobody's fault, so a first one parts nobody. From the second on, the suspects are halved."""
    cause = (failure.code, failure.cause.exception, failure.cause.signal)
    suspects: dict[tuple[int, int] | None, list[int]] = defaultdict(list)
    for number, victim in enumerate(victims):
        if victim.strikes and not failure.cause.hardware:
            suspects[victim.group].append(number)
    after = []
    for number, before in enumerate(victims):
        now, peers = replace(before, strikes=before.strikes + 1, last_cause=cause), suspects[before.group]
        if number in peers and len(victims) == 1:
            is_proven = before.last_cause == cause and a_request_can_cause(failure) and not has_safer_plan
            now = replace(now, accused=is_proven)
        elif number in peers and (len(peers) > 1 or before.group is None):
            now = replace(now, group=(life, peers[0] if peers.index(number) < len(peers) / 2 else peers[-1]))
        elif number in peers:
            now = replace(now, alone=True)
        has_taught = has_safer_plan or now.accused or (now.group, now.alone) != (before.group, before.alone)
        after.append(now if before.strikes and has_taught else replace(now, replays=before.replays + 1))
    return after


def blamed(failure: Failure, deaths: int) -> Failure:
    return replace(
        failure.as_lasting(),
        message=f"{failure.message} It died {deaths} times under this job, at last alone, and works without it.",
        fix="Change the request (a shorter prompt, fewer images, a smaller n)."
        + (f" Or on the endpoint: {failure.remedy}" if failure.remedy and failure.code != "engine_dead" else ""),
    )


_WINDOW_S = 600
# Deaths that were traced to a job are forgiven, but only a worker that also serves earns that.
_FIRST_PARDONS, _MOST_PARDONS, _JOBS_PER_PARDON = 3, 5, 4


def deaths_on_account(searches: Sequence[Sequence[int]]) -> int:
    """From each suspect's deaths that taught something. Several culprits may be sought at once, but only a few."""
    longest = max(map(len, searches), default=0)
    return min(len({life for search in searches for life in search}), _FIRST_PARDONS * longest)


@dataclass
class RestartBudget:
    most_restarts: int
    _deaths_s: dict[int, float] = field(default_factory=dict)  # by the engine's life
    _last_served_s: float = float("-inf")
    _pardons: float = _FIRST_PARDONS

    def note_served(self, now_s: float) -> None:
        self._last_served_s = now_s
        self._pardons = min(_MOST_PARDONS, self._pardons + 1 / _JOBS_PER_PARDON)

    def note_death(self, life: int, now_s: float) -> None:
        """An old death is forgotten only if a job has been served since."""
        kept = {n: at_s for n, at_s in self._deaths_s.items() if now_s - at_s < _WINDOW_S or at_s > self._last_served_s}
        self._deaths_s = kept | {life: now_s}

    def is_spent(self, on_account: int = 0) -> bool:
        """`on_account` is the deaths of a search for a culprit that is still going on."""
        return len(self._deaths_s) - on_account > self.most_restarts

    def pardon(self, lives: Iterable[int]) -> bool:
        if self._pardons < 1:
            return False
        self._pardons -= 1
        for life in lives:
            self._deaths_s.pop(life, None)
        return True
