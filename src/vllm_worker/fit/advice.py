"""Ways out of a plan that does not fit. Each has passed the planner itself."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from vllm_worker.config.flags import AUTO_CONTEXT, Options, as_variables
from vllm_worker.fit.budget import DEFAULT_UTILIZATION
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import GPU_COUNTS, POOLS, Pool
from vllm_worker.fit.plan import Plan, context_floor, make_plan
from vllm_worker.model.checkpoint import Quantization, quantized_weights

_USEFUL_CONTEXT = 8192  # a pool is recommended only if it holds this much, or all that the model has


@dataclass(frozen=True)
class WayOut:
    text: str
    settings: Options = field(default_factory=dict)
    pool: str | None = None
    gpus: int | None = None


@dataclass(frozen=True)
class PoolPlan:
    pool: Pool
    count: int
    plan: Plan


def advised_plan(case: Case) -> Plan:
    plan = make_plan(case)
    failure = plan.failure
    if failure is None or "weights_gib_per_gpu" not in failure.details or not (ways := ways_out(case)):
        return plan
    fix = " ".join(f"({rank}) {way.text}" for rank, way in enumerate(ways, 1)) if ways[1:] else ways[0].text
    listed = [{key: value for key, value in vars(way).items() if value} for way in ways]
    return replace(plan, failure=replace(failure, fix=fix, details=failure.details | {"ways_out": listed}))


def ways_out(case: Case) -> list[WayOut]:
    """Least costly first: settings, then another checkpoint, then other GPUs."""
    ways = list(_settings(case))
    if (four_bit := _four_bit(case)) and _starts(plan := make_plan(four_bit), case):
        unset = " and unset QUANTIZATION" if "quantization" in case.options else ""
        text = f"Set MODEL_NAME to a 4-bit (AWQ or GPTQ) checkpoint of this model{unset}: {_context(plan)}."
        ways.append(WayOut(text))
    if best := cheapest_pool(case):
        price = best.pool.usd_per_hour(best.count)
        text = f"Use {best.count} x {best.pool.id} (${price:.2f} an hour): {_context(best.plan)}."
        if "tensor_parallel_size" in case.options and case.options["tensor_parallel_size"] not in (1, best.count):
            text += " Unset TENSOR_PARALLEL_SIZE."
        ways.append(WayOut(text, pool=best.pool.id, gpus=best.count))
    return ways


def _starts(plan: Plan, case: Case) -> bool:
    """By the best estimate, which asks more than merely escaping a refusal."""
    holds_one_request = plan.budget.kv_layout.request_bytes(plan.max_model_len) <= plan.budget.kv_bytes
    long_enough = plan.max_model_len >= context_floor(case) or plan.options["max_model_len"] != AUTO_CONTEXT
    return plan.failure is None and plan.budget.spare_bytes > 0 and holds_one_request and long_enough


def _context(plan: Plan) -> str:
    return f"about {plan.max_model_len:,} tokens of context"


def _settings(case: Case) -> Iterator[WayOut]:
    on_gpu = case.hardware.device == "cuda"
    candidates: list[Options] = []
    if case.options.get("max_model_len", AUTO_CONTEXT) != AUTO_CONTEXT:
        candidates.append({"max_model_len": _safe_context(case)})
    if on_gpu and case.options.get("gpu_memory_utilization", DEFAULT_UTILIZATION) < 0.95:
        candidates.append({"gpu_memory_utilization": 0.95})  # what older workers used
    if on_gpu:
        candidates += [{"kv_cache_dtype": "fp8"}, {"enforce_eager": True}]
    if on_gpu and not case.metadata.checkpoint.quantization:
        candidates.append({"quantization": "fp8"})
    found = False
    for changes in candidates:
        if changes.get("max_model_len") != 0 and _starts(plan := make_plan(case.with_options(changes)), case):
            found = True
            detail = "" if "max_model_len" in changes else f": {_context(plan)}"
            yield WayOut(f"Set {as_variables(changes)}{detail}.", changes)
    together = {name: value for changes in candidates for name, value in changes.items()}
    together["max_model_len"] = AUTO_CONTEXT
    if not found and _starts(plan := make_plan(case.with_options(together)), case):
        yield WayOut(f"Set {as_variables(together)}: {_context(plan)}.", together)


def _safe_context(case: Case) -> int:
    """A round length with room for the estimate to be off, or 0."""
    longest = make_plan(case.with_options({"max_model_len": AUTO_CONTEXT})).max_model_len
    step = 1024 if longest >= 4096 else 256
    lengths = range(longest // step * step, 0, -step)
    fitting = (n for n in lengths if make_plan(case.with_options({"max_model_len": n})).verdict == "fits")
    return next(fitting, longest // 2 // step * step)


def _four_bit(case: Case) -> Case | None:
    checkpoint = case.metadata.checkpoint
    stored = checkpoint.quantization
    if case.hardware.device == "cpu" or (stored and (stored.method == "gguf" or (stored.bits or 8) <= 4)):
        return None
    parameters = checkpoint.weights.float_values + checkpoint.weights.packed_bytes
    weights = quantized_weights(checkpoint.shape, parameters, 4, guessed=False)
    smaller = replace(checkpoint, weights=weights, quantization=Quantization("awq", 4))
    options = {name: value for name, value in case.options.items() if name != "quantization"}
    return replace(case, metadata=replace(case.metadata, checkpoint=smaller), options=options)


def plan_on_pool(case: Case, pool: Pool, counts: tuple[int, ...] = GPU_COUNTS) -> PoolPlan:
    """On the fewest GPUs that do, else on the most."""
    for count in counts:
        found = PoolPlan(pool, count, make_plan(case.on(pool.hardware(count))))
        if is_comfortable(found.plan, case):
            break
    return found


def is_comfortable(plan: Plan, case: Case) -> bool:
    wanted = min(_USEFUL_CONTEXT, case.metadata.checkpoint.context_limit or 0)
    return plan.verdict == "fits" and (plan.options["max_model_len"] != AUTO_CONTEXT or plan.max_model_len >= wanted)


def cheapest_pool(case: Case, counts: tuple[int, ...] = GPU_COUNTS) -> PoolPlan | None:
    plans = (plan_on_pool(case, pool, counts) for pool in POOLS if pool.usd_per_second)
    good = [found for found in plans if is_comfortable(found.plan, case)]
    return min(good, key=lambda found: (found.pool.usd_per_hour(found.count), found.count), default=None)
