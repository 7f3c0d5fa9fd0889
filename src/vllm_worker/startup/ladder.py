"""What to try after the engine has failed. Pure decisions.

The changes that the evidence points to come first. Then come the guesses: plain vLLM with the same plan, each of the
worker's own choices taken back, and at last all of that together. A change after which the start fails in the same
way was not the cure, so the next attempt does without it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from vllm_worker.failures import Code, Failure
from vllm_worker.startup.precautions import FAST_CHOICE, FEATURES_CHOICE, LAST_RUNG, PLAIN_VLLM, Precautions

_MAX_CURES = 4
_MAY_PASS = (Code.ENGINE_DEAD, Code.ENGINE_HUNG, Code.GPU_FAULT, Code.GPU_UNAVAILABLE, Code.STARTUP_TIMEOUT)
_HANGS = (Code.ENGINE_HUNG, Code.STARTUP_TIMEOUT)
_OF_KERNELS = (Code.GPU_FAULT, Code.ENGINE_HUNG)
_DOES_NOT_FIT = (Code.MODEL_DOES_NOT_FIT, Code.CONTEXT_DOES_NOT_FIT)
_LACK_OF_MEMORY = (Code.GPU_OUT_OF_MEMORY, Code.HOST_OUT_OF_MEMORY, *_DOES_NOT_FIT)
_UNRELATED_TO_OPTIONS = (
    Code.GPU_UNAVAILABLE,
    Code.DOWNLOAD_FAILED,
    Code.MODEL_GATED,
    Code.MODEL_NOT_FOUND,
)
_SIGNALS_FROM_OUTSIDE = ("SIGKILL", "SIGTERM")
_CHOICES_THAT_THE_CAUSE_MUST_SHOW = ("reasoning_parser", "tool_call_parser", "max_model_len")
_CHOICES_THAT_MAY_CAUSE_ANYTHING = (FAST_CHOICE, "tensor_parallel_size")


@dataclass(frozen=True)
class FailedStart:
    precautions: Precautions
    failure: Failure


def after_failed_starts(
    failed: Sequence[FailedStart], chosen: Collection[str], *, may_guess: bool = True
) -> Precautions | None:
    """Returns None when nothing is left to try. `chosen` names the worker's own choices that a start can do without."""
    if failed[-1].failure.code == Code.DISK_FULL:  # no change helps, and the supervisor has waited for it to pass
        return None
    if failed[-1].failure.cause.has_wrong_graphs:
        return failed[-1].precautions.without(*PLAIN_VLLM)
    kills = [start for start in failed if _came_from_outside(start.failure)]
    if kills and kills[0] is failed[-1]:  # one kill says nothing about what was being tried
        return failed[-1].precautions
    failed = [start for start in failed if not kills or start is not kills[0]]

    first = _first_that_failed_alike(failed)
    candidates = _mends(first.precautions, first.failure, chosen)
    if may_guess:
        candidates += _guesses(first.precautions, first.failure, chosen, candidates)

    tried = [start.precautions for start in failed]
    for candidate in candidates:
        if candidate not in tried:
            return candidate
    return None


def after_failed_restarts(failed: Sequence[FailedStart], chosen: Collection[str]) -> Precautions:
    """The plan and the features have proved themselves by now. So the plan stays, and a guess waits for a repeat."""
    last = failed[-1].failure
    first = _first_that_failed_alike(failed)
    has_recurred = first is not failed[-1]
    may_guess = has_recurred and not _came_from_outside(last)
    features = [name for name in chosen if name == FEATURES_CHOICE]
    return after_failed_starts(failed, features, may_guess=may_guess) or first.precautions


def after_death(precautions: Precautions, failure: Failure) -> Precautions:
    """Takes the failure of an engine that has served."""
    if failure.code == Code.GPU_OUT_OF_MEMORY:
        return replace(precautions, rung=min(LAST_RUNG, precautions.rung + 1))
    if failure.code == Code.HOST_OUT_OF_MEMORY:
        return replace(precautions, spare_ram=True)
    if failure.cause.feature and failure.code != Code.DISK_FULL:
        return precautions.without_feature(failure.cause.feature)
    if failure.code != Code.ENGINE_DEAD:  # a fault or a hang may have passed, and their cures would cost speed for good
        return precautions
    cured = _with_cures(precautions, failure)
    return cured[0] if cured else precautions


