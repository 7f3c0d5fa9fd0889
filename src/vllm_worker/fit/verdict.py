"""The verdict: refuse what certainly fails, warn of what may, and say what vLLM should be given."""

from dataclasses import dataclass, field, replace
from typing import Literal

from vllm_worker.config.flags import AUTO_CONTEXT, Options
from vllm_worker.failures import Code, Failure
from vllm_worker.fit.architecture import check_architecture
from vllm_worker.fit.case import OTHER_MODEL, Case, Parallel, unknowns
from vllm_worker.fit.choices import choose, tensor_sizes
from vllm_worker.fit.engine_checks import doubts_beyond_memory
from vllm_worker.fit.memory import Budget, estimate
from vllm_worker.fit.parser_choice import check_reasoning_parser, check_vocabulary, options_with_parsers
from vllm_worker.fit.quantization import check_precision
from vllm_worker.fit.refusal import check_host, check_memory
from vllm_worker.fit.variants import is_never_compiled
from vllm_worker.units import MIB, gib

Verdict = Literal["fits", "tight", "no_fit"]

CONTEXT_FLOOR = 1024  # a context chosen for the user is of no use below this
# "fits" must hold under harsh assumptions.
_MOST_OVERHEAD_FACTOR = 1.75
_SHARED_MEMORY_BYTES_PER_GPU = 256 * MIB


@dataclass(frozen=True)
class Plan:
    verdict: Verdict
    options: Options
    budget: Budget
    max_model_len: int  # 0 if there is none, or if it is not known
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)
    chosen: Options = field(default_factory=dict)  # the options that the worker set, and the user did not
    knows_cache: bool = True

    @property
    def kv_tokens(self) -> int:
        if not self.knows_cache:
            return 0
        return self.budget.kv_layout.capacity_tokens(self.budget.kv_bytes, max(1, self.max_model_len))


def context_floor(case: Case) -> int:
    return min(CONTEXT_FLOOR, case.metadata.checkpoint.context_limit or CONTEXT_FLOOR)


def make_plan(case: Case) -> Plan:
    """A failure's fix is still bare here; `advice.advised_plan` completes it."""
    try:
        choices = choose(case)
        options = choices.options
        notes = choices.notes
        failure = None
    except Failure as bad_value:
        options = options_with_parsers(case)
        notes = []
        failure = bad_value
    checkpoint = case.metadata.checkpoint
    unknown = unknowns(case)
    budget = estimate(
        case.metadata,
        options,
        case.hardware,
        sized_after_warmup=case.schema.sizes_cache_after_warmup,
        is_never_compiled=is_never_compiled(case),
    )
    knows_cache = bool(checkpoint.shape and not unknown)
    context = needed_context = options["max_model_len"]
    if context == AUTO_CONTEXT:
        needed_context = context_floor(case)
        knows_cache = knows_cache and bool(checkpoint.context_limit)
        context = budget.kv_layout.longest_context(budget.kv_bytes, checkpoint.context_limit or 0) if knows_cache else 0
    failure = _check_model(case) or failure
    if not unknown:
        failure = failure or check_memory(case, budget, needed_context) or check_host(case, budget, options)
    chosen = {name: value for name, value in options.items() if case.options.get(name) != value}
    if failure:
        return Plan("no_fit", options, budget, context, _blame_other_process(case, failure), notes, chosen, knows_cache)
    doubts = [*_memory_doubts(case, budget, needed_context, unknown), *_host_doubts(case, options)]
    doubts += doubts_beyond_memory(case, options, budget)
    return Plan("tight" if doubts else "fits", options, budget, context, None, notes + doubts, chosen, knows_cache)


def _check_model(case: Case) -> Failure | None:
    checkpoint = case.metadata.checkpoint
    if any(name in case.options for name in OTHER_MODEL) or not (checkpoint.config or checkpoint.quantization):
        return None
    return (
        check_architecture(case)
        or check_precision(checkpoint, case.options, case.hardware, case.schema)
        or check_vocabulary(case)
        or check_reasoning_parser(case)
        or _check_context_limit(case)
    )


