"""Printing for a terminal of 80 columns."""

from collections.abc import Iterable, Mapping

from rich.console import Console, RenderableType
from rich.table import Table

from vllm_worker.logs import redact

_WIDTH = 80


def show(parts: Iterable[RenderableType]) -> None:
    console = Console(width=_WIDTH, markup=False, highlight=False, emoji=False)
    with console.capture() as captured:
        for part in parts:
            console.print(redact(part) if isinstance(part, str) else part)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def labelled(rows: Mapping[str, str], indent: str = "") -> Table:
    """Leaves out a row with no value."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            grid.add_row(indent + label, redact(value))
    return grid


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:,.0f} s"
