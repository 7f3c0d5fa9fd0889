"""`fit`'s answer as one JSON object."""

from vllm_worker.commands.fit_tables import scaling_label
from vllm_worker.config.flags import as_text
from vllm_worker.cost import bill
from vllm_worker.cost.alternatives import Alternative, draft_head_hint
from vllm_worker.cost.answer import Answer
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.speed import POOLING_RANGE, RANGE_FACTOR
from vllm_worker.endpoint.settings import Endpoint, Json, to_create, without_secrets
from vllm_worker.failures import Failure
from vllm_worker.fit import report
from vllm_worker.fit.start_mode import choose_start

_UNKNOWN = ("weights_gib_per_gpu", "kv_cache_gib_per_gpu", "max_model_len", "requests_held", "speed")


def of_refusal(failure: Failure) -> Json:
    return {"verdict": "no_fit", **dict.fromkeys(_UNKNOWN), "chosen": {}, "failure": failure.to_dict()}


def of_answer(answer: Answer, endpoint: Endpoint | None) -> Json:
    planner = answer.planner
    model = planner.model
    best = answer.best
    start = choose_start(best.case, best.plan.options)
    result = _offer(best) | {
        "load": vars(planner.load),
        "alternatives": [_alternative(other) for other in answer.alternatives],
        "copies": [_alternative(copy) for copy in answer.copies],
        "image": {"vllm": model.image.vllm, "tag_suffix": model.image.tag_suffix, "min_cuda_version": model.cuda},
        "start_mode": {"mode": start.mode, "reason": start.reason},
        "notes": [*best.plan.notes, *filter(None, (model.image_note, planner.too_long, draft_head_hint(best)))],
        "endpoint": endpoint and without_secrets(to_create(endpoint)),
    }
    if best.traffic:
        result["months"] = [
            {"label": scaling_label(scaling), **vars(best.traffic), **vars(scaling), **_month(month)}
            for scaling, month in best.other_months().items()
        ]
    if not planner.named_pool:
        result["pools"] = [_offer(offer) for offer in answer.offers]
    return result


def _alternative(other: Alternative) -> Json:
    settings = {name.upper(): as_text(value) for name, value in other.settings.items()}
    return {"label": other.label, "settings": settings} | _offer(other.offer)


def _offer(offer: Offer) -> Json:
    result = report.to_json(offer.plan) | {
        "pool": offer.pool.id or None,
        "excluded_cards": [card.runpod_id for card in offer.pool.excluded],
        "gpus": offer.count,
        "workers": offer.workers,
        "usd_per_hour": offer.usd_per_hour,
        "usd_per_month_for_nobody_to_wait": offer.usd_for_nobody_to_wait and round(offer.usd_for_nobody_to_wait, 2),
        "serves_load": offer.serves,
        "requests_held": offer.requests_held,
        "speed": _speed(offer),
        "start_s": round(offer.start_s),
    }
    if offer.inputs_per_s:
        result["inputs_per_s"] = round(offer.inputs_per_s, 2)
        result["inputs_per_s_range"] = [round(factor * offer.inputs_per_s, 2) for factor in POOLING_RANGE]
    if offer.traffic:
        result["month"] = offer.month and _month(offer.month)
    return result


def _month(month: bill.Month) -> Json:
    return {
        "usd": round(month.usd, 2),
        "usd_range": [round(usd, 2) for usd in month.usd_range],
        "start_s": round(month.start_s),
        "share_waiting_for_a_start": round(month.share_waiting_for_a_start, 3),
    }


def _speed(offer: Offer) -> Json | None:
    speed = offer.speed
    if not speed:
        return None
    price = offer.usd_per_million_output_tokens
    return {
        "token_ms": round(speed.token_ms, 2),
        "token_ms_range": [round(speed.token_ms / RANGE_FACTOR, 2), round(speed.token_ms * RANGE_FACTOR, 2)],
        "first_token_ms": round(speed.first_token_ms),
        "queue_ms": round(speed.queue_ms),
        "output_tokens_per_s": round(offer.output_tokens_per_s or 0, 1),
        "usd_per_million_output_tokens": price and round(price, 4),
    }
