"""What the user left unset, chosen for this model and machine."""

import math
from dataclasses import dataclass, field

from vllm_worker.config.flags import Options
from vllm_worker.failures import Code, Failure, Problem, invalid_config
from vllm_worker.fit import memory, start_mode
from vllm_worker.fit.case import OTHER_GPUS, OTHER_MODEL, Case, Parallel
from vllm_worker.fit.engine_checks import needs_expert_parallel, sequences_with_state, splits_cleanly
from vllm_worker.fit.parser_choice import notes_on_parsers, options_with_parsers
from vllm_worker.fit.quantization import flag_for_engine
from vllm_worker.model.shape import Shape
from vllm_worker.units import GIB, gib

_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)  # what vLLM offers, from its default up
_SLOTS_ON_REQUEST = 4
_RANK_ON_REQUEST = 64


@dataclass
class Choices:
    options: Options
    notes: list[str] = field(default_factory=list)


def choose(case: Case) -> Choices:
    """Raises Failure for explicit values that cannot work here."""
    choices = Choices(options_with_parsers(case), list(notes_on_parsers(case)))
    if choices.options.get("enable_auto_tool_choice") and "tool_call_parser" not in choices.options:
        fix = "Set TOOL_CALL_PARSER to the parser that the model's card names."
        raise invalid_config([Problem("TOOL_CALL_PARSER", "ENABLE_AUTO_TOOL_CHOICE needs TOOL_CALL_PARSER.", fix)])
    _quantization(case, choices)
    _lora_rank(case, choices)
    if case.adapters_on_request:
        _adapter_slots(choices)
    if case.metadata.checkpoint.overrides:
        choices.options["hf_overrides"] = case.metadata.checkpoint.overrides
    if case.hardware.device == "cpu":
        _for_cpu(case, choices)
    else:
        _parallelism(case, choices)
        _share_of_busy_gpu(case, choices)
        _sequences(case, choices)
        _compilation(case, choices)
    return choices


def _sequences(case: Case, choices: Choices) -> None:
    """vLLM's default for a large card is more than the cache of many a hybrid model has state for."""
    shape = case.metadata.checkpoint.shape
    if "max_num_seqs" in case.options or not (shape and any(layers.kind == "state" for layers in shape.caches)):
        return
    sized_after_warmup = case.schema.sizes_cache_after_warmup
    budget = memory.estimate(case.metadata, choices.options, case.hardware, sized_after_warmup=sized_after_warmup)
    sequences = sequences_with_state(case, choices.options, budget)
    if sequences:
        choices.options["max_num_seqs"] = sequences


def _compilation(case: Case, choices: Choices) -> None:
    asked = start_mode.compilation_settings(case)
    if asked and case.start_mode == "fast":
        choices.notes.append(f"START_MODE=fast has no effect beside {', '.join(asked)}.")
    config = start_mode.compilation_config(case, choices.options)
    if config:
        choices.options["compilation_config"] = config


def _quantization(case: Case, choices: Choices) -> None:
    choices.options.pop("quantization", None)
    method = flag_for_engine(case.metadata.checkpoint, case.options)
    if method:
        choices.options["quantization"] = method


def _lora_rank(case: Case, choices: Choices) -> None:
    name, rank = max(case.metadata.adapter_ranks, key=lambda pair: pair[1], default=("", 0))
    if rank <= case.options.get("max_lora_rank", _LORA_RANKS[0]):
        return
    enough = next((offered for offered in _LORA_RANKS if offered >= rank), None)
    if enough is None or "max_lora_rank" in case.options:
        message = f"The adapter {name!r} has rank {rank}, more than MAX_LORA_RANK allows."
        raise Failure(
            Code.INVALID_CONFIG, message, f"Set MAX_LORA_RANK={enough}." if enough else "Use a smaller adapter."
        )
    choices.options["max_lora_rank"] = max(enough, _RANK_ON_REQUEST if case.adapters_on_request else 0)


def _adapter_slots(choices: Choices) -> None:
    """vLLM's one slot of rank 16 would run tenants one after the other, and refuse many of them."""
    options = choices.options
    options.setdefault("max_loras", _SLOTS_ON_REQUEST)
    options.setdefault("max_cpu_loras", _SLOTS_ON_REQUEST * options["max_loras"])
    options.setdefault("max_lora_rank", _RANK_ON_REQUEST)


def splits_evenly(shape: Shape, gpus: int) -> bool:
    return shape.heads % gpus == 0 and (shape.kv_heads % gpus == 0 or gpus % shape.kv_heads == 0)


