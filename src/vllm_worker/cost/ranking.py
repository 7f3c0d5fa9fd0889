"""What each pool would cost for a load, and which to take."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_worker.config.flags import AUTO_CONTEXT
from vllm_worker.cost import bill
from vllm_worker.cost.speed import Load, Speed, estimate_speed, requests_at_once, requests_held
from vllm_worker.plan.advice import CLOSE_PRICE, is_comfortable
from vllm_worker.plan.hardware import GPU_COUNTS, Pool
from vllm_worker.plan.setup import Setup
from vllm_worker.plan.start_mode import choose_start
from vllm_worker.plan.variants import task_of
from vllm_worker.plan.verdict import Plan, make_plan

READING_TOKENS_PER_S = 15
READING_FIRST_TOKEN_S = 10
UNESTIMATED_REQUEST_S = 1  # the bill's guess for embeddings, scores and speech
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
    usage: bill.Usage | None = None

    @property
    def count(self) -> int:
        return self.setup.hardware.count

    @property
    def name(self) -> str:
        left_out = ", ".join(card.name for card in self.pool.excluded)
        gpus = f"{self.count} x {self.pool.id or self.setup.hardware.name}{f' without {left_out}' if left_out else ''}"
        return gpus if self.workers == 1 else f"{self.workers} workers of {gpus}"

    @cached_property
    def share(self) -> Load:
        """The load of one worker."""
        users = max(math.ceil(self.load.users / self.workers), self._under_way(self.workers))
        return replace(self.load, users=users)

    @cached_property
    def speed(self) -> Speed | None:
        return estimate_speed(self.setup, self.plan, self.share)

    @property
    def requests_held(self) -> int | None:
        held = requests_held(self.plan, self.load)
        return held and held * self.workers

    @property
    def output_tokens_per_s(self) -> float | None:
        speed = self.speed
        if speed is None:
            return None
        users = self.workers * self.share.users if self.usage else self.load.users
        return speed.output_tokens_per_s * users / self.share.users

    @property
    def usd_per_hour(self) -> float | None:
        return self.pool.usd_per_hour(self.count * self.workers)

    @property
    def usd_per_million_output_tokens(self) -> float | None:
        price = self.usd_per_hour
        rate = self.output_tokens_per_s
        return price / 3600 / rate * 1e6 if price and rate else None

    @cached_property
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

    @property
    def is_good(self) -> bool:
        """Says whether it serves, and, where no floor was given, whether a person can read along."""
        speed = self.speed
        if speed is None or self.load.least_tokens_per_s:
            return self.serves
        begins_soon = speed.first_token_ms <= 1000 * READING_FIRST_TOKEN_S
        return self.serves and begins_soon and round(1000 / speed.token_ms) >= READING_TOKENS_PER_S

    @property
    def model_gb(self) -> float:
        metadata = self.setup.metadata
        return sum(checkpoint.stored_bytes for checkpoint in (metadata.checkpoint, metadata.draft) if checkpoint) / 1e9

    @cached_property
    def deployed(self) -> bill.Deployed | None:
        """The users are the peak. The bill counts only the workers that the mean traffic needs."""
        usd_per_hour = self.pool.usd_per_hour(self.count)
        if self.plan.failure or not (self.usage and usd_per_hour):
            return None
        busy = next((n for n in range(1, self.workers) if self._under_way(n) <= self.share.users), self.workers)
        request_s = self._request_s(self._under_way(busy))
        compiles = choose_start(self.setup, self.plan.options).compiles
        return bill.Deployed(busy, usd_per_hour, request_s, self.model_gb, compiles, bill.warm_up_s(self.setup))

    @property
    def month(self) -> bill.Month | None:
        return bill.month(self.usage, self.deployed) if self.usage and self.deployed else None

    @property
    def price(self) -> float:
        """What offers are ranked by: the month's bill if the traffic is known, else an hour's."""
        return self.month.usd if self.month else self.usd_per_hour or math.inf

    def _under_way(self, workers: int) -> int:
        """Returns how many requests each of so many workers must run at once to keep up with the traffic."""
        if self.usage is None or self.plan.failure:
            return 1
        requests_per_s = self.usage.requests_per_day / bill.DAY_S / workers
        most = requests_at_once(self.setup, self.plan, self.load)

        def keeps_up(batch: int) -> bool:
            return batch >= requests_per_s * self._request_s(batch)

        if not keeps_up(most):
            return most + 1
        return 1 if keeps_up(1) else 1 + bisect.bisect(range(1, most + 1), False, key=keeps_up)

    def _request_s(self, batch: int) -> float:
        speed = estimate_speed(self.setup, self.plan, replace(self.load, users=batch))
        if speed is None:
            return UNESTIMATED_REQUEST_S
        return (speed.first_token_ms + speed.token_ms * (self.load.output_tokens - 1)) / 1000


def with_enough_workers(one: Offer) -> Offer:
    """Takes the fewest that serve the load well, else that serve it, else that hold it, else one."""
    if not replace(one, workers=_MOST_WORKERS).holds_load:
        return one
    holding = []
    for workers in range(1, _MOST_WORKERS + 1):
        offer = replace(one, workers=workers)
        if offer.is_good:
            return offer
        if offer.holds_load:
            holding.append(offer)
        if offer.share.users == 1:
            break
    return next((offer for offer in holding if offer.is_fast_enough), holding[0] if holding else one)


def offer_of(
    setup: Setup, pool: Pool, load: Load, counts: Sequence[int] = GPU_COUNTS, usage: bill.Usage | None = None
) -> Offer:
    """Finds the pool's best offer. Cards are excluded only where that saves money, as it makes workers scarcer."""
    offers = []
    # With no load stated, callers take the pool's id as the whole answer.
    narrowings = [pool] if load == default_load(setup) and not usage else list(_narrowings(pool))
    for narrowed in narrowings:
        for count in counts:
            there = setup.on(narrowed.hardware(count))
            offers.append(with_enough_workers(Offer(there, make_plan(there), narrowed, load, usage=usage)))
            if offers[-1].is_good and offers[-1].workers == 1:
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
    """Takes the cheapest good one, or at a close price one with fewer GPUs. If none serves, the nearest will do."""
    offers = list(offers)
    serving = [offer for offer in offers if offer.is_good] or [offer for offer in offers if offer.serves]
    if not serving:
        return min(offers, key=_miss)
    least_usd = min(offer.price for offer in serving)
    return min((offer for offer in serving if offer.price <= CLOSE_PRICE * least_usd), key=_simplicity)


def _simplicity(offer: Offer) -> tuple[float, ...]:
    return offer.count * offer.workers, bool(offer.pool.excluded), offer.count, offer.price


def _miss(offer: Offer) -> tuple[float, ...]:
    verdict = ("fits", "tight", "no_fit").index(offer.plan.verdict)
    speed = offer.speed
    if offer.holds_load and speed:
        return 0, speed.token_ms
    return 1, verdict, -(offer.output_tokens_per_s or 0), len(offer.pool.excluded), -offer.count


def default_load(setup: Setup) -> Load:
    """The usual load is scaled down for a model, or a MAX_MODEL_LEN, that is shorter."""
    usual = Load()
    if task_of(setup) != "text":
        return Load(1, min(usual.input_tokens, longest_request(setup) or usual.input_tokens), 0)
    share = min(1, (longest_request(setup) or usual.tokens) / usual.tokens)
    return Load(1, max(1, int(usual.input_tokens * share)), max(1, int(usual.output_tokens * share)))


def longest_request(setup: Setup) -> int | None:
    asked: int = setup.options.get("max_model_len", AUTO_CONTEXT)
    return setup.metadata.checkpoint.context_limit if asked == AUTO_CONTEXT else asked
