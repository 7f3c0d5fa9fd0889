"""Printing for a terminal of 80 columns."""

import json
import re
from collections.abc import Iterable, Mapping

from rich.console import Console, RenderableType
from rich.table import Table

from vllm_worker.logs import redact

_WIDTH = 80
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Names and logs come from anywhere, and a terminal would obey the codes in them."""
    return _CONTROL.sub(lambda code: ascii(code[0]).strip("'"), redact(text))


def say(text: str) -> None:
    print(printable(text), flush=True)


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2))


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(width=_WIDTH, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        for part in parts:
            console.print(printable(part) if isinstance(part, str) else part)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def labelled(rows: Mapping[str, str], indent: str = "") -> Table:
    """Leaves out a row with no value."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            grid.add_row(indent + label, printable(value))
    return grid


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:,.0f} s"
