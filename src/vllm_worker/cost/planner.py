"""From a model, a request and the market to the endpoint that a person would choose."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_worker.config.flags import AUTO, AUTO_CONTEXT, Options
from vllm_worker.cost import ranking
from vllm_worker.cost.bill import Traffic
from vllm_worker.cost.market import Market, too_many_gpus
from vllm_worker.cost.offer import Offer, longest_request
from vllm_worker.cost.planned_model import PlannedModel
from vllm_worker.cost.request import PlanRequest
from vllm_worker.cost.speed import Load
from vllm_worker.failures import Code, Failure, invalid_request
from vllm_worker.fit.advice import advised_plan
from vllm_worker.fit.case import Case, Parallel
from vllm_worker.fit.hardware import GPU_COUNTS, Pool
from vllm_worker.fit.parser_choice import options_with_parsers
from vllm_worker.fit.variants import task_of
from vllm_worker.fit.verdict import make_plan

_MAX_WORKERS_FOR_BULK = 100


@dataclass(frozen=True)
class Recommendation:
    offers: list[Offer]  # one for each of the endpoint's pools, the first choice first

    @property
    def first(self) -> Offer:
        return self.offers[0]

    @property
    def context(self) -> int:
        """The one that all its cards hold. It is 0 where that is left to vLLM."""
        context = min(offer.context for offer in self.offers)
        return context if task_of(self.first.case) == "text" and context >= self.first.load.tokens else 0

    @property
    def further_options(self) -> Options:
        """What a bare worker would lack, or would choose by its card."""
        case = self.first.case
        if task_of(case) != "text":
            return {}
        lacking = [name for name in ("tool_call_parser", "reasoning_parser") if name not in case.options]
        found = options_with_parsers(case.with_options(dict.fromkeys(lacking, AUTO)))
        options: Options = {name: AUTO for name in lacking if name in found}  # a name would outlive its model
        if case.options.get("enable_auto_tool_choice") is False:
            options.pop("tool_call_parser", None)
        if self.context and case.options.get("max_model_len", AUTO_CONTEXT) == AUTO_CONTEXT:
            options["max_model_len"] = self.context
        return options


@dataclass(frozen=True)
class Planner:
    model: PlannedModel
    request: PlanRequest
    market: Market

    @cached_property
    def named_pool(self) -> Pool | None:
        pool = self.market.named(self.request.gpu)
        count = self.request.gpu.count or 1
        if pool and pool.id and count > pool.most_gpus:
            raise too_many_gpus(pool)
        return pool and self._as_deployed(pool)

    @cached_property
    def pools(self) -> list[Pool]:
        return [self._as_deployed(pool) for pool in self.market.pools]

    def _as_deployed(self, pool: Pool) -> Pool:
        """A slice has a share of its host's cores too, and takes minutes to start."""
        return pool if self.request.scaling.active_workers else pool.without_slices()

    @cached_property
    def case(self) -> Case:
        pool = self.named_pool or self.market.pools[0]
        count = self.request.gpu.count or Parallel.of(self.model.deployment.options).gpus
        case = self.model.case_on(pool.hardware(count))
        is_in_a_pool = not self.request.gpu.memory_gib
        return replace(case, is_serverless=is_in_a_pool, never_stops=bool(self.request.scaling.active_workers))

    @cached_property
    def load(self) -> Load:
        demand = self.request.demand
        usual = default_load(self.case)
        writes_text = task_of(self.case) == "text"
        load = Load(
            users=demand.users or usual.users,
            input_tokens=demand.input_tokens or usual.input_tokens,
            output_tokens=(demand.output_tokens or usual.output_tokens) if writes_text else 0,
            least_tokens_per_s=demand.min_tokens_per_s or 0,
            cached_tokens=demand.cached_tokens or 0,
            max_first_token_s=demand.max_first_token_s or 0,
            has_affinity=self.model.deployment.settings.worker_mode == "http",
        )
        if load.cached_tokens > load.input_tokens:
            message = f"--cached-tokens is a part of the prompt, which has only {load.input_tokens:,} tokens."
            raise invalid_request(message, "Give the whole prompt's length with --input-tokens.")
        return load

    @cached_property
    def traffic(self) -> Traffic | None:
        demand = self.request.demand
        if demand.requests_per_day:
            return Traffic(demand.requests_per_day, demand.hours_per_day or 24)
        if demand.hours_per_day:
            raise invalid_request("--hours-per-day says when the day's requests come.", "Add --requests-per-day.")
        return None

    def offers(self, case: Case) -> list[Offer]:
        """Returns the best one of each pool. Only traffic that the usual number of workers cannot carry gets more."""
        offers = self._offers(case, self.request.max_workers or ranking.USUAL_MAX_WORKERS)
        if self.traffic and not self.request.max_workers and not any(offer.holds_load for offer in offers):
            return self._offers(case, _MAX_WORKERS_FOR_BULK)
        return offers

    def _offers(self, case: Case, max_workers: int) -> list[Offer]:
        if self.named_pool:
            one = replace(self._one_worker(case, self.named_pool), plan=advised_plan(case))
            return [ranking.with_enough_workers(one, max_workers) if self.traffic else one]

        one = self._one_worker(case, self.market.pools[0])
        gpus = self.case.hardware.count
        counts = (gpus,) if self.request.gpu.count or gpus > 1 else GPU_COUNTS
        offers = []
        for pool in self.pools:
            allowed = [count for count in counts if count <= pool.most_gpus]
            # With no load stated, callers take the pool's id as the whole answer.
            pools = ranking.narrowings(pool) if self.request.demand.is_stated else [pool]
            if allowed:
                offers.append(ranking.best_on(pools, one, allowed, max_workers))
        if not offers:
            raise too_many_gpus(max(self.pools, key=lambda pool: pool.most_gpus))
        return offers

    def offers_on(self, pools: Iterable[Pool], gpus: int) -> list[Offer]:
        """Plans as an endpoint's workers would, with the variables as they are."""
        offers = [self._one_worker(replace(self.case, hardware=pool.hardware(gpus)), pool) for pool in pools]
        return [self._staffed(offer) for offer in offers]

    def _one_worker(self, case: Case, pool: Pool) -> Offer:
        return Offer(case, make_plan(case), pool, self.load, traffic=self.traffic, asked_scaling=self.request.scaling)

    def _staffed(self, offer: Offer) -> Offer:
        if offer.workers > 1:
            return offer
        return ranking.with_enough_workers(offer, self.request.max_workers or ranking.USUAL_MAX_WORKERS)

    def best(self, case: Case) -> Offer:
        return ranking.best_of(self.offers(case))

    def around(self, best: Offer) -> Recommendation:
        """A named GPU gets the workers that its load needs, and no other pool."""
        if self.named_pool:
            return Recommendation([self._staffed(best)])
        return Recommendation([best, *ranking.further_offers(best, self.pools)])

    def recommendation(self) -> Recommendation:
        """Returns what to deploy. Raises Failure if there is nothing to recommend."""
        if not (self.model.is_readable or self.named_pool):
            name = self.model.deployment.model.name
            message = f"{name} cannot be read from this machine, so no GPU can be chosen for it."
            raise invalid_request(message, "Name one with --gpu. Running fit on a copy of its config.json shows which.")
        offer = self.best(self.case)
        if offer.plan.failure:
            raise offer.plan.failure
        if not offer.pool.id:
            fix = "Name a pool with --gpu, or pass --live-prices to read the pools from RunPod."
            raise invalid_request(f"No pool is known for {offer.case.hardware.name}.", fix)
        if self.too_long:
            raise Failure(Code.CONTEXT_DOES_NOT_FIT, self.too_long, "Lower --input-tokens or --output-tokens.")
        if not (offer.serves or self.named_pool):
            fix = "Ask for less, raise --max-workers, or take the nearest with --gpu and --gpus."
            raise invalid_request(f"{self.nothing_serves} The nearest is {offer.name}.", fix)
        return self.around(offer)

    @property
    def nothing_serves(self) -> str:
        limit = f" within --max-workers {self.request.max_workers}" if self.request.max_workers else ""
        return f"No pool serves this load well{limit}."

    @property
    def too_long(self) -> str | None:
        limit = longest_request(self.case)
        if not limit or self.load.tokens <= limit:
            return None
        return f"A request of {self.load.tokens:,} tokens would be refused: the context ends at {limit:,}."


def default_load(case: Case) -> Load:
    """The usual load is scaled down for a model, or a MAX_MODEL_LEN, that is shorter."""
    usual = Load()
    longest_tokens = longest_request(case) or usual.tokens
    if task_of(case) != "text":
        return Load(1, min(usual.input_tokens, longest_tokens), 0)
    share = min(1, longest_tokens / usual.tokens)
    return Load(1, max(1, int(usual.input_tokens * share)), max(1, int(usual.output_tokens * share)))
