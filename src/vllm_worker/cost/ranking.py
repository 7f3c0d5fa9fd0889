"""Which offer to take: within a pool, among pools, and beside the first choice."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from vllm_worker.cost.offer import Offer
from vllm_worker.fit.advice import CLOSE_PRICE
from vllm_worker.fit.hardware import GPU_COUNTS, Pool
from vllm_worker.fit.verdict import make_plan

USUAL_MAX_WORKERS = 8  # an account may have only a few
_SAME_PRICE = 1.05  # the estimate of a bill cannot tell these apart, so the quicker one wins
_MAX_POOLS = 3  # as many as RunPod's console takes
_DEAREST_FURTHER_POOL = 2  # times the first one's price


def with_enough_workers(one: Offer, max_workers: int = USUAL_MAX_WORKERS) -> Offer:
    """Takes the fewest that serve the load well, else that serve it, else that hold it, else one."""
    offers = [replace(one, workers=workers) for workers in range(1, max_workers + 1)]
    if not offers[-1].holds_load:
        return one
    fewest = 0 if offers[0].holds_load else bisect.bisect(offers, False, key=lambda offer: offer.holds_load)
    holding = []
    for offer in offers[fewest:]:
        if offer.is_good:
            return offer
        holding.append(offer)
        if offer.share.users == 1:
            break
    return next((offer for offer in holding if offer.is_fast_enough), holding[0])


def moved(offer: Offer, pool: Pool, gpus: int) -> Offer:
    """Returns the same load and workers on other GPUs, over all of which the model is spread."""
    case = offer.case.on(pool.hardware(gpus))
    return replace(offer, case=case, plan=make_plan(case), pool=pool)


def best_on(
    pools: Iterable[Pool], one: Offer, counts: Sequence[int] = GPU_COUNTS, max_workers: int = USUAL_MAX_WORKERS
) -> Offer:
    """Finds the best number of GPUs and of workers. `one` is a single worker on any card."""
    offers = []
    for pool in pools:
        for count in counts:
            offer = with_enough_workers(moved(one, pool, count), max_workers)
            offers.append(offer)
            if offer.is_good and offer.workers == 1:
                break
    return best_of(offers)


def narrowings(pool: Pool) -> Iterator[Pool]:
    """Yields the whole pool, then without its smallest cards, then without its slowest."""
    smallest_gib = min(card.usable_gib for card in pool.cards)
    rates = pool.hardware().rates
    slowest_gb_s = rates.memory_gb_s if rates else 0
    larger = [card for card in pool.cards if card.usable_gib > 1.05 * smallest_gib]
    faster = [card for card in pool.cards if card.rates and card.rates.memory_gb_s > 1.4 * slowest_gb_s]
    yield from dict.fromkeys(pool.only(cards) for cards in (pool.cards, larger, faster) if cards)


def best_of(offers: Iterable[Offer]) -> Offer:
    """Takes the cheapest good one that is in stock, or at a close price a simpler one. If none serves, the nearest."""
    offers = list(offers)
    serving = [offer for offer in offers if offer.is_good] or [offer for offer in offers if offer.serves]
    if not serving:
        return min(offers, key=_miss)
    serving = [offer for offer in serving if not offer.pool.is_sold_out] or serving
    least_usd = min(offer.price for offer in serving)
    close = [offer for offer in serving if offer.price <= CLOSE_PRICE * least_usd]
    cheapest = min(close, key=lambda offer: (_simplicity(offer), offer.price))
    alike = [offer for offer in close if _simplicity(offer) == _simplicity(cheapest)]
    as_cheap = [offer for offer in alike if offer.price <= _SAME_PRICE * cheapest.price]
    return min(as_cheap, key=lambda offer: (offer.speed.token_ms if offer.speed else 0, offer.price))


def _simplicity(offer: Offer) -> tuple[float, ...]:
    """Cards are excluded only where that saves money, as it makes workers scarcer."""
    excludes_a_card = any(not card.is_slice for card in offer.pool.excluded)
    return offer.count * offer.workers, excludes_a_card, offer.count, offer.pool_starts_slowly


def _miss(offer: Offer) -> tuple[float, ...]:
    speed = offer.speed
    if offer.holds_load and speed:
        is_quick = speed.user_tokens_per_s >= offer.load.least_tokens_per_s
        return (0, speed.first_token_ms) if is_quick else (1, speed.token_ms)
    verdict = ("fits", "tight", "no_fit").index(offer.plan.verdict)
    rate = offer.output_tokens_per_s or offer.inputs_per_s or 0
    return 2, verdict, -rate, len(offer.pool.excluded), -offer.count


def further_offers(first: Offer, pools: Iterable[Pool]) -> list[Offer]:
    """Returns the pools that hold the same plan as well, for when the first has no card free."""
    if not (first.serves and first.usd_per_hour):
        return []
    found = []
    for pool in pools:
        offer = moved(first, pool, first.count)
        if pool.most_gpus < first.count or (offer.pool_starts_slowly and not first.pool_starts_slowly):
            continue
        is_as_good = offer.is_good if first.is_good else offer.serves
        is_affordable = (offer.usd_per_hour or 0) <= _DEAREST_FURTHER_POOL * first.usd_per_hour
        if pool.id != first.pool.id and is_as_good and is_affordable and offer.context >= first.context:
            found.append(offer)
    found.sort(key=lambda offer: (offer.pool.is_sold_out, offer.usd_per_hour))
    return found[: _MAX_POOLS - 1]
