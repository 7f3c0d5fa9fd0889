"""What can be done about a cause. Each is offered only where it is not already so, and can help."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.plan.memory import DEFAULT_UTILIZATION

Options = Mapping[str, Any]  # vLLM's, as far as they are known


@dataclass(frozen=True)
class CurrentSettings:
    """What is already set, so that a fix does not advise it again."""

    options: Options = field(default_factory=dict)  # empty for a pasted log that does not say
    stored_bits: int | None = None  # of a quantized checkpoint
    quantization_was_asked: bool = False
    nccl_p2p_disabled: bool = False
    nccl_shm_disabled: bool = False

    @classmethod
    def of(cls, known: "Options | CurrentSettings") -> "CurrentSettings":
        return known if isinstance(known, CurrentSettings) else cls(known)

    @property
    def gpus(self) -> int:
        if not self.options:
            return 2  # there may be several
        return int(self.options.get("tensor_parallel_size", 1) * self.options.get("pipeline_parallel_size", 1))

    @property
    def weight_bits(self) -> int:
        method = self.options.get("quantization")
        if self.stored_bits or not method:
            return self.stored_bits or 16
        return 8 if "8" in method else 4

    @property
    def share(self) -> float:
        return float(self.options.get("gpu_memory_utilization", DEFAULT_UTILIZATION))

    @property
    def is_sized_by_share(self) -> bool:
        return "kv_cache_memory_bytes" not in self.options


@dataclass(frozen=True)
class Remedy:
    text: str
    can_help: Callable[[CurrentSettings], object] = lambda now: True


EAGER = Remedy("set ENFORCE_EAGER=true", lambda now: not now.options.get("enforce_eager"))
NO_P2P = Remedy("set NCCL_P2P_DISABLE=1", lambda now: now.gpus > 1 and not now.nccl_p2p_disabled)
NO_SHM = Remedy("set NCCL_SHM_DISABLE=1", lambda now: now.gpus > 1 and not now.nccl_shm_disabled)
LOWER_SHARE = Remedy("set GPU_MEMORY_UTILIZATION={lower_share}", lambda now: now.is_sized_by_share)
SMALLER_CACHE = Remedy("lower KV_CACHE_MEMORY_BYTES", lambda now: not now.is_sized_by_share)
HIGHER_SHARE = Remedy("set GPU_MEMORY_UTILIZATION=0.95", lambda now: now.is_sized_by_share and now.share < 0.95)
FP8_WEIGHTS = Remedy("set QUANTIZATION=fp8", lambda now: now.weight_bits > 8)
FOUR_BITS = Remedy("use a 4-bit checkpoint", lambda now: now.weight_bits > 4)
FP8_CACHE = Remedy(
    "set KV_CACHE_DTYPE=fp8 to double the cache", lambda now: "8" not in now.options.get("kv_cache_dtype", "auto")
)
AUTO_CONTEXT = Remedy("set MAX_MODEL_LEN=auto", lambda now: now.options.get("max_model_len") != -1)
FEWER_SEQUENCES = Remedy("set MAX_NUM_SEQS={fewer_seqs}", lambda now: now.options.get("max_num_seqs", 2) > 1)
NO_MEDIA_CACHE = Remedy("set MM_PROCESSOR_CACHE_GB=0", lambda now: now.options.get("mm_processor_cache_gb") != 0)
LESS_OFFLOAD = Remedy("lower CPU_OFFLOAD_GB", lambda now: now.options.get("cpu_offload_gb"))
AUTO_DTYPE = Remedy("set DTYPE=auto", lambda now: not now.options or now.options.get("dtype", "auto") != "auto")
NO_QUANTIZATION = Remedy("unset QUANTIZATION", lambda now: not now.options or now.quantization_was_asked)
FEWER_GPUS = Remedy("set TENSOR_PARALLEL_SIZE={fewer_gpus}", lambda now: now.gpus > 2)
LARGER_GPU = Remedy("choose a larger GPU (vllm-worker fit names one)")


def advice(remedies: tuple[Remedy, ...], now: CurrentSettings) -> str:
    """Returns those that can help, as one sentence."""
    *others, last = [remedy.text for remedy in remedies if remedy.can_help(now)]
    sentence = f"{', '.join(others)}, or {last}." if others else f"{last}."
    return sentence[0].upper() + sentence[1:]
