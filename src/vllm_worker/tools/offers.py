"""Offers as JSON, and for a terminal."""

from collections.abc import Iterator
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from vllm_worker.logs import redact
from vllm_worker.plan import report
from vllm_worker.tools.endpoint import Endpoint, without_secrets
from vllm_worker.tools.ranking import Offer
from vllm_worker.tools.speed import RANGE_FACTOR, Load

_WIDTH = 100
_BAR_WIDTH = 10


def console(file: TextIO | None = None) -> Console:
    return Console(file=file, width=_WIDTH, markup=False, highlight=False, emoji=False)


def to_json(offer: Offer) -> dict[str, Any]:
    where = {
        "pool": offer.pool.id or None,
        "excluded_cards": [card.runpod_id for card in offer.pool.excluded],
        "gpus": offer.count,
        "workers": offer.workers,
        "usd_per_hour": offer.usd_per_hour,
        "serves_load": offer.serves,
    }
    return report.to_json(offer.plan) | where | {"requests_held": offer.requests_held, "speed": _speed_json(offer)}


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


def load_line(load: Load) -> str:
    users = "1 user" if load.users == 1 else f"{load.users:,} users at once"
    floor = f", at {load.least_tokens_per_s:g} tokens/s or more" if load.least_tokens_per_s else ""
    return f"{users}, {load.input_tokens:,} tokens in and {load.output_tokens:,} out{floor}"


def table(offers: list[Offer], best: Offer) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    grid.add_column("pool")
    for heading in ("workers\nx GPUs", "$/hour", " holds", "  first\ntoken", "  tokens/s\nin all", "   $/M\ntokens"):
        grid.add_column(heading, justify="right")
    grid.add_column("  tokens/s\n  for a user")
    grid.add_column("")
    quickest_ms = min((offer.speed.token_ms for offer in offers if offer.speed), default=0)
    for offer in sorted(offers, key=lambda each: (not each.serves, each.usd_per_hour or 0)):
        name = offer.pool.id + (" *" if offer.pool.excluded else "")
        cells = [name, f"{offer.workers} x {offer.count}", _figure(offer.usd_per_hour, ".2f")]
        cells += [_figure(offer.requests_held, ","), *_speed_cells(offer, quickest_ms), _remark(offer, best)]
        style = "bold green" if offer is best else ""
        grid.add_row(*cells, style=style if offer.serves else "dim")
    return grid


def _speed_cells(offer: Offer, quickest_ms: float) -> list[str]:
    speed = offer.speed
    if not speed:
        return ["-", "-", "-", ""]
    bar = "#" * max(1, round(_BAR_WIDTH * quickest_ms / speed.token_ms))
    totals = [_figure(offer.output_tokens_per_s, ",.0f"), _figure(offer.usd_per_million_output_tokens, ".2f")]
    return [_duration(speed.first_token_ms), *totals, f"{1000 / speed.token_ms:5.0f} {bar}"]


def _remark(offer: Offer, best: Offer) -> str:
    if offer.serves:
        return "< recommended" if offer is best else ""
    if offer.plan.verdict != "fits":
        return report.verdict(offer.plan)
    if offer.holds_load:
        return "too slow"
    return "queues" if offer.speed and offer.speed.queue_ms else "short context"


def _figure(value: float | None, style: str) -> str:
    return format(value, style) if value else "-"


def _duration(ms: float) -> str:
    if ms < 1000:
        return f"{ms / 1000:.2f} s"
    return f"{ms / 1000:.1f} s" if ms < 10_000 else f"{ms / 1000:,.0f} s"


def summary(offer: Offer) -> str:
    price = f", ${offer.usd_per_hour:.2f} an hour while busy" if offer.usd_per_hour else ""
    speed = f", about {1000 / offer.speed.token_ms:.0f} tokens/s for a user" if offer.speed else ""
    return f"{offer.name}{price}{speed}."


def estimate_lines(offer: Offer) -> Iterator[str]:
    speed = offer.speed
    if not speed:
        return
    rate = 1000 / speed.token_ms
    price = offer.usd_per_million_output_tokens
    yield (
        f"Estimate: {rate / RANGE_FACTOR:.0f} to {rate * RANGE_FACTOR:.0f} tokens/s for a user, "
        f"{offer.output_tokens_per_s:,.0f} in all, the first after {_duration(speed.first_token_ms)}"
        f"{f'; ${price:.2f} a million' if price else ''}."
    )
    if offer.requests_held == 0:
        yield f"The KV cache does not hold one request of {offer.load.tokens:,} tokens."
    elif speed.queue_ms:
        yield f"Not all users are served at once: a request waits {_duration(speed.queue_ms)} in the queue."
    elif not offer.is_fast_enough:
        yield "That is too slow for this load."


def settings_table(endpoint: Endpoint) -> Table:
    """Lists the settings in the words of RunPod's console."""
    gpu = endpoint["gpu"]
    workers = endpoint["workers"]
    variables = without_secrets(endpoint)["env"]
    rows = {
        "Image": endpoint.get("image"),
        "Endpoint type": "Queue" if endpoint.get("type", "QUEUE") == "QUEUE" else "Load balancer",
        "GPUs per worker": f"{gpu['count']} of {gpu['pools'][0]}",
        "GPU types to untick": ", ".join(gpu.get("excludedTypes", ())),
        "CUDA versions": f"{gpu['minCudaVersion']} and later",
        "Workers": f"{workers['min']} active, {workers['max']} at most, idle timeout {workers['idleTimeout']} s",
        "Execution timeout": f"{endpoint['timeout'] // 1000} s",
        "FlashBoot": "on",
        "Container disk": f"{endpoint['disk']} GB",
        "Network volume": ", ".join(endpoint.get("networkVolumes", ())),
        "Variables": "\n".join(redact(f"{name}={text}") for name, text in variables.items()),
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            grid.add_row(f"  {label}", value)
    return grid
