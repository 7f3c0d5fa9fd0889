"""What to do differently after the engine failed. Pure decisions."""

from dataclasses import dataclass, replace

from vllm_worker.config.flags import Options
from vllm_worker.failures import Failure
from vllm_worker.fit.budget import DEFAULT_UTILIZATION, Batch

LAST_RUNG = 3
_SHARE_STEP = 0.04
_MAY_BE_THE_FORK = ("engine_dead", "engine_hung", "gpu_fault", "gpu_unavailable", "startup_timeout")


@dataclass(frozen=True)
class Caution:
    rung: int = 0  # on the ladder against GPU OOM
    keep_kv_cache: bool = False  # a smaller cache has proved too small for the context
    spare_ram: bool = False
    spawn: bool = False


def safer_options(options: Options, caution: Caution, batch: Batch) -> Options:
    """The options to change. Never the context or the weights."""
    changes: Options = {}
    # The cache's size is no part of the compile cache's key, so it goes first.
    if (steps := min(caution.rung, 2)) and not caution.keep_kv_cache:
        if fixed_bytes := options.get("kv_cache_memory_bytes"):
            changes["kv_cache_memory_bytes"] = int(fixed_bytes * (1 - 0.1 * steps))
        else:
            share = min(options.get("gpu_memory_utilization", DEFAULT_UTILIZATION), 0.95)
            changes["gpu_memory_utilization"] = round(max(share / 2, share - _SHARE_STEP * steps), 2)
    if caution.rung >= 2 or caution.spare_ram:
        changes["max_num_seqs"] = max(1, min(batch.sequences // 2, 128))
    if caution.rung >= 2 and options.get("enable_chunked_prefill") is not False and batch.tokens > 2048:
        changes["max_num_batched_tokens"] = max(2048, batch.tokens // 2)  # below that, an image may not fit a step
    if caution.rung >= LAST_RUNG:
        changes["enforce_eager"] = True
    if caution.spare_ram:
        changes["mm_processor_cache_gb"] = 0
    return {name: value for name, value in changes.items() if options.get(name) != value}


def after_death(caution: Caution, failure: Failure) -> Caution:
    if failure.code == "gpu_out_of_memory":
        return replace(caution, rung=min(LAST_RUNG, caution.rung + 1))
    return replace(caution, spare_ram=True) if failure.code == "host_out_of_memory" else caution


def after_failed_start(caution: Caution, failure: Failure) -> Caution | None:
    """None when nothing is left to try. Every step is one-way, so a start ends after a few attempts."""
    if failure.code in _MAY_BE_THE_FORK:
        following = replace(caution, spawn=True)
    elif failure.code in ("context_does_not_fit", "model_does_not_fit") and caution.rung and not caution.keep_kv_cache:
        following = replace(caution, keep_kv_cache=True, rung=max(2, caution.rung))
    elif failure.code == "model_does_not_fit":  # smaller batches and no CUDA graphs leave more for the cache
        following = replace(caution, keep_kv_cache=True, rung=LAST_RUNG)
    elif failure.details.get("phase") == "weights":
        following = caution
    else:
        following = after_death(caution, failure)
    return None if following == caution else following
