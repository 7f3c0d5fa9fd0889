"""Offers as JSON, and for a terminal."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from vllm_worker.cost import bill
from vllm_worker.cost.ranking import UNESTIMATED_REQUEST_S, Offer
from vllm_worker.cost.speed import RANGE_FACTOR
from vllm_worker.endpoint.settings import Endpoint, in_the_consoles_words
from vllm_worker.endpoint.variables import masked
from vllm_worker.logs import redact
from vllm_worker.plan import report
from vllm_worker.plan.variants import task_of

_WIDTH = 80
_LONGER_IDLE_TIMEOUTS_S = (60, 600)
_LONGEST_VALUE = 400  # a chat template can take pages


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(width=_WIDTH, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        for part in parts:
            console.print(redact(part) if isinstance(part, str) else part)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def to_json(offer: Offer) -> dict[str, Any]:
    where = {
        "pool": offer.pool.id or None,
        "excluded_cards": [card.runpod_id for card in offer.pool.excluded],
        "gpus": offer.count,
        "workers": offer.workers,
        "usd_per_hour": offer.usd_per_hour,
        "serves_load": offer.serves,
    }
    figures = {"requests_held": offer.requests_held, "speed": _speed_json(offer)}
    month = {"month": _month_json(offer.month)} if offer.usage else {}
    return report.to_json(offer.plan) | where | figures | month


def _month_json(month: bill.Month | None) -> dict[str, Any] | None:
    if not month:
        return None
    return {
        "usd": round(month.usd, 2),
        "usd_range": [round(usd, 2) for usd in month.usd_range],
        "start_s": round(month.start_s),
        "share_waiting_for_a_start": round(month.share_waiting_for_a_start, 3),
    }


def choices_json(offer: Offer) -> list[dict[str, Any]]:
    return [{"label": label} | vars(usage) | (_month_json(month) or {}) for label, usage, month in _choices(offer)]


def _speed_json(offer: Offer) -> dict[str, Any] | None:
    speed = offer.speed
    if not speed:
        return None
    price = offer.usd_per_million_output_tokens
    return {
        "token_ms": round(speed.token_ms, 2),
        "token_ms_range": [round(speed.token_ms / RANGE_FACTOR, 2), round(speed.token_ms * RANGE_FACTOR, 2)],
        "first_token_ms": round(speed.first_token_ms),
        "queue_ms": round(speed.queue_ms),
        "output_tokens_per_s": round(offer.output_tokens_per_s or 0, 1),
        "usd_per_million_output_tokens": price and round(price, 4),
    }


def load_line(offer: Offer) -> str:
    load = offer.load
    traffic = f"{offer.usage.requests_per_day:,} requests a day" if offer.usage else ""
    users = "1 user" if load.users == 1 else f"{load.users:,} users at once"
    who = traffic if traffic and load.users == 1 else ", ".join(filter(None, (traffic, users)))
    task = task_of(offer.setup)
    if task != "text":
        return f"{who}, with {'speech' if task == 'speech' else 'embeddings or scores'}"
    cached = f" ({load.cached_tokens:,} cached)" if load.cached_tokens else ""
    floor = f", at {load.least_tokens_per_s:g} tokens/s or more" if load.least_tokens_per_s else ""
    return f"{who}, {load.input_tokens:,} tokens in{cached} and {load.output_tokens:,} out{floor}"


def table(offers: list[Offer], best: Offer) -> Table:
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
    return {
        "workers\nx GPUs": f"{offer.workers} x {offer.count}",
        "$/hour": _figure(offer.usd_per_hour, ".2f"),
        "$/month": f"{month.usd:,.0f}" if month else "",
        " holds": _figure(offer.requests_held, ",") if speed and not offer.usage else "",
        "  first\ntoken": _duration(speed.first_token_ms) if speed else "",
        "tokens/s\na user": f"{1000 / speed.token_ms:.0f}" if speed else "",
        "$/M\ntokens": "" if offer.usage else _figure(offer.usd_per_million_output_tokens, ".2f"),
        "start": f"{month.start_s:.0f} s" if month else "",
    }


def _remark(offer: Offer, best: Offer) -> str:
    if offer.serves and offer is best:
        return "< best"
    if offer.serves:
        return "" if offer.is_good else "slow to read"
    if offer.plan.verdict != "fits":
        return report.verdict(offer.plan)
    if offer.holds_load:
        return "too slow"
    return "queues" if offer.speed and offer.speed.queue_ms else "short context"


def _figure(value: float | None, style: str) -> str:
    return format(value, style) if value else ""


def _duration(ms: float) -> str:
    if ms < 1000:
        return f"{ms / 1000:.2f} s"
    return f"{ms / 1000:.1f} s" if ms < 10_000 else f"{ms / 1000:,.0f} s"


def summary(offer: Offer) -> str:
    price = f", ${offer.usd_per_hour:.2f} an hour while busy" if offer.usd_per_hour else ""
    speed = f", about {1000 / offer.speed.token_ms:.0f} tokens/s for a user" if offer.speed else ""
    if offer.month:
        price = f", about ${offer.month.usd:,.0f} a month"
    return f"{offer.name}{price}{speed}."


def estimate_lines(offer: Offer) -> Iterator[str]:
    speed = offer.speed
    if not speed:
        return
    rate = 1000 / speed.token_ms
    price = None if offer.usage else offer.usd_per_million_output_tokens  # it takes the workers to be always busy
    yield (
        f"Estimate: {rate / RANGE_FACTOR:.0f} to {rate * RANGE_FACTOR:.0f} tokens/s for a user, "
        f"{offer.output_tokens_per_s:,.0f} in all, the first after {_duration(speed.first_token_ms)}"
        f"{f'; ${price:.2f} a million' if price else ''}."
    )
    yield "On runs that it was not fitted to, the time per token was off by 14% at the median, and 52% for one in ten."
    shape = offer.setup.metadata.checkpoint.shape
    if shape and shape.experts and offer.count > 2:
        yield "Models with experts on this many GPUs have run at as little as half the estimate."
    if offer.requests_held == 0:
        yield f"The KV cache does not hold one request of {offer.load.tokens:,} tokens."
    elif speed.queue_ms:
        yield f"Not all users are served at once: a request waits {_duration(speed.queue_ms)} in the queue."
    elif not offer.is_fast_enough:
        yield "That is too slow for this load."


def _choices(offer: Offer) -> Iterator[tuple[str, bill.Usage, bill.Month]]:
    """Yields the endpoint as it is asked for, and then with one thing changed at a time."""
    usage = offer.usage
    if not (usage and offer.deployed):
        return
    to_zero = replace(usage, active_workers=0)
    usages = [
        usage,
        *(replace(to_zero, idle_timeout_s=seconds) for seconds in (Endpoint.idle_timeout, *_LONGER_IDLE_TIMEOUTS_S)),
        replace(usage, active_workers=usage.active_workers or 1),
        replace(to_zero, source="hub"),
        replace(to_zero, source="cached"),
        replace(to_zero, source="volume"),
    ]
    sources = {"hub": "from the Hub", "cached": "as a cached model", "volume": "on a volume"}
    for each in dict.fromkeys(usages):
        active = "1 active worker" if each.active_workers == 1 else f"{each.active_workers} active workers"
        scaling = active if each.active_workers else f"To zero after {each.idle_timeout_s} s"
        yield f"{scaling}, {sources[each.source]}", each, bill.month(each, offer.deployed)


def month_lines(offer: Offer) -> Iterator[RenderableType]:
    if not offer.month:
        return
    grid = _grid()
    grid.add_column("")
    for heading in ("$/month", "range", " start", "wait for\na start"):
        grid.add_column(heading, justify="right")
    for label, _, month in _choices(offer):
        usd_range = " {:,.0f} to {:,.0f}".format(*month.usd_range)
        waiting = f"{month.share_waiting_for_a_start:.0%}"
        grid.add_row(label, f"{month.usd:,.0f}", usd_range, f"{month.start_s:.0f} s", waiting)
    yield from ("", grid, "")
    fewest_hits, most_hits = bill.FLASHBOOT_HITS
    duration = "" if offer.speed else f", each taking {UNESTIMATED_REQUEST_S} s"
    yield (
        f"Requests are taken to come at random around the clock{duration}. The range is for FlashBoot sparing "
        f"{fewest_hits:.0%} to {most_hits:.0%} of the starts, and for a start that takes {bill.START_RANGE_FACTOR} "
        "times less or more. The first row is this endpoint; --idle-timeout, --min-workers and --volume change it, "
        "and RunPod's console attaches a cached model."
    )


def settings_table(endpoint: Endpoint) -> Table:
    """Lists the settings in the words of RunPod's console."""
    variables = "\n".join(f"{name}={_shown(name, text)}" for name, text in endpoint.env.items())
    rows = in_the_consoles_words(endpoint) | {"Variables": variables}
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            grid.add_row(f"  {label}", value)
    return grid


def difference(old: Endpoint, new: Endpoint) -> list[str]:
    """Returns a line with - for each old value and one with + for each new one, as a diff has them."""
    lines = []
    before = in_the_consoles_words(old)
    for label, text in in_the_consoles_words(new).items():
        if text != before[label]:
            lines += [f"{sign} {label}: {value}" for sign, value in (("-", before[label]), ("+", text)) if value]
    for name in sorted(old.env.keys() | new.env.keys()):
        if old.env.get(name) != new.env.get(name):
            sides = (("-", old.env), ("+", new.env))
            lines += [f"{sign} {name}={_shown(name, env[name])}" for sign, env in sides if name in env]
    return lines


def _shown(name: str, text: str) -> str:
    safe = redact(masked(name, text))
    on_one_line = safe if safe.isprintable() else repr(safe)
    return on_one_line[:_LONGEST_VALUE] + ("..." if len(on_one_line) > _LONGEST_VALUE else "")
