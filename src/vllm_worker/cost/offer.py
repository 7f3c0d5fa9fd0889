"""One way to serve a load: workers of one kind, with their speed, their scaling and their price."""

import bisect
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import get_args

from vllm_worker.config.flags import AUTO_CONTEXT
from vllm_worker.cost import bill
from vllm_worker.cost.speed import Load, Speed, estimate_input_ms, estimate_speed, requests_at_once, requests_held
from vllm_worker.fit.advice import is_comfortable
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import Pool
from vllm_worker.fit.start_mode import choose_start
from vllm_worker.fit.variants import task_of
from vllm_worker.fit.verdict import Plan, sure_context

READING_TOKENS_PER_S = 15
READING_FIRST_TOKEN_S = 10
UNESTIMATED_REQUEST_S = 1  # the bill's guess for speech, and for a card whose rates are not known
_SLOWEST_FIRST_TOKEN_S = 60  # clients and proxies begin to give up


@dataclass(frozen=True)
class Offer:
    """Its workers share the load evenly."""

    case: Case
    plan: Plan
    pool: Pool
    load: Load
    workers: int = 1
    traffic: bill.Traffic | None = None
    asked_scaling: bill.Scaling = field(default_factory=bill.Scaling)

    @property
    def count(self) -> int:
        return self.case.hardware.count

    @property
    def short_name(self) -> str:
        gpus = f"{self.count} x {self.pool.id or self.case.hardware.name}"
        return gpus if self.workers == 1 else f"{self.workers} workers of {gpus}"

    @property
    def name(self) -> str:
        left_out = ", ".join(card.name for card in self.pool.excluded)
        return f"{self.short_name} without {left_out}" if left_out else self.short_name

    @property
    def hits_the_cache(self) -> bool:
        """A queue gives a caller's next request to any of its workers."""
        return self.workers == 1 or self.load.has_affinity

    @cached_property
    def share(self) -> Load:
        """The load of one worker."""
        return self._load_of(max(math.ceil(self.load.users / self.workers), self._under_way(self.workers)))

    @cached_property
    def speed(self) -> Speed | None:
        return estimate_speed(self.case, self.plan, self.share)

    @cached_property
    def input_ms(self) -> float | None:
        return estimate_input_ms(self.case, self.plan, self.load.input_tokens)

    @property
    def inputs_per_s(self) -> float | None:
        """Of an embedder or a reranker, over all its workers."""
        return self.input_ms and 1000 * self.workers / self.input_ms

    @cached_property
    def context(self) -> int:
        """What each card of the pool surely holds, or the user's own. It is 0 where that is not known."""
        asked: int = self.case.options.get("max_model_len", AUTO_CONTEXT)
        return sure_context(self.case, self.plan) if asked == AUTO_CONTEXT else asked

    @property
    def requests_held(self) -> int | None:
        held = requests_held(self.plan, self.load)
        return held and held * self.workers

    @property
    def output_tokens_per_s(self) -> float | None:
        speed = self.speed
        if speed is None:
            return None
        users = self.workers * self.share.users if self.traffic else self.load.users
        return speed.output_tokens_per_s * users / self.share.users

    @property
    def usd_per_hour(self) -> float | None:
        return self.pool.usd_per_hour(self.count * self.workers)

    @property
    def usd_per_million_output_tokens(self) -> float | None:
        return self._usd_per_million(self.output_tokens_per_s)

    @property
    def usd_per_million_input_tokens(self) -> float | None:
        return self._usd_per_million(self.inputs_per_s and self.inputs_per_s * self.load.input_tokens)

    def _usd_per_million(self, tokens_per_s: float | None) -> float | None:
        if not (self.usd_per_hour and tokens_per_s):
            return None
        return self.usd_per_hour / 3600 / tokens_per_s * 1e6

    @cached_property
    def holds_load(self) -> bool:
        if not is_comfortable(self.plan, self.case) or self.requests_held == 0:
            return False
        longest_tokens = min(self.load.tokens, longest_request(self.case) or self.load.tokens)
        if task_of(self.case) == "text" and 0 < self.context < longest_tokens:
            return False
        return self.share.users <= requests_at_once(self.case, self.plan, self.load)

    @property
    def is_fast_enough(self) -> bool:
        longest_wait_s = self.load.max_first_token_s or _SLOWEST_FIRST_TOKEN_S
        speed = self.speed
        if speed is None:
            return self.input_ms is None or self._request_s(self.share.users) <= longest_wait_s
        return speed.user_tokens_per_s >= self.load.least_tokens_per_s and speed.first_token_ms <= 1000 * longest_wait_s

    @property
    def serves(self) -> bool:
        return self.holds_load and self.is_fast_enough

    @property
    def is_good(self) -> bool:
        """Says whether it serves, and, as far as no limit was given, whether a person can read along."""
        speed = self.speed
        if speed is None or self.load.least_tokens_per_s:
            return self.serves
        begins_soon = speed.first_token_ms <= 1000 * (self.load.max_first_token_s or READING_FIRST_TOKEN_S)
        return self.serves and begins_soon and round(speed.user_tokens_per_s) >= READING_TOKENS_PER_S

    @cached_property
    def deployed(self) -> bill.Deployed:
        """The users are the peak. The bill counts only the workers that the mean traffic needs."""
        busy = 1 + bisect.bisect(range(1, self.workers), False, key=lambda n: self._under_way(n) <= self.share.users)
        return bill.Deployed(
            workers=busy,
            usd_per_hour=self.pool.usd_per_hour(self.count) or 0,
            request_s=self._request_s(self._under_way(busy)),
            model_gb=self.case.metadata.stored_bytes / 1e9,
            compiles=choose_start(self.case, self.plan.options).compiles,
            warm_up_s=bill.warm_up_s(self.case),
            has_slow_cards=self.pool_starts_slowly,
        )

    @property
    def pool_starts_slowly(self) -> bool:
        return all(card.starts_slowly for card in self.pool.cards)

    @property
    def usd_for_nobody_to_wait(self) -> float | None:
        """A month's, with all its workers active."""
        return self.usd_per_hour and bill.active_month_usd(self.usd_per_hour)

    @property
    def start_s(self) -> float:
        return self.deployed.start_s(self.asked_scaling.source)

    @cached_property
    def scaling(self) -> bill.Scaling:
        if self.traffic is None:
            return bill.scaling_for_any_traffic(self.asked_scaling, self.start_s)
        return bill.scaling_for(self.traffic, self.asked_scaling, self.deployed, self.load.max_first_token_s)

    @cached_property
    def month(self) -> bill.Month | None:
        if self.plan.failure or not (self.traffic and self.usd_per_hour):
            return None
        return bill.month(self.traffic, self.scaling, self.deployed)

    def other_months(self) -> dict[bill.Scaling, bill.Month]:
        """Returns the bill as it is recommended, and then with one thing changed at a time."""
        if not (self.traffic and self.month):
            return {}
        to_zero = replace(self.scaling, active_workers=0)
        scalings = [
            self.scaling,
            *(replace(to_zero, idle_timeout_s=seconds) for seconds in (5, 60, 600)),
            replace(self.scaling, active_workers=self.scaling.active_workers or 1),
            *(replace(to_zero, source=source) for source in get_args(bill.Source)),
        ]
        return {scaling: bill.month(self.traffic, scaling, self.deployed) for scaling in scalings}

    @property
    def price(self) -> float:
        """What offers are ranked by: the month's bill with its waits if the traffic is known, else an hour's."""
        if self.month:
            return self.month.weighed_usd
        return self.usd_per_hour or math.inf

    def _load_of(self, users: int) -> Load:
        return replace(self.load, users=users, cached_tokens=self.load.cached_tokens if self.hits_the_cache else 0)

    def _under_way(self, workers: int) -> int:
        """Returns how many requests each of so many workers must run at once to keep up with the traffic."""
        if self.traffic is None or self.plan.failure:
            return 1
        requests_per_s = self.traffic.requests_per_s / workers
        most = requests_at_once(self.case, self.plan, self.load)

        def keeps_up(batch: int) -> bool:
            return batch >= requests_per_s * self._request_s(batch)

        if not keeps_up(most):
            return most + 1
        if keeps_up(1):
            return 1
        return 1 + bisect.bisect(range(1, most + 1), False, key=keeps_up)

    def _request_s(self, batch: int) -> float:
        if self.input_ms:
            return batch * self.input_ms / 1000
        speed = estimate_speed(self.case, self.plan, self._load_of(batch))
        if speed is None:
            return UNESTIMATED_REQUEST_S
        return (speed.first_token_ms + speed.token_ms * (self.load.output_tokens - 1)) / 1000


def longest_request(case: Case) -> int | None:
    asked: int = case.options.get("max_model_len", AUTO_CONTEXT)
    return case.metadata.checkpoint.context_limit if asked == AUTO_CONTEXT else asked
