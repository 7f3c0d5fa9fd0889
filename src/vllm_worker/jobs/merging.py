"""Joins the events of a stream that only add text, or a tool's arguments."""

from collections.abc import Iterable
from typing import Any

from vllm_worker.jobs.sse import Event

_MAX_MERGED_CHARS = 2**16  # so that no merged event nears the limit of a chunk
_DELTA_TEXT = ("content", "reasoning", "text", "thinking")
_RESPONSES_TEXT = (
    "response.output_text.delta",
    "response.reasoning_text.delta",
    "response.function_call_arguments.delta",
    "response.custom_tool_call_input.delta",
)
_BLOCK_TEXT = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}

TextSlot = tuple[dict[str, Any], str]


def choice_text(choice: dict[str, Any]) -> TextSlot | None:
    """Returns where the choice keeps its text, if text is all that it adds."""
    if choice.get("logprobs"):
        return None
    if "delta" not in choice:
        return (choice, "text") if isinstance(choice.get("text"), str) else None
    filled = _filled(choice["delta"])
    if filled == ["tool_calls"]:
        return _arguments(choice["delta"]["tool_calls"])
    return (choice["delta"], filled[0]) if len(filled) == 1 and filled[0] in _DELTA_TEXT else None


def _arguments(calls: list[dict[str, Any]]) -> TextSlot | None:
    """Only a call's first event has its id and its name, and that one is never joined."""
    only_goes_on = len(calls) == 1 and set(_filled(calls[0])) == {"index", "function"}
    return (
        (calls[0]["function"], "arguments") if only_goes_on and _filled(calls[0]["function"]) == ["arguments"] else None
    )


def _filled(holder: dict[str, Any]) -> list[str]:
    return [key for key, value in holder.items() if value is not None and value != []]


def _calls_in(event: Event) -> list[Any]:
    return [
        call.get("index") for choice in event.choices for call in (choice.get("delta") or {}).get("tool_calls") or ()
    ]


def _lane_and_text(event: Event) -> tuple[Any, TextSlot | None]:
    """Returns the event's lane and its text. The lane None orders it against all others."""
    data = event.data or {}
    if len(event.choices) == 1:
        return event.choices[0].get("index", 0), choice_text(event.choices[0])
    if data.get("type") in _RESPONSES_TEXT and not data.get("logprobs"):
        return (data["type"], data.get("item_id"), data.get("content_index")), (data, "delta")
    if data.get("type") == "content_block_delta":
        key = _BLOCK_TEXT.get(data["delta"].get("type"))
        return ("block", data.get("index")), (data["delta"], key) if key else None
    return None, None


class Merger:
    """Takes ownership of the events that it is given."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._open: dict[Any, tuple[Event, TextSlot]] = {}

    def add(self, event: Event) -> int | None:
        """Returns the number of characters that were joined to an earlier event, or None if the event stands alone."""
        lane, slot = _lane_and_text(event)
        if slot and lane in self._open:
            earlier, (holder, key) = self._open[lane]
            text = slot[0][slot[1]]
            is_of_another_call = key == "arguments" and _calls_in(earlier) != _calls_in(event)
            if key == slot[1] and not is_of_another_call and len(holder[key]) + len(text) <= _MAX_MERGED_CHARS:
                holder[key] += text
                _carry_over(event, earlier)
                return len(text)
        self.events.append(event)
        if lane is None:
            self._open.clear()
        elif slot:
            self._open[lane] = (event, slot)
        else:
            self._open.pop(lane, None)
        return None


def _carry_over(later: Event, earlier: Event) -> None:
    assert later.data is not None and earlier.data is not None
    for key in ("usage", "system_fingerprint"):
        if later.data.get(key) is not None:
            earlier.data[key] = later.data[key]
    for source, target in zip(later.choices, earlier.choices, strict=True):
        target |= {key: source[key] for key in ("finish_reason", "stop_reason") if key in source}
        if source.get("token_ids"):
            target["token_ids"] = (target.get("token_ids") or []) + source["token_ids"]


def merged(events: Iterable[Event]) -> list[Event]:
    merger = Merger()
    for event in events:
        merger.add(event)
    return merger.events
