"""Lets a stream go on after the engine died under it.

The request is sent again with its tape (the feature `resume`), from which vLLM's app makes the same events once more.
Those that the caller already has are checked and dropped, and the new ones get the ids that the caller knows. If the
events do not agree, the job fails rather than say something else.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.engine import protocol
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import Body
from vllm_worker.jobs.sse import Event

PACE_S = 0.025  # about one upload; tokens could not leave sooner anyway
_ID_KEYS = ("id", "item_id", "call_id", "created", "created_at")
_HOLDS_IDS = ("item", "response", "output", "message", "content_block", "delta", "tool_calls", "choices")
_TEXT_KEYS = ("type", "role", "text", "content", "reasoning", "thinking", "partial_json", "name", "arguments")


class DivergedError(Exception):
    pass


@dataclass
class _Lane:
    """The events of one choice. Those of different choices come in no fixed order."""

    sent: list[tuple[int, tuple[Any, ...]]] = field(default_factory=list)  # each one's checksum and ids
    position: int = 0


class Continuation:
    def __init__(self, route: str, body: Body, *, paced: bool, may_join: bool = True) -> None:
        self._can_resume = route in routes.RESUMABLE and not _needs_more_than_tokens(route, body)
        self._is_paced = paced and self._can_resume
        self._may_join = may_join
        self.token_count = 0
        self.prompt_tokens = 0
        self._tape: list[Any] = []
        self._lanes: dict[Any, _Lane] = defaultdict(_Lane)
        self._known_as: dict[Any, Any] = {}  # the caller's id, by the new stream's
        self._last_ids: tuple[Any, ...] = ()

    @property
    def is_possible(self) -> bool:
        return self._can_resume or not self._lanes

    def rewind(self) -> None:
        if not self._lanes:  # the caller has seen nothing, so nothing binds the next run
            self._tape = []
            self.token_count = 0
        for lane in self._lanes.values():
            lane.position = 0
        self._known_as = {}

    def envelope(self) -> Body | None:
        return {protocol.TAPE: self._tape} if self._can_resume else None

    def do_without_tape(self) -> None:
        self._can_resume = False

    def pacing_headers(self) -> dict[str, str]:
        if not self._is_paced:
            return {}
        return {protocol.JOIN_HEADER if self._may_join else protocol.BATCH_HEADER: str(PACE_S)}

    def takes(self, event: Event) -> bool:
        """Says whether the event is the tape's, and not for the caller. Raises DivergedError."""
        if event.name != protocol.TAPE or event.data is None:
            return False
        if event.data.get(protocol.DIVERGED):
            raise DivergedError
        if event.data.get(protocol.CANNOT_RESUME):
            self._can_resume = False
        self._tape += event.data[protocol.TAPE]
        self.token_count += sum(len(token_ids) for _, _, token_ids, *_ in event.data[protocol.TAPE])
        self.prompt_tokens = event.data[protocol.PROMPT_TOKENS]
        return True

    def only_new(self, events: list[Event]) -> list[Event]:
        """Call it with events that are about to be sent. Raises DivergedError."""
        return [event for event in events if self._is_new(event)]

    def _is_new(self, event: Event) -> bool:
        if event.data is None:
            if any(lane.position < len(lane.sent) for lane in self._lanes.values()):
                raise DivergedError
            return True
        lane = self._lanes[event.choices[0].get("index") if event.choices else None]
        checksum = _checksum(event)
        slots = list(_id_slots(event.data))
        lane.position += 1
        if lane.position <= len(lane.sent):
            sent_checksum, sent_ids = lane.sent[lane.position - 1]
            if (checksum, len(slots)) != (sent_checksum, len(sent_ids)):
                raise DivergedError
            self._known_as |= {holder[key]: known for (holder, key), known in zip(slots, sent_ids, strict=True)}
            return False
        if self._known_as:
            for holder, key in slots:
                holder[key] = self._known_as.get(holder[key], holder[key])
        ids = tuple(holder[key] for holder, key in slots)
        self._last_ids = self._last_ids if ids == self._last_ids else ids  # most events share one tuple
        lane.sent.append((checksum, self._last_ids))
        return True


def _needs_more_than_tokens(route: str, body: Body) -> bool:
    """The tape holds no logprobs, so they must not be wanted again: for the prompt, or in a closing summary."""
    include = body.get("include")
    return bool(
        body.get("use_beam_search")
        or body.get("prompt_logprobs") is not None
        or (body.get("echo") and body.get("logprobs") not in (None, ""))
        or (route == routes.RESPONSES and isinstance(include, list) and "message.output_text.logprobs" in include)
    )


def _id_slots(node: Body) -> Iterator[tuple[Body, str]]:
    for key, value in node.items():
        if key in _ID_KEYS and isinstance(value, str | int):
            yield node, key
        elif key in _HOLDS_IDS:
            for child in value if isinstance(value, list) else (value,):
                if isinstance(child, dict):
                    yield from _id_slots(child)


def _checksum(event: Event) -> int:
    """Covers what the event says, without its ids, usage and logprobs."""
    holder = event.choices[0] if event.choices else event.data or {}
    delta = holder.get("delta")
    if not isinstance(delta, dict):
        delta = {"text": delta}
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    said = [part[key] for part in (holder, delta, *functions) for key in _TEXT_KEYS if isinstance(part.get(key), str)]
    return zlib.crc32(f"{said}{holder.get('finish_reason')}".encode(errors="replace"))
