"""All that a refusal for memory rests on. The estimate may be off by a gigabyte, and these bounds may not.

It takes three things: the least that the weights can take, the least that one request's cache can, and what vLLM may
use. All else counts as next to nothing.
"""

from vllm_worker.config.flags import AUTO_CONTEXT, Options
from vllm_worker.failures import Cause, Code, Failure
from vllm_worker.fit.case import Case, Parallel
from vllm_worker.fit.memory import Budget
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.units import GIB, gib

_LEAST_OVERHEAD_BYTES = 0.15 * GIB
_LEAST_HOST_BYTES_PER_GPU = 1.5 * GIB
_TOO_LARGE = Cause(is_about_size=True)
_LEAST_SHARE = 0.98
_LEAST_SHARE_OF_A_GUESS = 0.8


def check_memory(case: Case, budget: Budget, context: int) -> Failure | None:
    checkpoint = case.metadata.checkpoint
    hardware = case.hardware
    most_kv_bytes = budget.allowed_bytes - least_weight_bytes(case, budget) - _LEAST_OVERHEAD_BYTES
    device = "memory" if hardware.device == "cpu" else f"{hardware.name} ({gib(hardware.total_bytes)} GiB)"
    figures = {
        "weights_gib_per_gpu": gib(budget.weight_bytes),
        "usable_gib_per_gpu": gib(budget.allowed_bytes),
        "total_gib_per_gpu": gib(hardware.total_bytes),
        "gpus": hardware.count,
    }
    if most_kv_bytes <= (budget.fixed_kv_bytes or 0):
        cache = f" and a KV cache of {gib(budget.fixed_kv_bytes)} GiB" if budget.fixed_kv_bytes else ""
        message = (
            f"{checkpoint.name} needs {gib(budget.weight_bytes)} GiB for its weights{cache}"
            f"{' on each GPU' if hardware.count > 1 else ''}, "
            f"but vLLM can use {gib(budget.allowed_bytes)} GiB of the {device}."
        )
        return Failure(
            Code.MODEL_DOES_NOT_FIT, message, "Choose a smaller model or larger GPUs.", figures, cause=_TOO_LARGE
        )
    least_request_bytes = budget.kv_layout.request_bytes(context, at_least=True)
    if least_request_bytes > (budget.fixed_kv_bytes or most_kv_bytes):
        needed = gib(budget.kv_layout.request_bytes(context))
        left = gib(max(0, budget.kv_bytes))
        explicit = case.options.get("max_model_len", AUTO_CONTEXT) != AUTO_CONTEXT
        return Failure(
            Code.CONTEXT_DOES_NOT_FIT if explicit else Code.MODEL_DOES_NOT_FIT,
            f"One request of {context} tokens needs {needed} GiB of KV cache, but the cache gets about {left} GiB "
            f"beside {gib(budget.weight_bytes)} GiB of weights in the {device}.",
            "Choose a smaller model or larger GPUs.",
            figures | {"max_model_len": context, "kv_needed_gib": needed, "kv_cache_gib_per_gpu": left},
            cause=_TOO_LARGE,
        )
    return None


def check_host(case: Case, budget: Budget, options: Options) -> Failure | None:
    ram_bytes = case.hardware.host_ram_bytes
    if case.hardware.device == "cpu" or ram_bytes is None:
        return None
    needed_bytes = Parallel.of(options).gpus * (_LEAST_HOST_BYTES_PER_GPU + budget.offloaded_bytes)
    if needed_bytes <= ram_bytes:
        return None
    return Failure(
        Code.HOST_OUT_OF_MEMORY,
        f"The engine needs at least {gib(needed_bytes)} GiB of RAM, and the container has {gib(ram_bytes)} GiB.",
        "Lower CPU_OFFLOAD_GB, or choose a worker with more RAM.",
        {"needed_gib": gib(needed_bytes), "ram_gib": gib(ram_bytes)},
    )


def least_weight_bytes(case: Case, budget: Budget) -> float:
    stored_bytes = budget.weight_bytes + budget.offloaded_bytes
    return max(0, stored_bytes * _least_share(case.metadata.checkpoint, case.options) - budget.offloaded_bytes)


def _least_share(checkpoint: Checkpoint, options: Options) -> float:
    weights = checkpoint.weights
    shape = checkpoint.shape
    share = (_LEAST_SHARE_OF_A_GUESS if weights.guessed else _LEAST_SHARE) - weights.doubtful_share
    if 0 in options.get("limit_mm_per_prompt", {}).values():  # a tower that nothing can reach is not loaded
        share -= weights.encoder_share
    if shape and not shape.tied_head and (options.get("runner") == "pooling" or "convert" in options):
        share -= shape.vocab * shape.hidden / shape.parameters  # nor is the output head
    return share
