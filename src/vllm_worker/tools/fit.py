"""`vllm-worker fit`. Exits with 1 if the model does not fit; with --json, always with 0."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from vllm_worker.config.flags import Options, as_text, as_variables
from vllm_worker.failures import Failure
from vllm_worker.plan import report
from vllm_worker.plan.engine_checks import has_a_draft_head, takes_fp8_cache
from vllm_worker.plan.quantization import precision
from vllm_worker.plan.setup import Setup
from vllm_worker.tools import offers
from vllm_worker.tools.endpoint import endpoint_settings
from vllm_worker.tools.planning import Requirements, read_requirements
from vllm_worker.tools.ranking import Offer, best_of

_WORTH_SAYING = 0.85  # of the price, or of the time per token
_MOST_USERS_FOR_A_DRAFT = 32  # beyond, the GPU has no idle arithmetic to spend on guesses


@dataclass(frozen=True)
class Alternative:
    label: str
    settings: Options
    offer: Offer


def alternatives(setup: Setup, best: Offer, choose: Callable[[Setup], Offer]) -> Iterator[Alternative]:
    now = precision(setup.metadata.checkpoint, setup.options, best.setup.hardware)
    candidates: dict[str, Options] = {}
    if now.kv_value_bytes > 1:
        candidates["An FP8 cache"] = {"kv_cache_dtype": "fp8"}
    if not now.method:
        candidates["FP8 weights"] = {"quantization": "fp8"}
    for label, settings in candidates.items():
        offer = choose(setup.with_options(settings))
        if _is_better(offer, best) and ("kv_cache_dtype" not in settings or takes_fp8_cache(offer.setup)):
            yield Alternative(label, settings, offer)


def _is_better(offer: Offer, best: Offer) -> bool:
    if not (offer.serves and best.serves):
        return offer.serves
    price = offer.usd_per_hour or 0
    best_price = best.usd_per_hour or 0
    is_faster = bool(offer.speed and best.speed and offer.speed.token_ms < _WORTH_SAYING * best.speed.token_ms)
    return price < _WORTH_SAYING * best_price or (price <= best_price and is_faster)


def draft_head_hint(offer: Offer) -> str | None:
    if not (has_a_draft_head(offer.setup) and offer.speed) or "speculative_config" in offer.setup.options:
        return None
    if offer.share.users > _MOST_USERS_FOR_A_DRAFT:
        return "The model has a draft head (MTP), which helps little with this many users on a worker."
    setting = as_variables({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}})
    return f"The model's own draft head (MTP) should speed up each user's answer at this load: {setting}"


_READING_TOKENS_PER_S = 10
_UNKNOWN = ("weights_gib_per_gpu", "kv_cache_gib_per_gpu", "max_model_len", "requests_held", "speed")


def run(args: Namespace) -> int:
    try:
        requirements = read_requirements(args, os.environ)
    except Failure as failure:
        if not args.json:
            raise
        refusal = {"verdict": "no_fit", **dict.fromkeys(_UNKNOWN), "chosen": {}, "failure": failure.to_dict()}
        print(json.dumps(refusal, indent=2))
        return 0
    found = requirements.offers(requirements.setup)
    best = best_of(found)
    others = [] if best.plan.failure else list(alternatives(requirements.setup, best, requirements.best))
    if args.json:
        print(json.dumps(_as_json(requirements, found, best, others), indent=2))
        return 0
    parts = _on_one(best) if requirements.names_its_gpu else _on_pools(requirements, found, best)
    console = offers.console()
    with console.capture() as captured:
        for part in (*parts, *_advice(requirements, best, others)):
            console.print(part)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    return int(best.plan.verdict == "no_fit")


def _as_json(requirements: Requirements, found: list[Offer], best: Offer, others: list[Alternative]) -> dict[str, Any]:
    def alternative(other: Alternative) -> dict[str, Any]:
        settings = {name.upper(): as_text(value) for name, value in other.settings.items()}
        return {"label": other.label, "settings": settings} | offers.to_json(other.offer)

    result = offers.to_json(best) | {"load": vars(requirements.load), "alternatives": [*map(alternative, others)]}
    image = requirements.image
    result["image"] = {"vllm": image.vllm, "tag_suffix": image.tag_suffix, "min_cuda_version": requirements.cuda}
    result["notes"] = [
        *best.plan.notes,
        *filter(None, (requirements.image_note, requirements.too_long, draft_head_hint(best))),
    ]
    return result if requirements.names_its_gpu else result | {"pools": [*map(offers.to_json, found)]}


def _on_one(offer: Offer) -> Iterator[RenderableType]:
    setup = offer.setup
    plan = offer.plan
    yield from (report.headline(setup, plan), "", report.bar(plan, setup.hardware.total_bytes), report.LEGEND, "")
    yield from (*report.table(plan), *report.choices(plan), *plan.notes)
    failure = plan.failure
    if failure:
        ways = [way["text"] for way in failure.details.get("ways_out", [])] or [failure.fix]
        yield from ("", f"{failure.code}: {failure.message}", *(f"  - {way}" for way in ways))
    elif offer.requests_held is not None:
        yield f"\nFor {offers.load_line(offer.load)}: the cache holds {offer.requests_held:,}."


def _on_pools(requirements: Requirements, found: list[Offer], best: Offer) -> Iterator[RenderableType]:
    yield f"{requirements.setup.metadata.checkpoint.name} for {offers.load_line(requirements.load)}\n"
    yield offers.table(found, best)
    narrowed = " * leaves out the pool's weaker cards." if any(offer.pool.excluded for offer in found) else ""
    yield f"\nSpeeds are estimates. Prices are of {requirements.prices_as_of}.{narrowed}\n"
    if best.plan.failure:
        yield best.plan.failure.to_text()
    else:
        yield f"{'Cheapest' if best.serves else 'No pool serves this load well. Nearest'}: {offers.summary(best)}"
        yield from report.choices(best.plan)
        yield from best.plan.notes if best.plan.verdict == "tight" else ()
        if best.speed and 1000 / best.speed.token_ms < _READING_TOKENS_PER_S and not best.load.least_tokens_per_s:
            yield f"That is slow for people who wait; --min-tokens-per-s {_READING_TOKENS_PER_S} asks for more."


def _advice(requirements: Requirements, best: Offer, others: list[Alternative]) -> Iterator[RenderableType]:
    yield from offers.estimate_lines(best)
    for other in others:
        yield f"{other.label} ({as_variables(other.settings)}), at some cost in accuracy:"
        yield f"  {offers.summary(other.offer)}"
    yield from filter(None, (draft_head_hint(best), *requirements.notes))
    if best.pool.id and not best.plan.failure:
        yield "\nIn RunPod's console, or by `vllm-worker deploy` with the same flags:"
        yield offers.settings_table(endpoint_settings(best, requirements.deployment, cuda=requirements.cuda))