def after_faults(precautions: Precautions, deaths: Sequence[Failure], chosen: Collection[str]) -> Precautions:
    """Takes the deaths of the engines that have served. One fault may pass, but a second may be the mode's."""
    faults = [
        death for death in deaths if death.code in _OF_KERNELS and not (death.cause.hardware or death.cause.signal)
    ]
    return precautions.without(FAST_CHOICE) if faults[1:] and FAST_CHOICE in chosen else precautions


def is_same_failure(one: Failure, other: Failure) -> bool:
    if (one.code, one.cause.exception) != (other.code, other.cause.exception):
        return False
    if one.cause.exception is None:
        return one.cause.phase == other.cause.phase
    return _words(one) == _words(other)


def _came_from_outside(failure: Failure) -> bool:
    return failure.cause.signal in _SIGNALS_FROM_OUTSIDE


def _words(failure: Failure) -> list[str]:
    """Leaves out addresses and sizes, which differ from one start to the next."""
    text = failure.cause.exception_text or ""
    return [word for word in text.split() if word.isalpha()]


def _first_that_failed_alike(failed: Sequence[FailedStart]) -> FailedStart:
    """Returns the start since which no change has made a difference."""
    last = failed[-1].failure
    first = failed[-1]
    for start in reversed(failed):
        has_new_cure = any(cure not in start.failure.cures for cure in last.cures)
        if has_new_cure or not is_same_failure(start.failure, last):
            break
        first = start
    return first


def _mends(precautions: Precautions, failure: Failure, chosen: Collection[str]) -> list[Precautions]:
    """Returns the changes that this failure points to, the likeliest first."""
    mends = []
    if failure.cause.feature:
        mends.append(precautions.without_feature(failure.cause.feature))

    # A cure can cost speed for good, so a fault that may pass first gets a second try. There is no time for two hangs.
    if failure.cures and failure.code not in _HANGS:
        precautions = _as_second_try(precautions, failure)
        mends.append(precautions)
    mends += _with_cures(precautions, failure)

    if failure.code in _LACK_OF_MEMORY:
        return mends + _with_more_memory(precautions, failure)
    for choice in _CHOICES_THAT_THE_CAUSE_MUST_SHOW:
        if choice in chosen and choice in failure.cause.options:
            mends.append(precautions.without(choice))
    return mends


def _guesses(
    precautions: Precautions, failure: Failure, chosen: Collection[str], mends: Sequence[Precautions]
) -> list[Precautions]:
    features = [name for name in chosen if name == FEATURES_CHOICE]
    last_mend = mends[-1] if mends else precautions
    if failure.code in _LACK_OF_MEMORY:
        return [last_mend.without(*features)]

    again = _as_second_try(precautions, failure)
    plain = again.without(*features)
    if failure.code in _UNRELATED_TO_OPTIONS or _came_from_outside(failure):
        return [plain]

    choices = [name for name in _CHOICES_THAT_MAY_CAUSE_ANYTHING if name in chosen]
    each_choice = [again.without(name) for name in choices]
    all_together = replace(plain, cures=last_mend.cures).without(*choices, *last_mend.withdrawn)
    return [plain, *each_choice, all_together]


def _as_second_try(precautions: Precautions, failure: Failure) -> Precautions:
    if failure.code in _MAY_PASS:
        return replace(precautions, is_second_try=True)
    return precautions


def _with_cures(precautions: Precautions, failure: Failure) -> list[Precautions]:
    """Returns the precautions with one more of the failure's cures, with two more, and so on."""
    steps = []
    for cure in failure.cures:
        if cure not in precautions.cures and len(precautions.cures) < _MAX_CURES:
            precautions = replace(precautions, cures=(*precautions.cures, cure))
            steps.append(precautions)
    return steps


def _with_more_memory(precautions: Precautions, failure: Failure) -> list[Precautions]:
    steps = []
    following = _next_rung(precautions, failure)
    while following != precautions:
        steps.append(following)
        precautions = following
        following = _next_rung(precautions, failure)
    return steps


def _next_rung(precautions: Precautions, failure: Failure) -> Precautions:
    has_shrunk_the_cache = precautions.rung and not precautions.keep_kv_cache
    if failure.code in _DOES_NOT_FIT and has_shrunk_the_cache:
        return replace(precautions, keep_kv_cache=True, rung=max(2, precautions.rung))
    if failure.code == Code.MODEL_DOES_NOT_FIT:  # smaller batches and no CUDA graphs leave more for the cache
        return replace(precautions, keep_kv_cache=True, rung=LAST_RUNG)
    if failure.code == Code.CONTEXT_DOES_NOT_FIT or failure.cause.phase == "weights":
        return precautions
    return after_death(precautions, failure)
