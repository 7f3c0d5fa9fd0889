"""How careful a start is, and the options that this changes."""

from dataclasses import dataclass

from vllm_worker.config.flags import Options
from vllm_worker.plan.memory import DEFAULT_UTILIZATION, Batch

LAST_RUNG = 3
_SHARE_STEP = 0.04  # of the GPU
_FIXED_CACHE_STEP = 0.1  # of a cache whose size was set


@dataclass(frozen=True)
class Caution:
    rung: int = 0  # on the ladder against GPU OOM
    keep_kv_cache: bool = False  # a smaller cache has proved too small for the context
    spare_ram: bool = False
    spawn: bool = False
    is_second_try: bool = False
    withdrawn: frozenset[str] = frozenset()  # options that the worker chose, and has taken back


@dataclass(frozen=True)
class MeasuredCache:
    """Of the first engine that served."""

    size_bytes: int
    context_bytes: int  # what one request of its context takes
    gpu_bytes: int


def safer_options(options: Options, caution: Caution, batch: Batch, measured: MeasuredCache | None = None) -> Options:
    """The options to change. Never the context or the weights."""
    # The cache's size is no part of the compile cache's key, so it goes first.
    changes = _smaller_cache(options, 0 if caution.keep_kv_cache else min(caution.rung, 2), measured)
    if caution.rung >= 2 or caution.spare_ram:
        changes["max_num_seqs"] = max(1, min(batch.sequences // 2, 128))
    if caution.rung >= 2 and options.get("enable_chunked_prefill") is not False and batch.tokens > 2048:
        changes["max_num_batched_tokens"] = max(2048, batch.tokens // 2)  # below that, an image may not fit a step
    if caution.rung >= LAST_RUNG:
        changes["enforce_eager"] = True
    if caution.spare_ram:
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
