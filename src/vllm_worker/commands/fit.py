"""`vllm-worker fit`. Exits with 1 if the model does not fit; with --json, always with 0."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rich.console import RenderableType

from vllm_worker.commands import offers
from vllm_worker.compat import FitResult as Result  # noqa: F401
from vllm_worker.config.flags import Options, as_text, as_variables
from vllm_worker.cost.ranking import READING_FIRST_TOKEN_S, READING_TOKENS_PER_S, Offer, best_of
from vllm_worker.endpoint import changes
from vllm_worker.endpoint import file as endpoint_file
from vllm_worker.endpoint.planning import Requirements, read_requirements
from vllm_worker.endpoint.settings import endpoint_name, image_reference
from vllm_worker.endpoint.variables import with_local_files
from vllm_worker.failures import Failure, invalid_request
from vllm_worker.plan import report
from vllm_worker.plan.engine_checks import has_a_draft_head, takes_fp8_cache
from vllm_worker.plan.quantization import precision
from vllm_worker.plan.setup import Setup
from vllm_worker.plan.start_mode import choose_start
from vllm_worker.plan.variants import task_of

_WORTH_SAYING = 0.85  # of the price, or of the time per token
_SLIGHTLY_DEARER = 1.5
_UNKNOWN = ("weights_gib_per_gpu", "kv_cache_gib_per_gpu", "max_model_len", "requests_held", "speed")
_MOST_USERS_FOR_A_DRAFT = 32  # beyond, the GPU has no idle arithmetic to spend on guesses


@dataclass(frozen=True)
class Alternative:
    label: str
    settings: Options
    offer: Offer


def alternatives(setup: Setup, best: Offer, choose: Callable[[Setup], Offer]) -> Iterator[Alternative]:
    now = precision(setup.metadata.checkpoint, setup.options, best.setup.hardware)
    candidates: dict[str, Options] = {}
    if now.kv_value_bytes > 1 and task_of(setup) == "text":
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
    if offer.is_good != best.is_good:
        return offer.is_good
    is_faster = bool(offer.speed and best.speed and offer.speed.token_ms < _WORTH_SAYING * best.speed.token_ms)
    return offer.price < _WORTH_SAYING * best.price or (offer.price <= best.price and is_faster)


def draft_head_hint(offer: Offer) -> str | None:
    if not (has_a_draft_head(offer.setup) and offer.speed) or "speculative_config" in offer.setup.options:
        return None
    if offer.share.users > _MOST_USERS_FOR_A_DRAFT:
        return "The model has a draft head (MTP), which helps little with this many users on a worker."
    setting = as_variables({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}})
    return (
        f"The model's own draft head (MTP) may speed up each user's answer at this load: {setting}\n"
        "It can also halve the speed, above all on several cards or with more draft tokens. "
        "To find out, run vllm-worker smoke --full with it and without."
    )


def run(args: Namespace) -> int:
    if args.write:
        return _write(args)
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
    offers.show([*parts, *_advice(requirements, best, others), *_settings(args, requirements, best)])
    return int(best.plan.verdict == "no_fit")


def _write(args: Namespace) -> int:
    if args.json:
        raise invalid_request("--write and --json each give the whole result.", "Pass one of the two.")
    requirements = read_requirements(args, with_local_files(os.environ))
    endpoint = changes.planned(requirements, requirements.choice(), has_volume=bool(args.volume))
    endpoint = replace(endpoint, name=endpoint_name(args.name, requirements.deployment.model.name))
    endpoint = replace(endpoint, image=image_reference(args.image)) if args.image else endpoint
    endpoint_file.write(args.write, changes.with_flags(endpoint, args), requirements.commit)
    return 0


def _as_json(requirements: Requirements, found: list[Offer], best: Offer, others: list[Alternative]) -> dict[str, Any]:
    def alternative(other: Alternative) -> dict[str, Any]:
        settings = {name.upper(): as_text(value) for name, value in other.settings.items()}
        return {"label": other.label, "settings": settings} | offers.to_json(other.offer)

    result = offers.to_json(best) | {"load": vars(requirements.load), "alternatives": [*map(alternative, others)]}
    image = requirements.image
    result["image"] = {"vllm": image.vllm, "tag_suffix": image.tag_suffix, "min_cuda_version": requirements.cuda}
    start = choose_start(best.setup, best.plan.options)
    result["start_mode"] = {"mode": start.mode, "reason": start.reason}
    if best.usage:
        result["months"] = offers.choices_json(best)
    result["notes"] = [
        *best.plan.notes,
        *filter(None, (requirements.image_note, requirements.too_long, draft_head_hint(best))),
    ]
    return result if requirements.names_its_gpu else result | {"pools": [*map(offers.to_json, found)]}


def _on_one(offer: Offer) -> Iterator[RenderableType]:
    setup = offer.setup
    plan = offer.plan
    yield from (report.headline(setup, plan), "", report.bar(plan, setup.hardware.total_bytes), report.LEGEND, "")
    yield from (*report.table(plan), *report.choices(plan), *report.start_lines(setup, plan), *plan.notes)
    failure = plan.failure
    if failure:
        ways = [way["text"] for way in failure.details.get("ways_out", [])] or [failure.fix]
        yield from ("", f"{failure.code}: {failure.message}", *(f"  - {way}" for way in ways))
    elif offer.requests_held is not None and task_of(setup) == "text":
        yield f"\nFor {offers.load_line(offer)}: the cache holds {offer.requests_held:,}."


def _on_pools(requirements: Requirements, found: list[Offer], best: Offer) -> Iterator[RenderableType]:
    yield f"{requirements.setup.metadata.checkpoint.name} for {offers.load_line(best)}\n"
    yield offers.table(found, best)
    narrowed = " * leaves out the pool's weaker cards." if any(offer.pool.excluded for offer in found) else ""
    speeds = "Speeds are estimates." if task_of(best.setup) == "text" else "Speed is estimated only for writing text."
    yield f"\n{speeds} Prices are of {requirements.prices_as_of}.{narrowed}\n"
    if best.plan.failure:
        yield best.plan.failure.to_text()
    else:
        yield f"{'Cheapest' if best.serves else 'No pool serves this load well. Nearest'}: {offers.summary(best)}"
        yield from report.choices(best.plan)
        yield from best.plan.notes if best.plan.verdict == "tight" else ()
        yield from report.start_lines(best.setup, best.plan)
        yield from _other_pools(found, best)


def _other_pools(found: list[Offer], best: Offer) -> Iterator[str]:
    reading = f"{READING_TOKENS_PER_S} tokens/s, the first within {READING_FIRST_TOKEN_S} s"
    if best.serves and not best.is_good:
        yield f"No pool lets a person read along ({reading})."
    elif best.speed and not best.load.least_tokens_per_s:
        yield f"It lets a person read along ({reading}). If nobody waits, --min-tokens-per-s 1 may find a cheaper one."
    usd_per_million = best.usd_per_million_output_tokens
    near = [offer for offer in found if offer.is_good and offer.price <= _SLIGHTLY_DEARER * best.price]
    thrifty = min(near, key=lambda offer: offer.usd_per_million_output_tokens or math.inf, default=best)
    least_usd = thrifty.usd_per_million_output_tokens
    if usd_per_million and least_usd and least_usd < _WORTH_SAYING * usd_per_million and not best.usage:
        yield f"Dearer by the hour, but cheaper by the token (${least_usd:.2f} a million), so better if kept busy:"
        yield f"  {offers.summary(thrifty)}"


def _advice(requirements: Requirements, best: Offer, others: list[Alternative]) -> Iterator[RenderableType]:
    yield from offers.estimate_lines(best)
    for other in others:
        yield f"{other.label} ({as_variables(other.settings)}), at some cost in accuracy:"
        yield f"  {offers.summary(other.offer)}"
    yield from filter(None, (draft_head_hint(best), *requirements.notes))
    yield from offers.month_lines(best)


def _settings(args: Namespace, requirements: Requirements, best: Offer) -> Iterator[RenderableType]:
    if best.pool.id and not best.plan.failure:
        endpoint = changes.planned(requirements, best, has_volume=bool(args.volume))
        yield "\nIn RunPod's console, or by `vllm-worker deploy` with the same flags:"
        yield offers.settings_table(changes.with_flags(endpoint, args))
