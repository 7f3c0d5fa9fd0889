"""What each pool would cost for a load, and which to take."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vllm_worker.config.flags import AUTO_CONTEXT
from vllm_worker.plan.hardware import GPU_COUNTS, POOLS, Pool
from vllm_worker.plan.setup import Case
from vllm_worker.plan.speed import Load, Speed, estimate_speed, requests_at_once, requests_held
from vllm_worker.plan.verdict import Plan, make_plan

_MOST_WORKERS = 8  # an account may have only a few
_USEFUL_CONTEXT = 8192  # a pool is recommended only if it holds this much, or all that the model has
_ROOM_FOR_THE_UNKNOWN = 0.2
_CLOSE_PRICE = 1.1
_SLOWEST_FIRST_TOKEN_MS = 60_000  # clients and proxies begin to give up


@dataclass(frozen=True)
class Offer:
    """Workers of one kind, which share a load evenly."""

    case: Case
    plan: Plan
    pool: Pool
    load: Load
    workers: int = 1

    @property
    def count(self) -> int:
        return self.case.hardware.count

    @property
    def name(self) -> str:
        left_out = ", ".join(card.name for card in self.pool.excluded)
        gpus = f"{self.count} x {self.pool.id or self.case.hardware.name}{f' without {left_out}' if left_out else ''}"
        return gpus if self.workers == 1 else f"{self.workers} workers of {gpus}"

    @property
    def share(self) -> Load:
        load = self.load
        return Load(math.ceil(load.users / self.workers), load.input_tokens, load.output_tokens)

    @property
    def speed(self) -> Speed | None:
        return estimate_speed(self.case, self.plan, self.share)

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
        price, rate = self.usd_per_hour, self.output_tokens_per_s
        return price / 3600 / rate * 1e6 if price and rate else None

    @property
    def holds_load(self) -> bool:
        has_room = self.share.users <= requests_at_once(self.case, self.plan, self.load)
        return is_comfortable(self.plan, self.case) and self.requests_held != 0 and has_room

    @property
    def is_fast_enough(self) -> bool:
        speed = self.speed
        if speed is None:
            return True
        return 1000 / speed.token_ms >= self.load.least_tokens_per_s and speed.first_token_ms < _SLOWEST_FIRST_TOKEN_MS

    @property
    def serves(self) -> bool:
        return self.holds_load and self.is_fast_enough


def is_comfortable(plan: Plan, case: Case) -> bool:
    wanted = min(_USEFUL_CONTEXT, case.metadata.checkpoint.context_limit or 0)
    if not plan.knows_cache:
        return plan.failure is None and plan.budget.spare_bytes > _ROOM_FOR_THE_UNKNOWN * plan.budget.allowed_bytes
    return plan.verdict == "fits" and (plan.options["max_model_len"] != AUTO_CONTEXT or plan.max_model_len >= wanted)


def with_enough_workers(one: Offer) -> Offer:
    """The fewest that serve the load, else the fewest that hold it, else one."""
    counts = range(1, min(one.load.users, _MOST_WORKERS) + 1)
    offers = [Offer(one.case, one.plan, one.pool, one.load, workers) for workers in counts]
    holding = [offer for offer in offers if offer.holds_load]
    return next((offer for offer in holding if offer.is_fast_enough), holding[0] if holding else one)


def offer_of(case: Case, pool: Pool, load: Load, counts: Sequence[int] = GPU_COUNTS) -> Offer:
    """The best that this pool can do. Cards are excluded only where that saves money, as it makes workers scarcer."""
    offers = []
    # With no load stated, callers take the pool's id as the whole answer.
    for narrowed in [pool] if load == default_load(case) else _narrowings(pool):
        for count in counts:
            there = case.on(narrowed.hardware(count))
            offers.append(with_enough_workers(Offer(there, make_plan(there), narrowed, load)))
            if offers[-1].serves and offers[-1].workers == 1:
                break
    return best_of(offers)


def _narrowings(pool: Pool) -> Iterator[Pool]:
    """The whole pool, then without its smallest cards, then without its slowest."""
    worst = pool.hardware()
    larger = [card for card in pool.cards if card.usable_gib > 1.05 * min(each.usable_gib for each in pool.cards)]
    slowest_gb_s = worst.rates.memory_gb_s if worst.rates else 0
    faster = [card for card in pool.cards if card.rates and card.rates.memory_gb_s > 1.4 * slowest_gb_s]
    yield from dict.fromkeys(pool.only(cards) for cards in (pool.cards, larger, faster) if cards)


def best_of(offers: Iterable[Offer]) -> Offer:
    """The cheapest that serves, or at a close price one with fewer GPUs. Where none serves, the nearest miss."""
    offers = list(offers)
    serving = [offer for offer in offers if offer.serves]
    if not serving:
        return min(offers, key=_miss)
    least_usd = min(offer.usd_per_hour or math.inf for offer in serving)
    close = [offer for offer in serving if (offer.usd_per_hour or math.inf) <= _CLOSE_PRICE * least_usd]
    return min(close, key=_simplicity)


def _simplicity(offer: Offer) -> tuple[float, ...]:
    return offer.count * offer.workers, bool(offer.pool.excluded), offer.count, offer.usd_per_hour or math.inf


def _miss(offer: Offer) -> tuple[float, ...]:
    verdict, speed = ("fits", "tight", "no_fit").index(offer.plan.verdict), offer.speed
    if offer.holds_load and speed:
        return 0, speed.token_ms
    return 1, verdict, -(offer.output_tokens_per_s or 0), len(offer.pool.excluded), -offer.count


def default_load(case: Case) -> Load:
    """Scaled down for a model, or a MAX_MODEL_LEN, that is shorter."""
    usual = Load()
    share = min(1, (longest_request(case) or usual.tokens) / usual.tokens)
    return Load(1, max(1, int(usual.input_tokens * share)), max(1, int(usual.output_tokens * share)))


def longest_request(case: Case) -> int | None:
    asked: int = case.options.get("max_model_len", AUTO_CONTEXT)
    return case.metadata.checkpoint.context_limit if asked == AUTO_CONTEXT else asked


def cheapest_pool(case: Case, counts: Sequence[int] = GPU_COUNTS, more_than_bytes: int = 0) -> Offer | None:
    """For one request at a time."""
    larger = {pool: [n for n in counts if n * pool.hardware().total_bytes > 1.1 * more_than_bytes] for pool in POOLS}
    offers = [offer_of(case, pool, default_load(case), larger[pool]) for pool in POOLS if larger[pool]]
    return best_of(offers) if any(offer.serves for offer in offers) else None