def _check_context_limit(case: Case) -> Failure | None:
    asked = case.options.get("max_model_len", 0)
    limit = case.metadata.checkpoint.context_limit
    if not limit or asked <= limit or case.allow_long_context:
        return None
    return Failure(
        Code.CONTEXT_DOES_NOT_FIT,
        f"MAX_MODEL_LEN is {asked}, but the model's own limit is {limit} tokens.",
        f"Set MAX_MODEL_LEN={limit} or unset it. If the model's card describes YaRN, ROPE_SCALING extends the limit.",
        {"max_model_len": asked, "model_limit": limit},
    )


def _blame_other_process(case: Case, failure: Failure) -> Failure:
    """What would fit the empty GPU is the host's fault, and another worker should get the job."""
    hardware = case.hardware
    if hardware.device == "cpu" or hardware.free_bytes == hardware.total_bytes:
        return failure
    if make_plan(replace(case, hardware=replace(hardware, free_bytes=hardware.total_bytes))).failure:
        return failure
    free = gib(hardware.free_bytes)
    total = gib(hardware.total_bytes)
    message = f"Another process holds the GPU: only {free} of {total} GiB are free, too little for this model."
    return Failure(Code.GPU_UNAVAILABLE, message, "Retry on another worker.", {"free_gib": free, "total_gib": total})


def sure_context(case: Case, plan: Plan) -> int:
    """Returns the longest round context at which the verdict is still `fits`, or 0."""
    limit = case.metadata.checkpoint.context_limit
    if plan.failure or not (plan.knows_cache and limit):
        return 0
    budget = plan.budget
    longest = budget.kv_layout.longest_context(budget.fixed_kv_bytes or _harsh_spare_bytes(budget), limit)
    return limit if longest == limit else longest // CONTEXT_FLOOR * CONTEXT_FLOOR


def _harsh_spare_bytes(budget: Budget) -> float:
    return budget.spare_bytes - max((_MOST_OVERHEAD_FACTOR - 1) * budget.overhead_bytes, budget.compilers_bytes)


def _memory_doubts(case: Case, budget: Budget, context: int, unknown: list[str]) -> list[str]:
    if unknown:
        return [f"The planner does not know what {', '.join(unknown[:8])} may do to memory, so vLLM will decide."]
    doubts = []
    if case.metadata.checkpoint.shape is None:
        doubts.append("The planner cannot read this model's layers from its config, so vLLM will size the KV cache.")
    request_bytes = budget.kv_layout.request_bytes(context)
    if _harsh_spare_bytes(budget) < (budget.fixed_kv_bytes or request_bytes) or request_bytes > budget.kv_bytes:
        doubts.append(
            f"Memory is tight: a request of {context} tokens needs {gib(request_bytes)} GiB of KV cache, and about "
            f"{gib(max(0, budget.kv_bytes))} GiB should be left. vLLM's own measurement will decide."
        )
    return doubts


def _host_doubts(case: Case, options: Options) -> list[str]:
    doubts = []
    hardware = case.hardware
    gpus = Parallel.of(options).gpus
    shared_bytes = hardware.shared_memory_bytes
    if gpus > 1 and shared_bytes is not None and shared_bytes < gpus * _SHARED_MEMORY_BYTES_PER_GPU:
        doubts.append(f"/dev/shm has only {shared_bytes // MIB} MiB for {gpus} GPUs. With Docker, pass --shm-size=8g.")
    if hardware.host_ram_bytes and hardware.host_ram_bytes < case.metadata.checkpoint.largest_file_bytes:
        doubts.append(
            f"The container's {gib(hardware.host_ram_bytes)} GiB of RAM is less than the largest weight file."
        )
    return doubts


_LEFT_TO_VLLM = ("max_model_len", "reasoning_parser", "compilation_config")


def fallbacks(case: Case, plan: Plan) -> dict[str, Options]:
    """Returns, for each of the worker's own choices, the changes that take it back. None unsets an option."""
    found: dict[str, Options] = {name: {name: None} for name in _LEFT_TO_VLLM if name in plan.chosen}
    if "tool_call_parser" in plan.chosen:
        found["tool_call_parser"] = {"tool_call_parser": None, "enable_auto_tool_choice": None}
    # vLLM's default is one GPU. Where the model cannot fit that, it is the fewest that hold it.
    for size in tensor_sizes(case):
        fewer = replace(case, use_all_gpus=False).with_options({"tensor_parallel_size": size})
        if size < plan.chosen.get("tensor_parallel_size", 0) and make_plan(fewer).failure is None:
            found.setdefault("tensor_parallel_size", {"tensor_parallel_size": size})
    return found
