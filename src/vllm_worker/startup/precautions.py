"""What a start does differently after failures, and the options that follow from that."""

from dataclasses import dataclass, replace

from vllm_worker.config.flags import Options
from vllm_worker.fit.memory import DEFAULT_UTILIZATION, Batch

FEATURES_CHOICE = "engine_features"  # among the worker's own choices, all of its features
FAST_CHOICE = "compilation_config"  # not to compile
PLAIN_VLLM = frozenset((FEATURES_CHOICE, FAST_CHOICE))  # what a start is without
LAST_RUNG = 3

_SHARE_STEP = 0.04  # of the GPU
_FIXED_CACHE_STEP = 0.1  # of a cache whose size was set
_MAX_SEQUENCES = 128
_MIN_BATCH_TOKENS = 2048  # below that, few models fit an image into a step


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
    is_second_try: bool = False  # after a failure that may pass. It does without a stored compile cache
    withdrawn: frozenset[str] = frozenset()  # choices of the worker's that it has taken back
    cures: tuple[dict[str, str], ...] = ()  # the variables of each, in the order in which they were applied
    dropped_features: frozenset[str] = frozenset()

    @property
    def are_none(self) -> bool:
        return self == Precautions()

    @property
    def is_plain(self) -> bool:
        return FEATURES_CHOICE in self.withdrawn

    def without(self, *choices: str) -> "Precautions":
        return replace(self, withdrawn=self.withdrawn.union(choices))

    def without_feature(self, name: str) -> "Precautions":
        return replace(self, dropped_features=self.dropped_features | {name})

    def with_memory_of(self, other: "Precautions") -> "Precautions":
        return replace(self, rung=other.rung, keep_kv_cache=other.keep_kv_cache, spare_ram=other.spare_ram)

    def features(self, asked: tuple[str, ...]) -> tuple[str, ...]:
        if self.is_plain:
            return ()
        return tuple(name for name in asked if name not in self.dropped_features)

    def changes(self, options: Options, batch: Batch, measured: MeasuredCache | None = None) -> Options:
        """Returns the options that free memory. They never include the context or the weights."""
        # The cache's size is no part of the compile cache's key, so it shrinks first.
        cache_steps = 0 if self.keep_kv_cache else min(self.rung, 2)
        changes = _smaller_cache(options, cache_steps, measured)

        if self.rung >= 2 or self.spare_ram:
            changes["max_num_seqs"] = max(1, min(batch.sequences // 2, _MAX_SEQUENCES))
        splits_prompts = options.get("enable_chunked_prefill") is not False
        if self.rung >= 2 and splits_prompts and batch.tokens > _MIN_BATCH_TOKENS:
            changes["max_num_batched_tokens"] = max(_MIN_BATCH_TOKENS, batch.tokens // 2)
        if self.rung >= LAST_RUNG:
            changes["enforce_eager"] = True
        if self.spare_ram:
            changes["mm_processor_cache_gb"] = 0
        return {name: value for name, value in changes.items() if options.get(name) != value}


def _smaller_cache(options: Options, steps: int, measured: MeasuredCache | None) -> Options:
    fixed_bytes = options.get("kv_cache_memory_bytes")
    if measured:
        # Left to measure again, an engine whose compiled code is cached sees a lower peak, and takes a larger cache.
        return {"kv_cache_memory_bytes": _shrunk_bytes(measured, steps, was_set=bool(fixed_bytes))}
    if not steps:
        return {}
    if fixed_bytes:
        return {"kv_cache_memory_bytes": int(fixed_bytes * (1 - _FIXED_CACHE_STEP * steps))}
    share = min(options.get("gpu_memory_utilization", DEFAULT_UTILIZATION), 0.95)
    smaller_share = max(share / 2, share - _SHARE_STEP * steps)
    return {"gpu_memory_utilization": round(smaller_share, 2)}


def _shrunk_bytes(measured: MeasuredCache, steps: int, *, was_set: bool) -> int:
    step_bytes = _SHARE_STEP * measured.gpu_bytes
    if was_set:
        step_bytes = _FIXED_CACHE_STEP * measured.size_bytes
    min_bytes = max(measured.context_bytes, measured.size_bytes // 2)
    wanted_bytes = max(min_bytes, measured.size_bytes - steps * step_bytes)
    return int(min(measured.size_bytes, wanted_bytes))
