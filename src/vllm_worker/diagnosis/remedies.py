"""What can be done about a cause. Each is offered only where it is not already so, and can help."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_worker.plan.memory import DEFAULT_UTILIZATION

Options = Mapping[str, Any]  # vLLM's, as far as they are known


@dataclass(frozen=True)
class Remedy:
    text: str
    can_help: Callable[[Options], object] = lambda options: True


def _gpus(options: Options) -> int:
    """A pasted log may not say, and then there may be several."""
    if not options:
        return 2
    return int(options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1))


def _is_plain(options: Options) -> bool:
    return not options.get("quantization")


def _is_sized_by_share(options: Options) -> bool:
    return "kv_cache_memory_bytes" not in options


EAGER = Remedy("set ENFORCE_EAGER=true", lambda options: not options.get("enforce_eager"))
NO_P2P = Remedy("set NCCL_P2P_DISABLE=1", lambda options: _gpus(options) > 1 and not options.get("nccl_p2p_disable"))
NO_SHM = Remedy("set NCCL_SHM_DISABLE=1", lambda options: _gpus(options) > 1 and not options.get("nccl_shm_disable"))
LOWER_SHARE = Remedy("set GPU_MEMORY_UTILIZATION={lower_share}", _is_sized_by_share)
SMALLER_CACHE = Remedy("lower KV_CACHE_MEMORY_BYTES", lambda options: not _is_sized_by_share(options))
HIGHER_SHARE = Remedy(
    "set GPU_MEMORY_UTILIZATION=0.95",
    lambda options: _is_sized_by_share(options) and options.get("gpu_memory_utilization", DEFAULT_UTILIZATION) < 0.95,
)
FP8_WEIGHTS = Remedy("set QUANTIZATION=fp8", _is_plain)
FOUR_BITS = Remedy("use a 4-bit checkpoint", lambda options: _is_plain(options) or "8" in options["quantization"])
FP8_CACHE = Remedy(
    "set KV_CACHE_DTYPE=fp8 to double the cache", lambda options: "8" not in options.get("kv_cache_dtype", "auto")
)
AUTO_CONTEXT = Remedy("set MAX_MODEL_LEN=auto", lambda options: options.get("max_model_len") != -1)
FEWER_SEQUENCES = Remedy("set MAX_NUM_SEQS={fewer_seqs}", lambda options: options.get("max_num_seqs", 2) > 1)
NO_MEDIA_CACHE = Remedy("set MM_PROCESSOR_CACHE_GB=0", lambda options: options.get("mm_processor_cache_gb") != 0)
LESS_OFFLOAD = Remedy("lower CPU_OFFLOAD_GB", lambda options: options.get("cpu_offload_gb"))
AUTO_DTYPE = Remedy("set DTYPE=auto", lambda options: not options or options.get("dtype", "auto") != "auto")
NO_QUANTIZATION = Remedy("unset QUANTIZATION", lambda options: not options or options.get("quantization_is_asked"))
FEWER_GPUS = Remedy("set TENSOR_PARALLEL_SIZE={fewer_gpus}", lambda options: _gpus(options) > 2)
LARGER_GPU = Remedy("choose a larger GPU (vllm-worker fit names one)")


def advice(remedies: tuple[Remedy, ...], options: Options) -> str:
    """Those that can help, as one sentence."""
    *others, last = [remedy.text for remedy in remedies if remedy.can_help(options)]
    sentence = f"{', '.join(others)}, or {last}." if others else f"{last}."
    return sentence[0].upper() + sentence[1:]
