"""Ways out of a plan that does not fit. Each has passed the planner itself."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from vllm_worker.config.flags import AUTO_CONTEXT, Options, as_variables
from vllm_worker.config.values import parse_list
from vllm_worker.failures import Failure
from vllm_worker.model.checkpoint import Quantization, quantized_weights
from vllm_worker.plan.hardware import GPU_COUNTS, POOLS, Card, Pool, empty_cards
from vllm_worker.plan.memory import DEFAULT_UTILIZATION
from vllm_worker.plan.ranking import cheapest_pool as cheapest_pool
from vllm_worker.plan.ranking import is_comfortable as is_comfortable
from vllm_worker.plan.setup import Case
from vllm_worker.plan.verdict import Plan, context_floor, make_plan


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
    if failure is None or not failure.cause.is_about_size:
        return plan
    return replace(plan, failure=_with_ways(failure, ways_out(case)))


def advise_after_start(case: Case, failure: Failure) -> Failure:
    """For weights that vLLM found too large. The plan was wrong, so only what surely gives more room is advised."""
    ways = [way for way in _settings(case) if "quantization" in way.settings]
    room_bytes = case.hardware.total_bytes * case.hardware.count
    return _with_ways(failure, [*ways, *_other_checkpoint(case), *_other_gpus(case, more_than_bytes=room_bytes)])


def _with_ways(failure: Failure, ways: list[WayOut]) -> Failure:
    if not ways:
        return failure
    fix = " ".join(f"({rank}) {way.text}" for rank, way in enumerate(ways, 1)) if ways[1:] else ways[0].text
    listed = [{key: value for key, value in vars(way).items() if value} for way in ways]
    return replace(failure, fix=fix, remedy=None, details=failure.details | {"ways_out": listed})


def ways_out(case: Case) -> list[WayOut]:
    """Least costly first: settings, then another checkpoint, then other GPUs."""
    return [*_settings(case), *_other_checkpoint(case), *_other_gpus(case)]


def _other_checkpoint(case: Case) -> Iterator[WayOut]:
    if (four_bit := _four_bit(case)) and starts(plan := make_plan(four_bit), case):
        unset = " and unset QUANTIZATION" if "quantization" in case.options else ""
        text = f"Set MODEL_NAME to a 4-bit (AWQ or GPTQ) checkpoint of this model{unset}: {_context(plan)}."
        yield WayOut(text)


def _other_gpus(case: Case, more_than_bytes: int = 0) -> Iterator[WayOut]:
    if best := cheapest_pool(case, more_than_bytes=more_than_bytes):
        price = best.pool.usd_per_hour(best.count)
        text = f"Use {best.name} (${price:.2f} an hour): {_context(best.plan)}."
        if "tensor_parallel_size" in case.options and case.options["tensor_parallel_size"] not in (1, best.count):
            text += " Unset TENSOR_PARALLEL_SIZE."
        yield WayOut(text, pool=best.pool.id, gpus=best.count)


def starts(plan: Plan, case: Case) -> bool:
    """By the best estimate, which asks more than merely escaping a refusal."""
    holds_one_request = plan.budget.kv_layout.request_bytes(plan.max_model_len) <= plan.budget.kv_bytes
    is_chosen = plan.options["max_model_len"] == AUTO_CONTEXT and plan.knows_cache
    long_enough = plan.max_model_len >= context_floor(case) or not is_chosen
    return plan.failure is None and plan.budget.spare_bytes > 0 and holds_one_request and long_enough


def _context(plan: Plan) -> str:
    return f"about {plan.max_model_len:,} tokens of context" if plan.max_model_len else "room for the weights"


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
    candidates = [changes for changes in candidates if not changes.items() <= case.options.items()]
    found = False
    for changes in candidates:
        if changes.get("max_model_len") != 0 and starts(plan := make_plan(case.with_options(changes)), case):
            found = True
            detail = "" if "max_model_len" in changes else f": {_context(plan)}"
            yield WayOut(f"Set {as_variables(changes)}{detail}.", changes)
    together = {name: value for changes in candidates for name, value in changes.items()}
    together["max_model_len"] = AUTO_CONTEXT
    if not found and starts(plan := make_plan(case.with_options(together)), case):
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
    """By memory alone: on the fewest GPUs that do, else on the most."""
    plans = [PoolPlan(pool, count, make_plan(case.on(pool.hardware(count)))) for count in counts]
    return next((found for found in plans if is_comfortable(found.plan, case)), plans[-1])


_OF_THE_CARD = ("model_does_not_fit", "context_does_not_fit", "gpu_out_of_memory", "quantization_mismatch")
_MORE_MEMORY = 1.02


def cards_of(gpu_size: str) -> list[Card]:
    """RUNPOD_GPU_SIZE lists pools, and after a minus the cards that are left out."""
    entries = [entry.upper() for entry in parse_list(gpu_size.lstrip("["))]
    cards = (card for pool in POOLS if pool.id in entries for card in pool.cards)
    return [card for card in cards if f"-{card.runpod_id.upper()}" not in entries]


def considering_the_pool(failure: Failure, case: Case, gpu_size: str) -> Failure:
    """A larger or newer card that the planner expects to start makes the failure one of this host."""
    here = case.hardware
    if failure.code not in _OF_THE_CARD or here.device == "cpu":
        return failure
    for card in cards_of(gpu_size):
        there = empty_cards(card, here.count)
        is_newer = failure.code == "quantization_mismatch" and there.capability > here.capability
        other = replace(case, hardware=there)
        if (is_newer or there.total_bytes > _MORE_MEMORY * here.total_bytes) and starts(make_plan(other), other):
            fix = f"Exclude {here.name} from the endpoint's GPUs: the {card.name} that it also allows should do."
            details = failure.details | {"exclude": here.name, "other_card": card.runpod_id}
            return replace(failure, fix=f"Retry. {fix}", remedy=fix, details=details, may_pass_elsewhere=True)
    return failure
