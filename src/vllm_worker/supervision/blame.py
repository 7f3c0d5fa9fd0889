"""Whose fault a failure is, and how many more deaths a worker or a job may have. Pure decisions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from vllm_worker.engine.diagnosis.fixes import as_lasting_exception
from vllm_worker.engine.diagnosis.wording import is_only_a_death
from vllm_worker.failures import Code, Failure, Fault
from vllm_worker.startup.ladder import is_same_failure
from vllm_worker.startup.precautions import Precautions

WINDOW_S = 600

_SIGNALS_OF_A_BUG = ("SIGSEGV", "SIGABRT", "SIGFPE")  # the others come from the host, or from outside
_CAN_PASS = (Code.DISK_FULL, Code.MODEL_GATED, Code.MODEL_NOT_FOUND, Code.REVISION_NOT_FOUND)
_KERNEL_LIBRARIES = ("triton", "flashinfer", "deep_gemm", "flash_attn", "tilelang", "cutlass", "nvidia_cutlass_dsl")
_PHASE_THAT_RUNS_KERNELS = "compile"  # it includes profiling and warming up


class Whose(Enum):
    DEPLOYMENT = "deployment"  # it would fail on any host that the endpoint can get
    HOST = "host"
    EITHER = "either"


def of_a_failed_start(failures: Sequence[Failure]) -> tuple[Whose, Failure]:
    """Takes the failure of each attempt, in order. Returns whose fault it is, and what callers are told."""
    last = _with_unknown_exception_judged(failures)
    if last.may_pass_elsewhere:
        return Whose.EITHER, last
    if last.fault is Fault.DEPLOYMENT or last.code == Code.GPU_OUT_OF_MEMORY:
        return Whose.DEPLOYMENT, last.as_lasting()

    is_a_hang = last.code == Code.STARTUP_TIMEOUT and last.cause.phase != "download"
    if is_a_hang:
        return Whose.EITHER, last
    if last.code == Code.GPU_FAULT or last.fault is Fault.HOST:
        return Whose.HOST, last
    return Whose.EITHER, last


def _with_unknown_exception_judged(failures: Sequence[Failure]) -> Failure:
    """An exception that no rule knows can be the deployment's, if it recurs before any kernel has run."""
    last = failures[-1]
    cause = last.cause
    if not is_only_a_death(last) or cause.exception is None:
        return last
    if cause.phase == _PHASE_THAT_RUNS_KERNELS or cause.package in _KERNEL_LIBRARIES:
        return last
    if not any(is_same_failure(last, earlier) for earlier in failures[:-1]):
        return last
    return as_lasting_exception(last)


def after_serving(failure: Failure) -> Failure:
    """This deployment has served, so the next worker probably will. Its callers should try again."""
    if failure.retryable:
        return failure
    return replace(failure, code=Code.ENGINE_DEAD, fix="Retry.")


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


def a_sick_host_can_cause(failure: Failure) -> bool:
    """An exception of Python's own is a bug, which the same request meets on any host."""
    cause = failure.cause
    if failure.code in (Code.GPU_FAULT, Code.ENGINE_HUNG):
        return True
    if failure.code != Code.ENGINE_DEAD:
        return False
    if cause.exception is None:
        return True
    return cause.is_of_the_system


def kind_of(failure: Failure) -> tuple[object, ...]:
    """Deaths of one kind count as the same. The exception's text is left out, as it can hold a request's words."""
    cause = failure.cause
    return failure.code, cause.exception, cause.signal, cause.hardware


def blamed(failure: Failure, deaths: int) -> Failure:
    message = f"{failure.message} It died {deaths} times under this request, at last alone, and works without it."
    fix = "Change the request (a shorter prompt, fewer images, a smaller n)."
    if failure.remedy and failure.code != Code.ENGINE_DEAD:
        fix += f" Or on the endpoint: {failure.remedy}"
    return replace(failure.as_lasting(), message=message, fix=fix)


@dataclass(eq=False)
class Death:
    """The end of one engine. The restart budget and the jobs that were on that engine all hold this one object."""

    failure: Failure
    at_s: float
    precautions: Precautions = field(default_factory=Precautions)  # that the engine had
    led_to_safer_plan: bool = False
    is_forgiven: bool = False  # it has narrowed the search for a poison job, or has been traced to one


def may_run_again(deaths: Sequence[Death], max_replays: int) -> bool:
    """Takes the deaths that a job was present at."""
    counted = [death for death in deaths if not death.is_forgiven and not death.led_to_safer_plan]
    return max_replays > 0 and len(counted) <= max_replays


class RestartBudget:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._deaths: list[Death] = []
        self._last_served_s = float("-inf")

    @property
    def is_spent(self) -> bool:
        counted = [death for death in self._deaths if not death.is_forgiven]
        return len(counted) > self._max_restarts

    def note_served(self, now_s: float) -> None:
        self._last_served_s = now_s

    def note_death(self, death: Death) -> None:
        self._deaths = [earlier for earlier in self._deaths if not self.is_long_past(earlier.at_s, death.at_s)]
        self._deaths.append(death)

    def is_long_past(self, death_s: float, now_s: float) -> bool:
        """An old death is forgotten only if a job has been served since."""
        return now_s - death_s >= WINDOW_S and death_s <= self._last_served_s
