"""Ways out of a plan that does not fit. Each has passed the planner itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from vllm_worker.config.flags import AUTO_CONTEXT, Options, as_variables
from vllm_worker.config.values import parse_list
from vllm_worker.failures import Code, Failure
from vllm_worker.fit.case import Case
from vllm_worker.fit.engine_checks import doubts_beyond_memory, takes_fp8_cache
from vllm_worker.fit.hardware import GPU_COUNTS, POOLS, Card, Pool, empty_cards
from vllm_worker.fit.memory import DEFAULT_UTILIZATION
from vllm_worker.fit.variants import task_of
from vllm_worker.fit.verdict import Plan, context_floor, make_plan
from vllm_worker.model.checkpoint import Quantization, quantized_weights

CLOSE_PRICE = 1.1  # within this factor, fewer GPUs are the better choice
_USEFUL_CONTEXT = 8192  # a pool is recommended only if it holds this much, or all that the model has
_ROOM_FOR_THE_UNKNOWN = 0.2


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

    @property
    def name(self) -> str:
        return f"{self.count} x {self.pool.id}"

    @property
    def usd_per_hour(self) -> float:
        return self.pool.usd_per_hour(self.count) or 0


def advised_plan(case: Case) -> Plan:
    plan = make_plan(case)
    failure = plan.failure
    if failure is None or not failure.cause.is_about_size:
        return plan
    return replace(plan, failure=_with_ways(failure, ways_out(case)))


def failure_on_any_card(case: Case) -> Failure | None:
    """Returns what is wrong with the checkpoint itself, which neither a GPU nor a further setting would mend."""
    failures = [make_plan(case.on(pool.hardware())).failure for pool in POOLS]
    if all(failure and failure.code in (Code.UNSUPPORTED_MODEL, Code.QUANTIZATION_MISMATCH) for failure in failures):
        return failures[-1]
    return None


def advise_after_start(case: Case, failure: Failure, gpu_size: str = "") -> Failure:
    """If vLLM found the weights too large, the plan was wrong. So only what surely gives more room is advised."""
    if failure.code == Code.GPU_OUT_OF_MEMORY and failure.cause.phase == "weights":
        ways = [way for way in _settings(case) if "quantization" in way.settings]
        ways += _other_checkpoint(case)
        ways += _other_gpus(case, more_than_bytes=case.hardware.total_bytes * case.hardware.count)
        failure = _with_ways(failure, ways)
    return considering_the_pool(failure, case, gpu_size)


def _with_ways(failure: Failure, ways: list[WayOut]) -> Failure:
    if not ways:
        return failure
    fix = " ".join(f"({rank}) {way.text}" for rank, way in enumerate(ways, 1)) if ways[1:] else ways[0].text
    listed = [{key: value for key, value in vars(way).items() if value} for way in ways]
    advised = replace(failure, fix=fix, remedy=None, details=failure.details | {"ways_out": listed})
    return advised.because(ways_out=tuple(way.text for way in ways))


def ways_out(case: Case) -> list[WayOut]:
    """Returns the least costly first: settings, then another checkpoint, then other GPUs."""
    return [*_settings(case), *_other_checkpoint(case), *_other_gpus(case)]


def _other_checkpoint(case: Case) -> Iterator[WayOut]:
    four_bit = with_four_bits(case)
    if four_bit is None:
        return
    plan = make_plan(four_bit)
    if starts(plan, case):
        unset = " and unset QUANTIZATION" if "quantization" in case.options else ""
        yield WayOut(f"Set MODEL_NAME to a 4-bit (AWQ or GPTQ) checkpoint of this model{unset}: {_context(plan)}.")


def _other_gpus(case: Case, more_than_bytes: int = 0) -> Iterator[WayOut]:
    best = cheapest_pool(case, more_than_bytes=more_than_bytes)
    if best is None:
        return
    text = f"Use {best.name} (${best.usd_per_hour:.2f} an hour): {_context(best.plan)}."
    if case.options.get("tensor_parallel_size", 1) not in (1, best.count):
        text += " Unset TENSOR_PARALLEL_SIZE."
    yield WayOut(text, pool=best.pool.id, gpus=best.count)


def starts(plan: Plan, case: Case) -> bool:
    """Goes by the best estimate, which asks more than merely escaping a refusal."""
    holds_one_request = plan.budget.kv_layout.request_bytes(plan.max_model_len) <= plan.budget.kv_bytes
    is_chosen = plan.options["max_model_len"] == AUTO_CONTEXT and plan.knows_cache
    long_enough = plan.max_model_len >= context_floor(case) or not is_chosen
    is_refused = plan.failure or doubts_beyond_memory(case, plan.options, plan.budget)
    return not is_refused and plan.budget.spare_bytes > 0 and holds_one_request and long_enough


def _context(plan: Plan) -> str:
    return f"about {plan.max_model_len:,} tokens of context" if plan.max_model_len else "room for the weights"


def _settings(case: Case) -> list[WayOut]:
    """Returns each change that is enough by itself. If none is, it tries them all together."""
    candidates = _changes_to_try(case)
    ways = []
    for changes in candidates:
        if changes.get("max_model_len") == 0:
            continue
        plan = make_plan(case.with_options(changes))
        if starts(plan, case):
            detail = "" if "max_model_len" in changes else f": {_context(plan)}"
            ways.append(WayOut(f"Set {_in_words(changes)}{detail}.", changes))
    if ways:
        return ways
    together = {name: value for changes in candidates for name, value in changes.items()}
    together["max_model_len"] = AUTO_CONTEXT
    plan = make_plan(case.with_options(together))
    return [WayOut(f"Set {_in_words(together)}: {_context(plan)}.", together)] if starts(plan, case) else []


def _in_words(changes: Options) -> str:
    caveat = ", if you send only text" if changes.get("language_model_only") else ""
    return as_variables(changes) + caveat


def _changes_to_try(case: Case) -> list[Options]:
    candidates: list[Options] = []
    if case.options.get("max_model_len", AUTO_CONTEXT) != AUTO_CONTEXT:
        candidates.append({"max_model_len": _safe_context(case)})
    if case.hardware.device == "cuda":
        if case.options.get("gpu_memory_utilization", DEFAULT_UTILIZATION) < 0.95:
            candidates.append({"gpu_memory_utilization": 0.95})  # what older workers used
        if has_towers(case):
            candidates.append({"language_model_only": True})
        if takes_fp8_cache(case):
            candidates.append({"kv_cache_dtype": "fp8"})
        candidates.append({"enforce_eager": True})
        if not case.metadata.checkpoint.quantization:
            candidates.append({"quantization": "fp8"})
    return [changes for changes in candidates if not changes.items() <= case.options.items()]


def has_towers(case: Case) -> bool:
    """Says whether the model has encoders of images or sound, which LANGUAGE_MODEL_ONLY would leave out."""
    checkpoint = case.metadata.checkpoint
    sees_images = bool(checkpoint.shape and checkpoint.shape.encoder_values)
    return task_of(case) == "text" and (sees_images or checkpoint.weights.encoder_share > 0)


def _safe_context(case: Case) -> int:
    """Returns a round length with room for the estimate to be off, or 0."""
    longest = make_plan(case.with_options({"max_model_len": AUTO_CONTEXT})).max_model_len
    step = 1024 if longest >= 4096 else 256
    lengths = range(longest // step * step, 0, -step)
    fitting = (n for n in lengths if make_plan(case.with_options({"max_model_len": n})).verdict == "fits")
    return next(fitting, longest // 2 // step * step)


def with_four_bits(case: Case) -> Case | None:
    """Returns the case with the checkpoint that AWQ would make of this one."""
    checkpoint = case.metadata.checkpoint
    stored = checkpoint.quantization
    if case.hardware.device == "cpu" or (stored and (stored.method == "gguf" or (stored.bits or 8) <= 4)):
        return None
    parameters = checkpoint.weights.float_values + checkpoint.weights.packed_bytes
    weights = quantized_weights(checkpoint.shape, parameters, 4, guessed=False)
    smaller = replace(checkpoint, weights=weights, quantization=Quantization("awq", 4))
    options = {name: value for name, value in case.options.items() if name != "quantization"}
    return replace(case, metadata=replace(case.metadata, checkpoint=smaller), options=options)


def plan_on_pool(case: Case, pool: Pool, counts: Sequence[int] = GPU_COUNTS) -> PoolPlan:
    """Plans for the fewest GPUs of the pool that hold the model well. If none do, it plans for the most."""
    for count in counts:
        plan = make_plan(case.on(pool.hardware(count)))
        if is_comfortable(plan, case):
            break
    return PoolPlan(pool, count, plan)


def cheapest_pool(case: Case, counts: Sequence[int] = GPU_COUNTS, more_than_bytes: int = 0) -> PoolPlan | None:
    """Goes by memory alone, for one request at a time."""
    found = []
    for pool in POOLS:
        allowed = [count for count in counts if count <= pool.most_gpus]
        large_enough = [count for count in allowed if count * pool.hardware().total_bytes > 1.1 * more_than_bytes]
        if large_enough:
            found.append(plan_on_pool(case, pool, large_enough))
    found = [each for each in found if is_comfortable(each.plan, case)]
    if not found:
        return None
    least_usd = min(each.usd_per_hour for each in found)
    close = [each for each in found if each.usd_per_hour <= CLOSE_PRICE * least_usd]
    return min(close, key=lambda each: (each.count, each.usd_per_hour))


def is_comfortable(plan: Plan, case: Case) -> bool:
    if not plan.knows_cache:
        return plan.failure is None and plan.budget.spare_bytes > _ROOM_FOR_THE_UNKNOWN * plan.budget.allowed_bytes
    useful_context = min(_USEFUL_CONTEXT, case.metadata.checkpoint.context_limit or 0)
    is_long_enough = plan.options["max_model_len"] != AUTO_CONTEXT or plan.max_model_len >= useful_context
    return plan.verdict == "fits" and is_long_enough


_OF_THE_CARD = (Code.MODEL_DOES_NOT_FIT, Code.CONTEXT_DOES_NOT_FIT, Code.GPU_OUT_OF_MEMORY, Code.QUANTIZATION_MISMATCH)
_MORE_MEMORY = 1.02


def cards_of(gpu_size: str) -> list[Card]:
    """RUNPOD_GPU_SIZE lists pools, and after a minus the cards that are left out."""
    entries = [entry.upper() for entry in parse_list(gpu_size.lstrip("["))]
    cards = (card for pool in POOLS if pool.id in entries for card in pool.cards)
    return [card for card in cards if f"-{card.runpod_id.upper()}" not in entries]


def considering_the_pool(failure: Failure, case: Case, gpu_size: str) -> Failure:
    """A larger or newer card that the planner expects to start makes the failure one of this host."""
    here = case.hardware
    if here.idle_slices:
        whole_cards = replace(case, hardware=replace(here, count=here.count + here.idle_slices))
        if make_plan(case).failure and not make_plan(whole_cards).failure:
            fix = f"Exclude {here.name} from the endpoint's GPUs: a model cannot be spread over MIG slices."
            return replace(failure, fix=f"Retry. {fix}", remedy=fix, may_pass_elsewhere=True)
    if failure.code not in _OF_THE_CARD or here.device == "cpu":
        return failure
    for card in cards_of(gpu_size):
        if card.is_slice and here.count > 1:
            continue
        there = empty_cards(card, here.count)
        is_newer = failure.code == Code.QUANTIZATION_MISMATCH and there.capability > here.capability
        other = replace(case, hardware=there)
        if (is_newer or there.total_bytes > _MORE_MEMORY * here.total_bytes) and starts(make_plan(other), other):
            fix = f"Exclude {here.name} from the endpoint's GPUs: the {card.name} that it also allows should do."
            details = failure.details | {"exclude": here.name, "other_card": card.runpod_id}
            return replace(failure, fix=f"Retry. {fix}", remedy=fix, details=details, may_pass_elsewhere=True)
    return failure
