"""The tables of `fit --verbose`: every pool, and the month's bill with each way to scale."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table

from vllm_worker.commands.screen import duration
from vllm_worker.cost import bill
from vllm_worker.cost.offer import UNESTIMATED_REQUEST_S, Offer
from vllm_worker.fit import report

_SOURCES = {"hub": "from the Hub", "cached": "as a cached model", "volume": "on a volume"}


def pools_table(offers: list[Offer], best: Offer) -> Table:
    """A column in which no pool has a figure does not apply to the model, and is left out."""
    ranked = sorted(offers, key=lambda each: (not each.is_good, not each.serves, each.price))
    rows = [_cells(offer) for offer in ranked]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    grid = _grid()
    grid.add_column("pool")
    for heading in headings:
        grid.add_column(heading, justify="right")
    grid.add_column("")
    for offer, row in zip(ranked, rows, strict=True):
        name = offer.pool.id + (" *" if offer.pool.excluded else "")
        style = "bold green" if offer is best else ""
        cells = [row[heading] or "-" for heading in headings]
        grid.add_row(name, *cells, _remark(offer, best), style=style if offer.is_good else "dim")
    return grid


def _grid() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)


def _cells(offer: Offer) -> dict[str, str]:
    speed = offer.speed
    month = offer.month if offer.serves else None
    usd_per_million = _figure(offer.usd_per_million_output_tokens, ".2f")
    return {
        "workers\nx GPUs": f"{offer.workers} x {offer.count}",
        "$/hour": _figure(offer.usd_per_hour, ".2f"),
        "$/month": f"{month.usd:,.0f}" if month else "",
        " holds": _figure(offer.requests_held, ",") if speed and not offer.traffic else "",
        "  first\ntoken": duration(speed.first_token_ms / 1000) if speed else "",
        "tokens/s\na user": f"{speed.user_tokens_per_s:.0f}" if speed else "",
        "inputs/s": _figure(offer.inputs_per_s, ",.1f"),
        "$/M\ntokens": "" if offer.traffic else usd_per_million or _figure(offer.usd_per_million_input_tokens, ".3f"),
        "start": f"{month.start_s:.0f} s" if month else "",
    }


def _figure(value: float | None, style: str) -> str:
    return format(value, style) if value else ""


def _remark(offer: Offer, best: Offer) -> str:
    if offer.serves and offer is best:
        return "< best"
    if offer.serves and offer.pool.is_sold_out:
        return "none free"
    if offer.serves:
        return "" if offer.is_good else "slow to read"
    if offer.plan.verdict != "fits":
        return report.verdict(offer.plan)
    if offer.holds_load or offer.input_ms:
        return "too slow"
    return "queues" if offer.speed and offer.speed.queue_ms else "short context"


def scaling_label(scaling: bill.Scaling) -> str:
    words = f"To zero after {scaling.idle_timeout_s} s"
    if scaling.active_workers:
        words = "1 active worker" if scaling.active_workers == 1 else f"{scaling.active_workers} active workers"
    return f"{words}, {_SOURCES[scaling.source]}"


def month_lines(offer: Offer) -> Iterator[RenderableType]:
    if not offer.month:
        return
    grid = _grid()
    grid.add_column("")
    for heading in ("$/month", "range", " start", "wait for\na start"):
        grid.add_column(heading, justify="right")
    for scaling, month in offer.other_months().items():
        usd_range = " {:,.0f} to {:,.0f}".format(*month.usd_range)
        waiting = f"{month.share_waiting_for_a_start:.0%}"
        grid.add_row(scaling_label(scaling), f"{month.usd:,.0f}", usd_range, f"{month.start_s:.0f} s", waiting)
    yield from ("", grid, "")
    fewest_hits, most_hits = bill.FLASHBOOT_HITS
    length = "" if offer.speed or offer.input_ms else f", each taking {UNESTIMATED_REQUEST_S} s"
    yield (
        f"Requests are taken to come at random{length}. The range is for FlashBoot sparing "
        f"{fewest_hits:.0%} to {most_hits:.0%} of the starts, and for a start that takes {bill.START_RANGE_FACTOR} "
        "times less or more. The first row is this endpoint; --idle-timeout, --min-workers, --cached-model and "
        "--volume change it."
    )
