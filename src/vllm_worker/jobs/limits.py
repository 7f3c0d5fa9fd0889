"""Requests that are refused before they reach the engine."""

from dataclasses import replace
from typing import Any

import orjson

from vllm_worker.config.settings import Settings
from vllm_worker.engine import xargs as engine_xargs
from vllm_worker.failures import Failure, invalid_request
from vllm_worker.jobs.calls import Body
from vllm_worker.jobs.size import MAX_DEPTH as MAX_DEPTH
from vllm_worker.jobs.size import check_size

_LEAST_TEXT_LIMIT = 1_000_000
_CHARACTERS_PER_TOKEN = 8  # twice the usual
_HOLD_MEDIA = ("url", "data", "image_url")
_BATCHES = ("prompt", "input", "documents", "queries", "text_1", "text_2", "data_1", "data_2", "items", "texts")


def check_limits(body: Body, settings: Settings, *, input_is_batch: bool) -> None:
    _check_counts(body, settings, input_is_batch)
    check_size(body, max(settings.max_items, settings.max_prompts), input_is_batch=input_is_batch)
    try:
        size_bytes = len(orjson.dumps(body))
    except TypeError:
        message = "The request holds a lone surrogate, or an integer of more than 64 bits."
        raise invalid_request(message, "Send valid Unicode and smaller numbers.") from None
    if size_bytes > settings.max_request_bytes:
        raise too_large(settings)
    if body.get("encoding_format") in ("bytes", "bytes_only"):
        message = "Raw bytes cannot be returned: a job's result is JSON."
        raise invalid_request(message, "Set encoding_format to base64, which holds the same bytes.", "encoding_format")
    xargs = body.get("vllm_xargs")
    if isinstance(xargs, dict) and any(key.startswith(engine_xargs.PREFIX) for key in xargs):
        raise invalid_request(f"Keys that start with {engine_xargs.PREFIX} are reserved.", "Rename them.", "vllm_xargs")


def _check_counts(body: Body, settings: Settings, input_is_batch: bool) -> None:
    choices = choice_count(body)
    if choices > settings.max_choices:
        message = f"n is {choices}, more than the limit of {settings.max_choices}."
        raise invalid_request(message, "Lower n, or raise MAX_CHOICES on the endpoint.", "n")
    for key in _BATCHES:
        count = batch_length(body.get(key)) * choices if key != "input" or input_is_batch else 0
        if count > settings.max_prompts:
            message = f"{key} asks for {count} results, more than the limit of {settings.max_prompts}."
            raise invalid_request(message, "Split the request, or raise MAX_PROMPTS on the endpoint.", key)


def check_text_to_tokenize(body: Body, context_tokens: int) -> None:
    """Other routes have the context as their limit. A tokenizer takes 40 bytes of memory for each character."""
    most_characters = max(_LEAST_TEXT_LIMIT, _CHARACTERS_PER_TOKEN * context_tokens)
    if _characters(body) > most_characters:
        raise invalid_request(f"The text is longer than {most_characters:,} characters.", "Send it in parts.")


def _characters(node: Any, key: str = "") -> int:
    if isinstance(node, dict):
        return sum(_characters(value, name) for name, value in node.items())
    if isinstance(node, list):
        return sum(_characters(item, key) for item in node)
    return len(node) if isinstance(node, str) and key not in _HOLD_MEDIA else 0


def too_large(settings: Settings) -> Failure:
    message = f"The request is larger than {settings.max_request_bytes:,} bytes."
    return replace(invalid_request(message, "Send less, or raise MAX_REQUEST_BYTES on the endpoint."), http_status=413)


def choice_count(body: Body) -> int:
    try:
        return max(1, int(float(body.get("n") or 1)))  # vLLM also takes "3" and 3.0
    except (TypeError, ValueError, OverflowError):
        return 1  # vLLM refuses it, with its own message


def as_batch(value: Any) -> list[Any]:
    """A list of numbers is one prompt, as token ids."""
    return value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]


def batch_length(value: Any) -> int:
    return len(as_batch(value))


def sequence_count(body: Body) -> int:
    return choice_count(body) * batch_length(body.get("prompt"))
