"""What can be done about a cause. Each is offered only where it is not already so, and can help.

A cure is a remedy that the worker applies by itself. So it never changes the model, its precision or its context.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.config.flags import as_text
from vllm_worker.fit.memory import DEFAULT_UTILIZATION

Options = Mapping[str, Any]  # vLLM's, as far as they are known

_PLACE = re.compile(r"\{\w[^{}]*\}")
_WITHOUT_FUSED_ALL_REDUCE = '{"pass_config":{"fuse_allreduce_rms":false}}'


@dataclass(frozen=True)
class CurrentSettings:
    """What is already set, so that a fix does not advise it again."""

    options: Options = field(default_factory=dict)  # empty for a pasted log that does not say
    stored_bits: int | None = None  # of a quantized checkpoint
    quantization_was_asked: bool = False
    takes_fp8_cache: bool = True
    variables: Mapping[str, str] = field(default_factory=dict)  # the engine's environment
    set_by_the_user: frozenset[str] = frozenset()  # options too, by the names of their variables
    fuses_all_reduce: bool = True  # as far as is known
    given: Mapping[str, str] = field(default_factory=dict)  # the user's settings that an error may concern
    is_complete: bool = False  # a log does not show them all

    def has(self, variable: str, value: str) -> bool:
        if value == _WITHOUT_FUSED_ALL_REDUCE and not self.fuses_all_reduce:
            return True
        option = self.options.get(variable.lower())
        return value == (self.variables.get(variable) if option is None else as_text(option))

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
    sets: Mapping[str, str] = field(default_factory=dict)  # only a cure has these


def cure(*, between_gpus: bool = False, **sets: str) -> Remedy:
    def can_help(now: CurrentSettings) -> bool:
        is_set_already = all(now.has(variable, value) for variable, value in sets.items())
        return not is_set_already and (now.gpus > 1 or not between_gpus)

    settings = " and ".join(f"{variable}={value}" for variable, value in sets.items())
    return Remedy(f"set {settings}", can_help, sets)


def filled_in(text: str, words: Mapping[str, Any]) -> str:
    """Puts an error's figures into their places. The braces of JSON are no places."""
    return _PLACE.sub(lambda place: place[0].format_map(words), text)


# Each of these ways between cards has hung on some hosts. NCCL then still has shared memory.
NO_P2P = cure(
    NCCL_P2P_DISABLE="1",
    DISABLE_CUSTOM_ALL_REDUCE="true",
    VLLM_ALLREDUCE_USE_SYMM_MEM="0",
    VLLM_ALLREDUCE_USE_FLASHINFER="0",
    COMPILATION_CONFIG=_WITHOUT_FUSED_ALL_REDUCE,
    between_gpus=True,
)
NO_FUSED_ALL_REDUCE = cure(COMPILATION_CONFIG=_WITHOUT_FUSED_ALL_REDUCE, between_gpus=True)
NO_MULTICAST = cure(NCCL_NVLS_ENABLE="0", between_gpus=True)
NO_SHM = cure(NCCL_SHM_DISABLE="1", between_gpus=True)
NO_CUSTOM_ALL_REDUCE = cure(DISABLE_CUSTOM_ALL_REDUCE="true")
NO_SYMMETRIC_MEMORY = cure(VLLM_ALLREDUCE_USE_SYMM_MEM="0")
NO_DEEP_GEMM = cure(VLLM_USE_DEEP_GEMM="0")
NO_FLASHINFER_SAMPLER = cure(VLLM_USE_FLASHINFER_SAMPLER="0")
NO_AUTOTUNING = cure(ENABLE_FLASHINFER_AUTOTUNE="false")
LARGER_WORKSPACE = cure(VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE="{workspace_bytes}")
NO_COMPILE_CACHE = cure(VLLM_DISABLE_COMPILE_CACHE="1")
LONGER_STEPS = cure(VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS="900")  # a step may compile a kernel
NO_COMPILER = cure(ENFORCE_EAGER="true")
SEQUENCES_THAT_FIT = cure(MAX_NUM_SEQS="{blocks}")
STEP_THAT_HOLDS_IT = cure(MAX_NUM_BATCHED_TOKENS="{tokens}")

EAGER = Remedy("set ENFORCE_EAGER=true", lambda now: not now.options.get("enforce_eager"))
LOWER_SHARE = Remedy("set GPU_MEMORY_UTILIZATION={lower_share}", lambda now: now.is_sized_by_share)
SMALLER_CACHE = Remedy("lower KV_CACHE_MEMORY_BYTES", lambda now: not now.is_sized_by_share)
HIGHER_SHARE = Remedy("set GPU_MEMORY_UTILIZATION=0.95", lambda now: now.is_sized_by_share and now.share < 0.95)
FP8_WEIGHTS = Remedy("set QUANTIZATION=fp8", lambda now: now.weight_bits > 8)
FOUR_BITS = Remedy("use a 4-bit checkpoint", lambda now: now.weight_bits > 4)
FP8_CACHE = Remedy(
    "set KV_CACHE_DTYPE=fp8 to double the cache",
    lambda now: now.takes_fp8_cache and "8" not in now.options.get("kv_cache_dtype", "auto"),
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


def cures(remedies: tuple[Remedy, ...], now: CurrentSettings, words: Mapping[str, Any]) -> tuple[dict[str, str], ...]:
    """Returns what each cure would change. `words` has the figures of the error. What the user has set stays."""
    found = []
    for remedy in remedies:
        wanted = {variable: filled_in(value, words) for variable, value in remedy.sets.items()}
        free = {variable: value for variable, value in wanted.items() if variable not in now.set_by_the_user}
        changes = {variable: value for variable, value in free.items() if not now.has(variable, value)}
        if changes and remedy.can_help(now):
            found.append(changes)
    return tuple(found)
