"""An offer in sentences."""

import math
from collections.abc import Iterator

from vllm_worker.commands.screen import duration
from vllm_worker.cost import bill
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.speed import POOLING_RANGE, RANGE_FACTOR
from vllm_worker.fit.variants import task_of

# How long RunPod waits for an answer before it gives up on a request.
_QUEUES_GATEWAY_S = 100
_LOAD_BALANCER_S = 120


def load_line(offer: Offer) -> str:
    load = offer.load
    parts = []
    if offer.traffic:
        hours = offer.traffic.hours_per_day
        parts.append(
            f"{offer.traffic.requests_per_day:,} requests {'a day' if hours == 24 else f'in {hours:g} h a day'}"
        )
    if load.users > 1:
        parts.append(f"{load.users:,} users at once")
    parts = parts or ["1 user"]

    task = task_of(offer.case)
    if task == "text":
        cached = f" ({load.cached_tokens:,} cached)" if load.cached_tokens else ""
        parts.append(f"{load.input_tokens:,} tokens in{cached} and {load.output_tokens:,} out")
    else:
        parts.append("with speech" if task == "speech" else f"{load.input_tokens:,} tokens to embed or score")
    if load.least_tokens_per_s:
        parts.append(f"at {load.least_tokens_per_s:g} tokens/s or more")
    if load.max_first_token_s:
        parts.append(f"the first within {load.max_first_token_s:g} s")
    return ", ".join(parts)


def summary(offer: Offer, name: str | None = None) -> str:
    parts = [name or offer.name]
    if offer.month:
        parts.append(f"about ${offer.month.usd:,.0f} a month")
    elif offer.usd_per_hour:
        parts.append(f"${offer.usd_per_hour:.2f} an hour while busy")
    if offer.speed:
        parts.append(f"about {offer.speed.user_tokens_per_s:.0f} tokens/s for a user")
    return f"{', '.join(parts)}."


def wait_lines(offer: Offer, *, is_queue: bool) -> Iterator[str]:
    """Says how long a caller waits, on a worker that is up and for one that must start."""
    warm = f"The first token takes {duration(offer.speed.first_token_ms / 1000)}. " if offer.speed else ""
    if offer.scaling.active_workers:
        yield f"{warm}An active worker is always up."
        return
    who = "whoever wakes the endpoint waits for it"
    waiting_share = offer.month.share_waiting_for_a_start if offer.month else 1
    if offer.month:
        share = f"{waiting_share:.0%}" if waiting_share >= bill.RARELY else f"under {bill.RARELY:.0%}"
        who = f"{share} of the requests wait for one"
    yield f"{warm}A start takes about {duration(offer.start_s)}, and {who}."

    limit_s = _QUEUES_GATEWAY_S if is_queue else _LOAD_BALANCER_S
    if offer.start_s > limit_s:
        cure = "Send those as jobs to /run, retry" if is_queue else "Retry"
        yield f"Warning: RunPod's gateway gives up after about {limit_s} s. {cure}, or pass --min-workers 1."
    elif 0 < offer.load.max_first_token_s < offer.start_s and waiting_share > bill.RARELY:
        yield "That is longer than --max-first-token-s. --min-workers 1 keeps a worker up."


def no_wait_line(offer: Offer) -> str | None:
    usd = offer.usd_for_nobody_to_wait
    if not usd or (offer.scaling.active_workers or 0) >= offer.workers:
        return None
    return f"For nobody to wait: --min-workers {offer.workers}, from ${usd:,.0f} a month."


def rate_lines(offer: Offer) -> Iterator[str]:
    """Of an embedder or a reranker."""
    if not offer.inputs_per_s:
        return
    slowest, fastest = (factor * offer.inputs_per_s for factor in POOLING_RANGE)
    usd = offer.usd_per_million_input_tokens
    price = f", for ${usd:.3f} a million tokens" if usd else ""
    yield f"It takes {slowest:,.0f} to {fastest:,.0f} inputs a second{price}."
    if offer.traffic and offer.month and offer.workers > 1:
        needed = offer.workers * offer.traffic.requests_per_s
        fewest, most = (math.ceil(needed / rate) for rate in (fastest, slowest))
        usd_per_day = offer.month.usd * 24 / bill.MONTH_H
        yield f"So it may take {fewest} to {most} workers. A day costs about ${usd_per_day:,.0f}."


def shortfalls(offer: Offer) -> Iterator[str]:
    speed = offer.speed
    if offer.load.cached_tokens and not offer.hits_the_cache:
        yield "A queue sends a caller to any worker, so nothing counts as cached. WORKER_MODE=http has affinity."
    elif offer.load.cached_tokens and offer.workers > 1:
        yield "The cached tokens count only if each caller sends X-Runpod-Worker-Id, to return to its worker."
    if not speed:
        return
    if offer.requests_held == 0:
        yield f"The KV cache does not hold one request of {offer.load.tokens:,} tokens."
    elif speed.queue_ms:
        yield f"Not all users are served at once: a request waits {duration(speed.queue_ms / 1000)} in the queue."
    elif not offer.is_fast_enough:
        yield "That is too slow for this load."


def estimate_lines(offer: Offer) -> Iterator[str]:
    speed = offer.speed
    if not speed:
        return
    rate = speed.user_tokens_per_s
    usd = None if offer.traffic else offer.usd_per_million_output_tokens  # it takes the workers to be always busy
    price = f"; ${usd:.2f} a million" if usd else ""
    spread = f"{rate / RANGE_FACTOR:.0f} to {rate * RANGE_FACTOR:.0f}"
    yield f"Estimate: {spread} tokens/s for a user, {offer.output_tokens_per_s:,.0f} in all{price}."
    yield "On runs that it was not fitted to, the time per token was off by 14% at the median, and 52% for one in ten."
    shape = offer.case.metadata.checkpoint.shape
    if shape and shape.experts and offer.count > 2:
        yield "Models with experts on this many GPUs have run at as little as half the estimate."
