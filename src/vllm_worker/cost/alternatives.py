"""What else would serve the load, for less or faster: other settings, other pools, and a model's own draft head."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_worker.config.flags import Options, as_variables
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planner import Planner
from vllm_worker.fit.advice import has_towers
from vllm_worker.fit.engine_checks import has_a_draft_head, takes_fp8_cache
from vllm_worker.fit.quantization import precision
from vllm_worker.fit.variants import task_of

_WORTH_SAYING = 0.85  # of the price, or of the time per token
_MUCH_LONGER = 1.5
_SLIGHTLY_DEARER = 1.5
_MAX_USERS_FOR_A_DRAFT = 32  # beyond, the GPU has no idle arithmetic to spend on guesses


@dataclass(frozen=True)
class Alternative:
    label: str
    settings: Options
    offer: Offer


def other_settings(planner: Planner, best: Offer) -> Iterator[Alternative]:
    case = planner.case
    now = precision(case.metadata.checkpoint, case.options, best.case.hardware)
    if has_towers(case) and not case.options.get("language_model_only"):
        text_only = _trying(planner, "Text only", {"language_model_only": True})
        if is_better(text_only.offer, best) or _has_a_much_longer_context(text_only.offer, best):
            yield text_only
    if now.kv_value_bytes > 1 and task_of(case) == "text":
        cache = _trying(planner, "An FP8 cache", {"kv_cache_dtype": "fp8"})
        if is_better(cache.offer, best) and takes_fp8_cache(cache.offer.case):
            yield cache
    if not now.method:
        weights = _trying(planner, "FP8 weights", {"quantization": "fp8"})
        if is_better(weights.offer, best):
            yield weights


def _trying(planner: Planner, label: str, settings: Options) -> Alternative:
    return Alternative(label, settings, planner.best(planner.case.with_options(settings)))


def is_better(offer: Offer, best: Offer) -> bool:
    if not (offer.serves and best.serves):
        return offer.serves
    if offer.is_good != best.is_good:
        return offer.is_good
    if offer.price < _WORTH_SAYING * best.price:
        return True
    if offer.price > best.price or not (offer.speed and best.speed):
        return False
    return offer.speed.token_ms < _WORTH_SAYING * best.speed.token_ms


def _has_a_much_longer_context(offer: Offer, best: Offer) -> bool:
    return offer.serves and offer.price <= best.price and offer.context > _MUCH_LONGER * best.context


def cheaper_by_the_token(offers: list[Offer], best: Offer) -> Offer | None:
    """Returns one that costs a little more by the hour, and so is better only if it is kept busy."""
    if best.traffic or not best.usd_per_million_output_tokens:
        return None

    def usd_per_million(offer: Offer) -> float:
        return offer.usd_per_million_output_tokens or math.inf

    near = [offer for offer in offers if offer.is_good and offer.price <= _SLIGHTLY_DEARER * best.price]
    thrifty = min(near, key=usd_per_million, default=best)
    return thrifty if usd_per_million(thrifty) < _WORTH_SAYING * usd_per_million(best) else None


def draft_head_hint(offer: Offer) -> str | None:
    if not (has_a_draft_head(offer.case) and offer.speed) or "speculative_config" in offer.case.options:
        return None
    if offer.share.users > _MAX_USERS_FOR_A_DRAFT:
        return "The model has a draft head (MTP), which helps little with this many users on a worker."
    setting = as_variables({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}})
    return (
        f"The model's own draft head (MTP) may speed up each user's answer at this load: {setting}\n"
        "It can also halve the speed, above all on several cards or with more draft tokens. "
        "To find out, run vllm-worker smoke --full with it and without."
    )
