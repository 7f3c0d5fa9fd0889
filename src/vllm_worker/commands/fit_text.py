"""`fit`'s answer for a terminal: one screen, or with --verbose all that it rests on."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding

from vllm_worker.commands import fit_tables, offer_text
from vllm_worker.commands.endpoint_text import settings_table
from vllm_worker.config.flags import as_variables
from vllm_worker.cost.alternatives import cheaper_by_the_token, draft_head_hint
from vllm_worker.cost.answer import Answer
from vllm_worker.cost.offer import READING_FIRST_TOKEN_S, READING_TOKENS_PER_S, Offer
from vllm_worker.cost.planner import Recommendation
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.fit import report
from vllm_worker.fit.variants import task_of

_MAX_ALTERNATIVES = 3  # on the one screen


def lines(answer: Answer, endpoint: Endpoint | None, *, is_verbose: bool) -> Iterator[RenderableType]:
    planner = answer.planner
    best = answer.best
    if planner.named_pool:
        yield report.headline(best.case, best.plan)
    else:
        yield f"{planner.model.metadata.checkpoint.name} for {offer_text.load_line(best)}"
    if is_verbose:
        yield from _memory(best) if planner.named_pool else _pools(answer)
    yield ""
    yield from _refusal(best) if best.plan.failure else _headline(answer)
    yield from filter(None, (planner.too_long, *planner.model.notes))
    if is_verbose and not best.plan.failure:
        yield from _reasons(answer)
    if endpoint:
        yield "\nIn RunPod's console, or by `vllm-worker deploy`:"
        yield settings_table(endpoint, is_brief=not is_verbose)

    alternatives = list(_alternatives(answer))
    if alternatives:
        yield (
            "\nThese would work:" if best.plan.failure else "\nAlternatives, of which the quantized cost some accuracy:"
        )
        yield from alternatives if is_verbose else alternatives[:_MAX_ALTERNATIVES]
    yield f"\n{planner.market.note}{'' if is_verbose else ' --verbose shows the rest.'}"


def _refusal(offer: Offer) -> Iterator[str]:
    failure = offer.plan.failure
    assert failure
    ways = failure.cause.ways_out or (failure.fix,)
    yield f"{failure.code}: {failure.message}"
    yield from (f"  - {way}" for way in ways)


def _headline(answer: Answer) -> Iterator[str]:
    planner = answer.planner
    offer = answer.recommendation.first if answer.recommendation else answer.best
    if planner.named_pool:
        yield f"For {offer_text.load_line(offer)}: {offer_text.summary(offer)}"
    elif offer.serves:
        yield f"Use {offer_text.summary(offer, offer.short_name)}"
    else:
        yield f"{planner.nothing_serves} The nearest is {offer_text.summary(offer)}"
    yield from offer_text.wait_lines(offer, is_queue=planner.model.deployment.settings.worker_mode == "queue")
    yield from filter(None, [offer_text.no_wait_line(offer)])
    yield from offer_text.rate_lines(offer)
    yield from offer_text.shortfalls(offer)
    if offer.serves and not offer.is_good:
        yield "That is slower than a person reads."
    yield from _context(answer.recommendation or Recommendation([offer]))
    if answer.recommendation and not planner.named_pool:
        yield _cards(answer.recommendation)
    if offer.plan.verdict == "tight":
        yield from offer.plan.notes


def _context(recommendation: Recommendation) -> Iterator[str]:
    first = recommendation.first
    context = recommendation.context if task_of(first.case) == "text" else first.context
    if context:
        yield f"Context: {context:,} tokens, on every card."
    elif first.plan.max_model_len:
        yield f"Context: about {first.plan.max_model_len:,} tokens, as vLLM will measure it."


def _cards(recommendation: Recommendation) -> str:
    def of(offer: Offer) -> str:
        names = ", ".join(card.name for card in offer.pool.cards if offer.count == 1 or not card.is_slice)
        stock = ", none free just now" if offer.pool.is_sold_out else ""
        return f"{names} (${offer.pool.usd_per_hour(offer.count):.2f} an hour{stock})"

    first, *further = map(of, recommendation.offers)
    return f"Cards: {first}. If none is free: {'; '.join(further)}." if further else f"Cards: {first}."


def _alternatives(answer: Answer) -> Iterator[RenderableType]:
    for other in (*answer.copies, *answer.alternatives):
        caveat = " (no images)" if "language_model_only" in other.settings else ""
        yield _in_brief(as_variables(other.settings) + caveat, other.offer)
    thrifty = cheaper_by_the_token(answer.offers, answer.best)
    if thrifty:
        yield _in_brief(f"If kept busy, ${thrifty.usd_per_million_output_tokens:.2f} a million tokens", thrifty)


def _in_brief(label: str, offer: Offer) -> RenderableType:
    figures = [offer.short_name]
    if offer.month:
        figures.append(f"${offer.month.usd:,.0f} a month")
    elif offer.usd_per_hour:
        figures.append(f"${offer.usd_per_hour:.2f} an hour")
    if offer.speed:
        figures.append(f"{offer.speed.user_tokens_per_s:.0f} tokens/s")
    if offer.context:
        figures.append(f"context {offer.context:,}")
    return Padding.indent(f"{label}: {', '.join(figures)}", 2)


def _memory(offer: Offer) -> Iterator[str]:
    yield from ("", report.bar(offer.plan, offer.case.hardware.total_bytes), report.LEGEND, "")
    yield from report.table(offer.plan)
    if offer.requests_held and task_of(offer.case) == "text":
        yield f"The cache holds {offer.requests_held:,} such requests."


def _pools(answer: Answer) -> Iterator[RenderableType]:
    yield from ("", fit_tables.pools_table(answer.offers, answer.best))
    if any(offer.pool.excluded for offer in answer.offers):
        yield "\n* leaves out the pool's weaker cards."


def _reasons(answer: Answer) -> Iterator[RenderableType]:
    best = answer.best
    yield ""
    yield from offer_text.estimate_lines(best)
    if best.is_good and best.speed and not (best.load.least_tokens_per_s or answer.planner.named_pool):
        yield (
            f"It lets a person read along ({READING_TOKENS_PER_S} tokens/s, the first within "
            f"{READING_FIRST_TOKEN_S} s). If nobody waits, --min-tokens-per-s 1 may find a cheaper one."
        )
    yield from report.start_lines(best.case, best.plan)
    yield from filter(None, [draft_head_hint(best)])
    yield from fit_tables.month_lines(best)
