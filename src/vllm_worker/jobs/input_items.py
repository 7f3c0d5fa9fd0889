"""The items of /v1/responses. vLLM spends 4 ms and 2 MB on each bad one, while every other caller waits."""

from typing import Any

from vllm_worker.failures import Failure, invalid_request

# The usual kinds, each with the keys that it must have.
_ITEMS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
    "reasoning": ("summary",),
}
_PARTS = {
    "input_text": "text",
    "output_text": "text",
    "summary_text": "text",
    "reasoning_text": "text",
    "refusal": "refusal",
}
_CHOICES = {
    "role": ("user", "assistant", "system", "developer"),
    "status": ("in_progress", "completed", "incomplete"),
    "phase": ("commentary", "final_answer"),
}
_TEXTS = ("id", "call_id", "name", "namespace", "arguments", "input", "encrypted_content")
_HOLD_PARTS = ("content", "output", "summary")
_MOST_UNUSUAL = 64  # items and parts that only vLLM can judge


def check_input_items(items: Any) -> None:
    unusual = 0
    for index, item in enumerate(items if isinstance(items, list) else ()):
        unusual += _count_unusual(item, index)
        if unusual > _MOST_UNUSUAL:
            message = (
                f"Up to input.{index}, more than {_MOST_UNUSUAL} items or parts are neither text nor a tool's call."
            )
            raise invalid_request(message, "Send fewer of them, or use /v1/chat/completions.", "input")


def _count_unusual(item: Any, index: int) -> int:
    """Raises Failure for an item that has no known shape."""
    if not (isinstance(item, dict) and item.keys() & {"type", "role", "id"}):
        raise _bad(index, "Give it a role or a type.")
    kind = item.get("type") or ("message" if "role" in item else "")
    if kind == "item_reference":
        raise _reference(index)
    for key in ("type", "role", "status", "phase", *_TEXTS):
        if not isinstance(item.get(key), str | None) and kind in tuple(_ITEMS):
            raise _bad(index, f"Send its {key} as a string.")
    if not (isinstance(kind, str) and kind in _ITEMS):
        return 1

    is_whole = all(item.get(key) is not None for key in _ITEMS[kind])
    has_known_words = all(item.get(key) in (None, *words) for key, words in _CHOICES.items())
    unusual_parts = sum(_count_unusual_parts(item.get(key), index) for key in _HOLD_PARTS)
    return unusual_parts if is_whole and has_known_words else unusual_parts + 1


def _count_unusual_parts(parts: Any, index: int) -> int:
    if isinstance(parts, str | None):
        return 0
    if not isinstance(parts, list):
        raise _bad(index, "Send its content as a string, or as a list of parts.")
    return sum(1 for part in parts if not _is_usual(part))


def _is_usual(part: Any) -> bool:
    if not (isinstance(part, dict) and isinstance(part.get("type"), str)):
        return False
    if part["type"] == "input_image":
        return isinstance(part.get("image_url"), str) and part.get("detail") in ("auto", "low", "high")
    return part["type"] in _PARTS and isinstance(part.get(_PARTS[part["type"]]), str)


def _bad(index: int, fix: str) -> Failure:
    return invalid_request(f"input.{index} is not a valid input item.", fix, "input")


def _reference(index: int) -> Failure:
    message = f"input.{index} is an item_reference, but vLLM keeps no items to refer to."
    fix = (
        "Send the item itself. In the Vercel AI SDK, pass providerOptions: {openai: {store: false}}, "
        "or make the model with .chat()."
    )
    return invalid_request(message, fix, "input")
