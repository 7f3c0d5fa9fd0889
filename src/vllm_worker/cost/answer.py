"""All that `fit` has found for one model and one request."""

from dataclasses import dataclass

from vllm_worker.cost.alternatives import Alternative, other_settings
from vllm_worker.cost.copies import ReadRepo, working_copies
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planner import Planner, Recommendation
from vllm_worker.cost.ranking import best_of


@dataclass(frozen=True)
class Answer:
    planner: Planner
    offers: list[Offer]  # one for each pool
    best: Offer
    recommendation: Recommendation | None  # if the best one starts, in a pool that can be asked for
    alternatives: list[Alternative]
    copies: list[Alternative]


def answer_of(planner: Planner, read: ReadRepo) -> Answer:
    offers = planner.offers(planner.case)
    best = best_of(offers)
    copies = working_copies(planner, best, read)
    if best.plan.failure:
        return Answer(planner, offers, best, None, [], copies)
    recommendation = planner.around(best) if best.pool.id else None
    return Answer(planner, offers, best, recommendation, list(other_settings(planner, best)), copies)
