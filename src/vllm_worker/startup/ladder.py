"""The ladder of safer plans: what is done differently after the engine has failed. Pure decisions.

A start that fails gets a second try, its cause's cure or more memory. Then the worker takes back its own choices, and
then it drops its features. Only when plain vLLM has failed too is anything blamed.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from vllm_worker.config.flags import Options
from vllm_worker.failures import Code, Failure
from vllm_worker.plan.memory import DEFAULT_UTILIZATION, Batch

FEATURES_CHOICE = "engine_features"  # among the worker's own choices, all of its features
LAST_RUNG = 3
_MOST_CURES = 4
_SHARE_STEP = 0.04  # of the GPU
_FIXED_CACHE_STEP = 0.1  # of a cache whose size was set

_MAY_PASS = (Code.ENGINE_DEAD, Code.ENGINE_HUNG, Code.GPU_FAULT, Code.GPU_UNAVAILABLE, Code.STARTUP_TIMEOUT)
_OF_A_HANG = (Code.ENGINE_HUNG, Code.STARTUP_TIMEOUT)
_DOES_NOT_FIT = (Code.MODEL_DOES_NOT_FIT, Code.CONTEXT_DOES_NOT_FIT)
_OF_MEMORY = (Code.GPU_OUT_OF_MEMORY, Code.HOST_OUT_OF_MEMORY, *_DOES_NOT_FIT)
_OF_NO_OPTION = (Code.GPU_UNAVAILABLE, Code.DISK_FULL, Code.DOWNLOAD_FAILED, Code.MODEL_GATED, Code.MODEL_NOT_FOUND)
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM")
_NOT_OF_A_FORK = ("ValueError", "TypeError", "KeyError", "AttributeError", "ImportError", "ModuleNotFoundError")
# The worker's own choices, with the words of a failure that point to them. The last two can fail in any words.
_CHOICES = {
    "reasoning_parser": r"parser",
    "tool_call_parser": r"parser",
    "max_model_len": r"max.model.len",
    "compilation_config": r"",
    "tensor_parallel_size": r"",
}


@dataclass(frozen=True)
class MeasuredCache:
    """The KV cache of the first engine that served."""

    size_bytes: int
    context_bytes: int  # what one request of its context takes
    gpu_bytes: int


@dataclass(frozen=True)
class Precautions:
    rung: int = 0  # against GPU OOM: 1 shrinks the KV cache, 2 also the batch, and 3 also drops the CUDA graphs
    keep_kv_cache: bool = False  # a smaller cache has proved too small for the context
    spare_ram: bool = False
    spawn: bool = False
    is_second_try: bool = False
    withdrawn: frozenset[str] = frozenset()  # choices of the worker's that it has taken back
    cures: tuple[dict[str, str], ...] = ()  # the variables of each, in the order in which they were applied

    @property
    def are_none(self) -> bool:
        return self == Precautions()

    @property
    def is_plain(self) -> bool:
        return FEATURES_CHOICE in self.withdrawn

    def without(self, choice: str) -> "Precautions":
        return replace(self, withdrawn=self.withdrawn | {choice})

    def cured_of(self, failure: Failure) -> "Precautions":
        untried = [cure for cure in failure.cures if cure not in self.cures]
        return replace(self, cures=(*self.cures, *untried[:1])[:_MOST_CURES])

    def features(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        if self.is_plain:
            return ()
        return tuple(name for name in asked if not (name == "fork" and self.spawn))

    def changes(self, options: Options, batch: Batch, measured: MeasuredCache | None = None) -> Options:
        """Returns the options to change, which never include the context or the weights."""
        # The cache's size is no part of the compile cache's key, so it goes first.
        changes = _smaller_cache(options, 0 if self.keep_kv_cache else min(self.rung, 2), measured)
        if self.rung >= 2 or self.spare_ram:
            changes["max_num_seqs"] = max(1, min(batch.sequences // 2, 128))
        if self.rung >= 2 and options.get("enable_chunked_prefill") is not False and batch.tokens > 2048:
            changes["max_num_batched_tokens"] = max(2048, batch.tokens // 2)  # below that, an image may not fit a step
        if self.rung >= LAST_RUNG:
            changes["enforce_eager"] = True
        if self.spare_ram:
            changes["mm_processor_cache_gb"] = 0
        return {name: value for name, value in changes.items() if options.get(name) != value}


def _smaller_cache(options: Options, steps: int, measured: MeasuredCache | None) -> Options:
    fixed_bytes = options.get("kv_cache_memory_bytes")
    if measured:
        # Left to measure again, an engine whose compiled code is cached sees a lower peak, and takes a larger cache.
        step_bytes = _FIXED_CACHE_STEP * measured.size_bytes if fixed_bytes else _SHARE_STEP * measured.gpu_bytes
        least_bytes = max(measured.context_bytes, measured.size_bytes // 2)
        wanted_bytes = max(least_bytes, measured.size_bytes - steps * step_bytes)
        return {"kv_cache_memory_bytes": int(min(measured.size_bytes, wanted_bytes))}
    if not steps:
        return {}
    if fixed_bytes:
        return {"kv_cache_memory_bytes": int(fixed_bytes * (1 - _FIXED_CACHE_STEP * steps))}
    share = min(options.get("gpu_memory_utilization", DEFAULT_UTILIZATION), 0.95)
    return {"gpu_memory_utilization": round(max(share / 2, share - _SHARE_STEP * steps), 2)}


def after_failed_start(precautions: Precautions, failure: Failure, chosen: Collection[str] = ()) -> Precautions | None:
    """Returns None when nothing is left to try. Every step is one-way, so a start ends after a few attempts.

    `chosen` names the worker's own choices that a start could do without.
    """
    if failure.code in _MAY_PASS and not precautions.is_second_try:
        again = replace(precautions, is_second_try=True, spawn=precautions.spawn or _may_be_the_fork(failure))
        return again.cured_of(failure) if failure.code in _OF_A_HANG else again  # there is no time for two hangs
    following = precautions.cured_of(failure)
    if following == precautions and failure.code in _OF_MEMORY:
        following = _with_more_memory(precautions, failure)
    elif following == precautions:
        following = _without_a_choice(precautions, failure, chosen)
    if following == precautions and FEATURES_CHOICE in chosen:
        following = precautions.without(FEATURES_CHOICE)
    return None if following == precautions else following


def after_death(precautions: Precautions, failure: Failure) -> Precautions:
    if failure.code == Code.GPU_OUT_OF_MEMORY:
        return replace(precautions, rung=min(LAST_RUNG, precautions.rung + 1))
    if failure.code == Code.HOST_OUT_OF_MEMORY:
        return replace(precautions, spare_ram=True)
    if failure.cause.feature:
        return precautions.without(FEATURES_CHOICE)
    if failure.code == Code.ENGINE_DEAD:  # a fault or a hang may have passed, and their cures would cost speed for good
        return precautions.cured_of(failure)
    return precautions


def once_expired(precautions: Precautions, at_first: Precautions) -> Precautions:
    """Gives up what was done against deaths for lack of memory, once they are long past."""
    return replace(precautions, rung=at_first.rung, keep_kv_cache=at_first.keep_kv_cache, spare_ram=at_first.spare_ram)


def after_failed_restart(precautions: Precautions, failure: Failure, failures_in_a_row: int) -> Precautions:
    """The worker's choices have proved themselves by now. Its features go only if the failure recurs."""
    if precautions.cured_of(failure) != precautions:
        return precautions.cured_of(failure)
    if failure.code in _OF_MEMORY:
        return _with_more_memory(precautions, failure)
    if failures_in_a_row > 1 and failure.cause.signal not in _FROM_OUTSIDE:
        return precautions.without(FEATURES_CHOICE)
    return precautions


def _may_be_the_fork(failure: Failure) -> bool:
    return failure.cause.signal not in _FROM_OUTSIDE and failure.cause.exception not in _NOT_OF_A_FORK


def _with_more_memory(precautions: Precautions, failure: Failure) -> Precautions:
    if failure.code in _DOES_NOT_FIT and precautions.rung and not precautions.keep_kv_cache:
        return replace(precautions, keep_kv_cache=True, rung=max(2, precautions.rung))
    if failure.code == Code.MODEL_DOES_NOT_FIT:  # smaller batches and no CUDA graphs leave more for the cache
        return replace(precautions, keep_kv_cache=True, rung=LAST_RUNG)
    if failure.cause.phase == "weights":
        return precautions
    return after_death(precautions, failure)


def _without_a_choice(precautions: Precautions, failure: Failure, chosen: Collection[str]) -> Precautions:
    if failure.code in _OF_NO_OPTION or failure.cause.signal in _FROM_OUTSIDE:
        return precautions
    for name, words in _CHOICES.items():
        if name in chosen and name not in precautions.withdrawn and re.search(words, failure.message, re.IGNORECASE):
            return precautions.without(name)
    return precautions
