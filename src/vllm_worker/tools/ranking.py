"""What each pool would cost for a load, and which to take."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vllm_worker.config.flags import AUTO_CONTEXT
from vllm_worker.plan.advice import CLOSE_PRICE, is_comfortable
from vllm_worker.plan.hardware import GPU_COUNTS, Pool
from vllm_worker.plan.setup import Setup
from vllm_worker.plan.verdict import Plan, make_plan
from vllm_worker.tools.speed import Load, Speed, estimate_speed, requests_at_once, requests_held

_MOST_WORKERS = 8  # an account may have only a few
_SLOWEST_FIRST_TOKEN_MS = 60_000  # clients and proxies begin to give up


@dataclass(frozen=True)
class Offer:
    """Workers of one kind, which share a load evenly."""

    setup: Setup
    plan: Plan
    pool: Pool
    load: Load
    workers: int = 1

    @property
    def count(self) -> int:
        return self.setup.hardware.count

    @property
    def name(self) -> str:
        left_out = ", ".join(card.name for card in self.pool.excluded)
        gpus = f"{self.count} x {self.pool.id or self.setup.hardware.name}{f' without {left_out}' if left_out else ''}"
        return gpus if self.workers == 1 else f"{self.workers} workers of {gpus}"

    @property
    def share(self) -> Load:
        load = self.load
        return Load(math.ceil(load.users / self.workers), load.input_tokens, load.output_tokens)

    @property
    def speed(self) -> Speed | None:
        return estimate_speed(self.setup, self.plan, self.share)

    @property
    def requests_held(self) -> int | None:
        held = requests_held(self.plan, self.load)
        return held and held * self.workers

    @property
    def output_tokens_per_s(self) -> float | None:
        speed = self.speed
        return speed.output_tokens_per_s * self.load.users / self.share.users if speed else None

    @property
    def usd_per_hour(self) -> float | None:
        return self.pool.usd_per_hour(self.count * self.workers)

    @property
    def usd_per_million_output_tokens(self) -> float | None:
        price = self.usd_per_hour
        rate = self.output_tokens_per_s
        return price / 3600 / rate * 1e6 if price and rate else None

    @property
    def holds_load(self) -> bool:
        has_room = self.share.users <= requests_at_once(self.setup, self.plan, self.load)
        return is_comfortable(self.plan, self.setup) and self.requests_held != 0 and has_room

    @property
    def is_fast_enough(self) -> bool:
        speed = self.speed
        if speed is None:
            return True
        return 1000 / speed.token_ms >= self.load.least_tokens_per_s and speed.first_token_ms < _SLOWEST_FIRST_TOKEN_MS

    @property
    def serves(self) -> bool:
        return self.holds_load and self.is_fast_enough


def with_enough_workers(one: Offer) -> Offer:
    """Takes the fewest that serve the load, else the fewest that hold it, else one."""
    counts = range(1, min(one.load.users, _MOST_WORKERS) + 1)
    offers = [Offer(one.setup, one.plan, one.pool, one.load, workers) for workers in counts]
    holding = [offer for offer in offers if offer.holds_load]
    return next((offer for offer in holding if offer.is_fast_enough), holding[0] if holding else one)


def offer_of(setup: Setup, pool: Pool, load: Load, counts: Sequence[int] = GPU_COUNTS) -> Offer:
    """Finds the pool's best offer. Cards are excluded only where that saves money, as it makes workers scarcer."""
    offers = []
    # With no load stated, callers take the pool's id as the whole answer.
    narrowings = [pool] if load == default_load(setup) else list(_narrowings(pool))
    for narrowed in narrowings:
        for count in counts:
            there = setup.on(narrowed.hardware(count))
            offers.append(with_enough_workers(Offer(there, make_plan(there), narrowed, load)))
            if offers[-1].serves and offers[-1].workers == 1:
                break
    return best_of(offers)


def _narrowings(pool: Pool) -> Iterator[Pool]:
    """Yields the whole pool, then without its smallest cards, then without its slowest."""
    worst = pool.hardware()
    larger = [card for card in pool.cards if card.usable_gib > 1.05 * min(each.usable_gib for each in pool.cards)]
    slowest_gb_s = worst.rates.memory_gb_s if worst.rates else 0
    faster = [card for card in pool.cards if card.rates and card.rates.memory_gb_s > 1.4 * slowest_gb_s]
    yield from dict.fromkeys(pool.only(cards) for cards in (pool.cards, larger, faster) if cards)


def best_of(offers: Iterable[Offer]) -> Offer:
    """Takes the cheapest that serves, or at a close price one with fewer GPUs. If none serves, the nearest will do."""
    offers = list(offers)
    serving = [offer for offer in offers if offer.serves]
    if not serving:
        return min(offers, key=_miss)
    least_usd = min(offer.usd_per_hour or math.inf for offer in serving)
    close = [offer for offer in serving if (offer.usd_per_hour or math.inf) <= CLOSE_PRICE * least_usd]
    return min(close, key=_simplicity)


def _simplicity(offer: Offer) -> tuple[float, ...]:
    return offer.count * offer.workers, bool(offer.pool.excluded), offer.count, offer.usd_per_hour or math.inf


def _miss(offer: Offer) -> tuple[float, ...]:
    verdict = ("fits", "tight", "no_fit").index(offer.plan.verdict)
    speed = offer.speed
    if offer.holds_load and speed:
        return 0, speed.token_ms
    return 1, verdict, -(offer.output_tokens_per_s or 0), len(offer.pool.excluded), -offer.count


def default_load(setup: Setup) -> Load:
    """The usual load is scaled down for a model, or a MAX_MODEL_LEN, that is shorter."""
    usual = Load()
    share = min(1, (longest_request(setup) or usual.tokens) / usual.tokens)
    return Load(1, max(1, int(usual.input_tokens * share)), max(1, int(usual.output_tokens * share)))


def longest_request(setup: Setup) -> int | None:
    asked: int = setup.options.get("max_model_len", AUTO_CONTEXT)
    return setup.metadata.checkpoint.context_limit if asked == AUTO_CONTEXT else asked
