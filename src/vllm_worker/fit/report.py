"""A plan as text and as JSON."""

from typing import Any

from vllm_worker.config.flags import as_text, as_variables
from vllm_worker.fit.case import Case
from vllm_worker.fit.start_mode import choose_start
from vllm_worker.fit.verdict import Plan
from vllm_worker.units import gib

_BAR_WIDTH = 48


def to_json(plan: Plan) -> dict[str, Any]:
    budget = plan.budget
    return {
        "verdict": plan.verdict,
        "weights_gib_per_gpu": gib(budget.weight_bytes),
        "kv_cache_gib_per_gpu": gib(max(0, budget.kv_bytes)),
        "overhead_gib_per_gpu": gib(budget.overhead_bytes),
        "usable_gib_per_gpu": gib(budget.allowed_bytes),
        "kv_cache_tokens": plan.kv_tokens if plan.knows_cache else None,
        "max_model_len": plan.max_model_len if plan.knows_cache or plan.max_model_len else None,
        "tensor_parallel_size": plan.options.get("tensor_parallel_size", 1),
        "chosen": {name.upper(): as_text(value) for name, value in plan.chosen.items()},
        "notes": plan.notes,
    } | ({"failure": plan.failure.to_dict()} if plan.failure else {})


def verdict(plan: Plan) -> str:
    if plan.failure is None:
        return plan.verdict
    return "does not fit" if plan.failure.code.endswith("does_not_fit") else "refused"


def headline(case: Case, plan: Plan) -> str:
    hardware = case.hardware
    machine = f"{hardware.count} x {hardware.name} ({gib(hardware.total_bytes)} GiB)"
    name = case.metadata.checkpoint.name
    if case.metadata.tune:
        name = f"{case.metadata.tune}, an adapter of {name},"
    return f"{name} on {machine}: {verdict(plan)}"


def choices(plan: Plan) -> list[str]:
    parsers = {name: value for name, value in plan.chosen.items() if name.endswith("_parser")}
    return [f"Chosen from the model's files: {as_variables(parsers)}"] if parsers else []


def start_lines(case: Case, plan: Plan) -> list[str]:
    if case.start_mode != "auto" or case.hardware.device == "cpu" or plan.failure:
        return []
    return [f"Chosen for the start: {choose_start(case, plan.options)}"]


def table(plan: Plan, measured: dict[str, float] | None = None) -> list[str]:
    """`measured` holds vLLM's own figures, once it has started."""
    budget = plan.budget
    seen = measured or {}
    context = int(seen.get("max_model_len", plan.max_model_len))
    tokens = int(seen.get("kv_tokens", plan.kv_tokens))
    holds = "nothing is left for it" if budget.kv_layout.caches and plan.knows_cache else "not estimated for this model"
    if tokens and context:
        holds = f"reserved, not a leak: {tokens / context:.1f} requests of {context:,} tokens"
    rows = [
        ("weights", f"{gib(budget.weight_bytes):.2f} GiB", "weights_gib", ""),
        ("overhead", f"{gib(budget.overhead_bytes):.2f} GiB", "", "activations, CUDA graphs, workspaces"),
        ("KV cache", f"{gib(max(0, budget.kv_bytes)):.2f} GiB", "kv_gib", holds),
        ("KV tokens", f"{plan.kv_tokens:,}" if plan.knows_cache else "?", "kv_tokens", ""),
        ("context", f"{plan.max_model_len:,}" if plan.knows_cache or plan.max_model_len else "?", "max_model_len", ""),
    ]
    lines = [f"{'per GPU':<10}{'planned':>11}" + (f"{'measured':>11}" if measured else "")]
    for label, planned, key, remark in rows:
        beside = f"{_figure(seen, key):>11}" if measured else ""
        lines.append(f"{label:<10}{planned:>11}{beside}  {remark}".rstrip())
    return lines


def _figure(measured: dict[str, float], key: str) -> str:
    if key not in measured:
        return "-"
    return f"{measured[key]:.2f} GiB" if key.endswith("gib") else f"{int(measured[key]):,}"


def bar(plan: Plan, total_bytes: int, width: int = _BAR_WIDTH) -> str:
    """Draws the whole device, left to right. A > marks what runs over its end."""
    budget = plan.budget
    cells = ""
    used_bytes = 0.0
    for mark, size_bytes in (("#", budget.weight_bytes), ("+", budget.overhead_bytes), ("=", max(0, budget.kv_bytes))):
        used_bytes += size_bytes
        cells = cells.ljust(min(width + 1, round(width * used_bytes / total_bytes)), mark)
    return f"[{cells[:width].ljust(width, '.')}{'>' if len(cells) > width else ']'}"


LEGEND = "# weights  + overhead  = KV cache  . left free"
