"""Requests that are refused before they reach the engine, as they would cost all callers far more than their bytes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson

from vllm_worker.config.settings import Settings
from vllm_worker.engine import protocol as engine_xargs
from vllm_worker.failures import Failure, invalid_request, quoted
from vllm_worker.jobs.calls import Body

MAX_DEPTH = 100
LISTS_IN_ALL = 8  # a request may hold this many lists of the greatest length
MOST_BRACKETS = 1_000_000
MOST_COMMAS = 4_000_000
MOST_SCHEMA_NODES = 100_000
MOST_PROPERTIES = 1_000  # of one object in a schema; compiling grows with their square
MOST_REPEATS = 10_000
MOST_GRAMMAR_CHARACTERS = 200_000
MOST_STOP_CHARACTERS = 16_000
_MOST_ENTRIES = {"tools": 1_024, "stop_token_ids": 1_024, "stop_sequences": 1_024, "allowed_token_ids": 300_000}
_HOLD_TOKEN_IDS = {"prompt", "input", "tokens", "allowed_token_ids", "query", "items", "token_ids"}
_HOLD_SCHEMAS = {"tools", "response_format", "structured_outputs", "text", "output_config", "guided_json"}
_ARE_OBJECTS = ("messages", "tools")


def check_raw(content: bytes) -> None:
    """Checks a body before it is parsed, as parsing blocks everything else."""
    if content.count(b"{") + content.count(b"[") > MOST_BRACKETS or content.count(b",") > MOST_COMMAS:
        raise invalid_request("The request has too many parts.", "Split the request.")


def check_size(body: Body, most_items: int, *, input_is_batch: bool) -> None:
    left = LISTS_IN_ALL * most_items
    for key, value in body.items():
        if isinstance(value, list) and len(value) > _MOST_ENTRIES.get(key, len(value)):
            raise _too_many(key, len(value), _MOST_ENTRIES[key], "Send fewer.")
        if key in _HOLD_SCHEMAS:
            _check_schemas(key, value)
            continue
        may_hold_ids = key in _HOLD_TOKEN_IDS and (key != "input" or input_is_batch)
        for node in _containers(value, skip_token_ids=may_hold_ids):
            left -= len(node)
            if len(node) > most_items:
                raise _too_many(key, len(node), most_items, "Send fewer, or raise MAX_ITEMS on the endpoint.")
            if left < 0:
                message = f"The request has more than {LISTS_IN_ALL * most_items:,} items and fields."
                raise invalid_request(message, "Send fewer, or raise MAX_ITEMS on the endpoint.", key[:80])
    _check_kinds(body)


def _containers(value: Any, *, skip_token_ids: bool = False) -> Iterator[list[Any] | Body]:
    """Yields each before it looks at its members, so that a caller can stop at one that is too long."""
    level = [value]
    for _ in range(MAX_DEPTH):
        following: list[Any] = []
        for node in level:
            if isinstance(node, dict):
                yield node
                following += node.values()
            elif isinstance(node, list) and not (skip_token_ids and set(map(type, node)) == {int}):
                yield node
                following += node
        level = following
        if not level:
            return
    raise invalid_request(f"The request is nested more than {MAX_DEPTH} levels deep.", "Flatten it.")


def _check_kinds(body: Body) -> None:
    for key in _ARE_OBJECTS:
        if not isinstance(body.get(key), list):
            continue
        for index, item in enumerate(body[key]):
            if not isinstance(item, dict | list):
                raise invalid_request(f"{key}.{index} is not an object.", f"Send {key} as a list of objects.", key)
    for key in ("stop", "stop_sequences", "bad_words"):
        if len(str(body.get(key))) > MOST_STOP_CHARACTERS:
            raise invalid_request(f"{key} is longer than {MOST_STOP_CHARACTERS:,} characters.", "Shorten it.", key)


def _check_schemas(key: str, value: Any) -> None:
    nodes = 0
    for node in _containers(_with_schema_parsed(key, value)):
        nodes = nodes + len(node)
        if nodes > MOST_SCHEMA_NODES:
            raise invalid_request(f"{key} has more than {MOST_SCHEMA_NODES:,} entries.", "Send a smaller schema.", key)
        if isinstance(node, dict):
            _check_schema_node(key, node)


def _with_schema_parsed(key: str, value: Any) -> Any:
    """vLLM also takes a schema as JSON text."""
    if not (key == "structured_outputs" and isinstance(value, dict) and isinstance(value.get("json"), str)):
        return value
    if len(value["json"]) > MOST_GRAMMAR_CHARACTERS:
        return {"grammar": value["json"]}
    try:
        return value | {"json": orjson.loads(value["json"])}
    except ValueError:
        return value  # vLLM refuses it, with its own message


def _check_schema_node(key: str, node: Body) -> None:
    properties = node.get("properties")
    if isinstance(properties, dict) and len(properties) > MOST_PROPERTIES:
        raise invalid_request(f"An object in {key} has more than {MOST_PROPERTIES:,} properties.", "Nest them.", key)
    for bound in ("minItems", "minLength", "minProperties"):
        least = node.get(bound)
        if isinstance(least, int | float) and least > MOST_REPEATS:
            raise invalid_request(f"{bound} in {key} is more than {MOST_REPEATS:,}.", f"Lower {bound}.", key)
    for kind in ("grammar", "regex", "pattern", "structural_tag"):
        text = node.get(kind)
        if isinstance(text, str) and len(text) > MOST_GRAMMAR_CHARACTERS:
            message = f"A {kind} in {key} is longer than {MOST_GRAMMAR_CHARACTERS:,} characters."
            raise invalid_request(message, "Shorten it.", key)


def _too_many(key: str, count: int, most: int, fix: str) -> Failure:
    return invalid_request(f"{quoted(key)} holds a list of {count:,} items; the limit is {most:,}.", fix, key[:80])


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


def check_input_items(body: Body) -> None:
    """vLLM spends 4 ms and 2 MB on each bad item of /v1/responses. The feature `guards` finds the less plain ones."""
    items = body.get("input")
    for index, item in enumerate(items if isinstance(items, list) else ()):
        if not (isinstance(item, dict) and item.keys() & {"type", "role", "id"}):
            raise invalid_request(f"input.{index} is not a valid input item.", "Give it a role or a type.", "input")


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