def tensor_sizes(case: Case) -> list[int]:
    """Returns the tensor-parallel sizes that can work on this worker, the smallest first."""
    shape = case.metadata.checkpoint.shape
    parallel = Parallel.of(case.options)
    sizes = range(1, case.hardware.count * parallel.tensor // parallel.gpus + 1)
    return [size for size in sizes if (shape is None or splits_evenly(shape, size)) and splits_cleanly(case, size)]


def _parallelism(case: Case, choices: Choices) -> None:
    shape = case.metadata.checkpoint.shape
    count = case.hardware.count
    asked = Parallel.of(case.options)
    if any(case.options.get(name) for name in (*OTHER_GPUS, *OTHER_MODEL)) and asked.gpus > 1:
        return
    if asked.gpus > count:
        message = f"The parallel sizes ask for {asked.gpus} GPUs, but the worker has {count}."
        fix = f"Give the endpoint {asked.gpus} GPUs per worker, or unset TENSOR_PARALLEL_SIZE and the like."
        raise Failure(Code.INVALID_CONFIG, message, fix)
    workable = tensor_sizes(case)
    if shape and shape.heads % asked.tensor:  # the rule for KV heads is each model's own
        message = f"{shape.heads} attention heads and {shape.kv_heads} KV heads do not divide over {asked.tensor} GPUs."
        raise Failure(Code.INVALID_CONFIG, message, f"Set TENSOR_PARALLEL_SIZE={workable[-1]}.")
    tensor = _widest(case, workable) if asked.tensor == 1 and case.use_all_gpus else 1
    if tensor > 1:
        choices.options["tensor_parallel_size"] = tensor
        choices.notes.append(
            f"Using {tensor} GPUs (TENSOR_PARALLEL_SIZE={tensor}). USE_ALL_GPUS=false keeps it to one."
        )
    tensor = Parallel.of(choices.options).tensor
    if tensor > 1 and needs_expert_parallel(case, tensor):
        choices.options.setdefault("enable_expert_parallel", True)
    used = Parallel.of(choices.options).gpus
    if used < count:
        choices.notes.append(f"Only {used} of the worker's {count} GPUs are used, but all are paid for.")


def _widest(case: Case, workable: list[int]) -> int:
    checkpoint = case.metadata.checkpoint
    if checkpoint.quantization and checkpoint.quantization.method == "bitsandbytes":
        return 1  # its loader cannot split weights that are already quantized
    if checkpoint.shape is None:  # its heads are not known, and a power of two divides most
        return max(size for size in workable if size.bit_count() == 1)
    return workable[-1]


def _share_of_busy_gpu(case: Case, choices: Choices) -> None:
    """vLLM refuses to start when less is free than its share, which is a share of the total."""
    hardware = case.hardware
    if case.schema.sizes_cache_after_warmup or hardware.total_bytes - hardware.free_bytes < 0.25 * GIB:
        return
    free_share = math.floor(100 * (hardware.free_bytes - 1.5 * memory.CUDA_CONTEXT_BYTES) / hardware.total_bytes) / 100
    if free_share < case.options.get("gpu_memory_utilization", memory.DEFAULT_UTILIZATION):
        share = choices.options["gpu_memory_utilization"] = max(0.01, free_share)
        used = gib(hardware.total_bytes - hardware.free_bytes)
        choices.notes.append(f"Another process holds {used} GiB of the GPU, so GPU_MEMORY_UTILIZATION is {share}.")


def _for_cpu(case: Case, choices: Choices) -> None:
    """vLLM's defaults would compile for minutes, emulate bfloat16, and claim most of the machine's memory."""
    options = choices.options
    checkpoint = case.metadata.checkpoint
    options.setdefault("enforce_eager", True)
    quantized = checkpoint.quantization or "quantization" in options
    if not quantized and checkpoint.weights.float_values * 4 < case.hardware.free_bytes / 4:
        options.setdefault("dtype", "float32")
    if case.cpu_kv_cache_gib:
        options["kv_cache_memory_bytes"] = case.cpu_kv_cache_gib * GIB
    elif "gpu_memory_utilization" not in options and "kv_cache_memory_bytes" not in options:
        unsized = memory.estimate(
            case.metadata, options | {"kv_cache_memory_bytes": 0}, case.hardware, sized_after_warmup=False
        )
        context = max(options["max_model_len"], min(checkpoint.context_limit or 0, 32768))
        wanted_bytes = max(GIB, 2 * unsized.kv_layout.request_bytes(context))
        options["kv_cache_memory_bytes"] = int(max(GIB // 8, min(wanted_bytes, unsized.spare_bytes / 2)))
