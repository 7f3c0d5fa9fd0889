"""Server-sent events, read and written."""

from dataclasses import dataclass
from typing import Any

import orjson


@dataclass(slots=True)
class Event:
    data: dict[str, Any] | None  # None is the closing [DONE]
    name: str | None = None

    def encode(self) -> bytes:
        data = b"[DONE]" if self.data is None else orjson.dumps(self.data)
        return (b"event: %s\ndata: %s\n\n" % (self.name.encode(), data)) if self.name else b"data: %s\n\n" % data

    @property
    def choices(self) -> list[dict[str, Any]]:
        return (self.data and self.data.get("choices")) or []


class Parser:
    """Works on bytes, so a character that is split between two reads stays whole."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, chunk: bytes) -> list[Event]:
        """Raises ValueError for data that is not a JSON object."""
        *blocks, self._partial = (self._partial + chunk).replace(b"\r\n", b"\n").split(b"\n\n")
        return [event for event in map(_parse, blocks) if event]


def _parse(block: bytes) -> Event | None:
    name = None
    lines = []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value)
        elif field == b"event":
            name = value.strip().decode()
    if not lines:
        return None  # a keep-alive comment
    text = b"\n".join(lines).strip()
    if text == b"[DONE]":
        return Event(None, name)
    data = orjson.loads(text)
    if not isinstance(data, dict):
        raise ValueError("an event's data is not an object")
    return Event(data, name)
