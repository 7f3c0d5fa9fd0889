"""The copy of a stream in its job's result. The stream has been delivered, so a copy that is too large is shortened."""

from typing import Any

from vllm_worker.jobs.merging import Merger
from vllm_worker.jobs.sse import Event

_LAST_EVENTS = 3  # the finish, the usage and [DONE]
_LARGEST_LAST_EVENT_BYTES = 2**13
_NO_LOGPROBS = "This copy of the stream has no logprobs, as they would make it too large. The stream has them."
_ONLY_THE_END = "This is only the end of the stream, as a whole copy would be too large. The stream has all of it."


class StreamCopy:
    """Takes ownership of the events that it is given."""

    def __init__(self, max_bytes: int) -> None:
        self.warning: str | None = None
        self._max_bytes = max_bytes
        self._merger = Merger()
        self._size_bytes = 0

    @property
    def events(self) -> list[Event]:
        return self._merger.events

    def add(self, events: list[Event]) -> None:
        for event in events:
            if self.warning:
                _drop_logprobs(event)
            joined_chars = self._merger.add(event)
            self._size_bytes += len(event.encode()) if joined_chars is None else joined_chars
        if self._size_bytes > self._max_bytes or self.warning == _ONLY_THE_END:
            self.shorten()

    def shorten(self) -> None:
        """The logprobs go first, and then all but the end."""
        if self.warning:
            self.keep_only_the_end()
            return
        events = self.events
        self.warning = _NO_LOGPROBS
        self._merger = Merger()
        self._size_bytes = 0
        self.add(events)

    def keep_only_the_end(self) -> None:
        last = [event for event in self.events[-_LAST_EVENTS:] if len(event.encode()) <= _LARGEST_LAST_EVENT_BYTES]
        self.warning = _ONLY_THE_END
        self._merger = Merger()
        self._merger.events += last


def _drop_logprobs(event: Event) -> None:
    holders: list[dict[str, Any]] = [*event.choices, event.data or {}]
    for holder in holders:
        if holder.get("logprobs"):
            holder["logprobs"] = None
