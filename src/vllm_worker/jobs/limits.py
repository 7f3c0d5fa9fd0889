"""Requests that are refused before they reach the engine, as they would cost all callers far more than their bytes."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson

from vllm_worker.config.settings import Settings
from vllm_worker.engine import protocol
from vllm_worker.failures import Failure, invalid_request, quoted
from vllm_worker.jobs.calls import Body

_LISTS_IN_ALL = 8  # a request may hold this many lists of the greatest length
# Compiling a schema grows with the square of an object's properties, and with each repeat that it must make.
_NODES_PER_PROPERTY = 100
_NODES_PER_REPEAT = 10
_USUAL_MOST_BYTES = Settings.model_fields["max_request_bytes"].default
_BYTES_PER_BRACKET = 32
_BYTES_PER_COMMA = 8
_CHARACTERS_PER_TOKEN = 8  # twice the usual

_BATCHES = ("prompt", "input", "documents", "queries", "text_1", "text_2", "data_1", "data_2", "items", "texts")
_OF_THE_VOCABULARY = ("logit_bias", "allowed_token_ids")
_HOLD_TOKEN_IDS = {"prompt", "input", "tokens", "query", "items", "token_ids", "prompt_token_ids"}
_HOLD_SCHEMAS = {"tools", "response_format", "structured_outputs", "text", "output_config", "guided_json"}
_HOLD_MEDIA = ("url", "data", "image_url")
_ARE_OBJECTS = ("messages", "tools")
_ESCAPES = re.compile(rb"(?i)\\(?:\\|ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(?P<half>ud[89a-f][\da-f]{2}))")
_IS_A_NUMBER = re.compile(r"temperature|top_p|min_p|\w+_penalty")


def check_raw(content: bytes, most_bytes: int = 0) -> None:
    """Checks a body before it is parsed, as parsing blocks everything else."""
    check_parts(content.count(b"{") + content.count(b"["), content.count(b","), most_bytes)


def check_parts(brackets: int, commas: int, most_bytes: int) -> None:
    most_bytes = max(most_bytes, _USUAL_MOST_BYTES)
    if brackets > most_bytes // _BYTES_PER_BRACKET or commas > most_bytes // _BYTES_PER_COMMA:
        raise _past_a_limit("The request has too many parts.", "MAX_REQUEST_BYTES")


def with_whole_characters(content: bytes) -> bytes:
    """Puts U+FFFD for each half of a surrogate pair that stands alone in JSON, as where an agent has cut a text."""
    if b"\\ud" not in content and b"\\uD" not in content:
        return content
    return _ESCAPES.sub(lambda found: rb"\ufffd" if found["half"] else found[0], content)


def check_limits(body: Body, settings: Settings, *, input_is_batch: bool) -> int:
    """Returns the size of the body as JSON. Raises Failure."""
    _check_counts(body, settings, input_is_batch)
    _check_sizes(body, settings, input_is_batch)
    _check_kinds(body, settings)
    _check_numbers(body)

    try:
        size_bytes = len(orjson.dumps(body))
    except TypeError:
        message = "The request holds bytes that are not UTF-8, or an integer of more than 64 bits."
        raise invalid_request(message, "Send valid Unicode and smaller numbers.") from None
    if size_bytes > settings.max_request_bytes:
        raise too_large(settings)

    xargs = body.get("vllm_xargs")
    if isinstance(xargs, dict) and any(key.startswith(protocol.PREFIX) for key in xargs):
        raise invalid_request(f"Keys that start with {protocol.PREFIX} are reserved.", "Rename them.", "vllm_xargs")
    return size_bytes


def _past_a_limit(message: str, variable: str, key: str | None = None) -> Failure:
    return invalid_request(message, f"Send less, or raise {variable} on the endpoint.", key and key[:80])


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


def _check_sizes(body: Body, settings: Settings, input_is_batch: bool) -> None:
    most_items = max(settings.max_items, settings.max_prompts)
    left = _LISTS_IN_ALL * most_items
    for key, value in body.items():
        if key in _HOLD_SCHEMAS:
            _check_schemas(key, value, settings)
            continue
        may_hold_ids = key in _HOLD_TOKEN_IDS and (key != "input" or input_is_batch)
        for node in _containers(key, value, settings, skip_token_ids=may_hold_ids):
            if node is value and key in _OF_THE_VOCABULARY:
                _check_length(key, node, settings.max_vocabulary_items, "MAX_VOCABULARY_ITEMS")
                continue
            _check_length(key, node, most_items, "MAX_ITEMS")
            left -= len(node)
            if left < 0:
                message = f"The request has more than {_LISTS_IN_ALL * most_items:,} items and fields."
                raise _past_a_limit(message, "MAX_ITEMS", key)


def _check_length(key: str, node: list[Any] | Body, most: int, variable: str) -> None:
    if len(node) > most:
        raise _past_a_limit(f"{quoted(key)} holds a list of {len(node):,} items; the limit is {most:,}.", variable, key)


def _containers(
    key: str, value: Any, settings: Settings, *, skip_token_ids: bool = False
) -> Iterator[list[Any] | Body]:
    """Yields each before it looks at its members, so that a caller can stop at one that is too long."""
    level = [value]
    for _ in range(settings.max_json_depth):
        following: list[Any] = []
        for node in level:
            if isinstance(node, dict):
                yield node
                following += node.values()
            elif isinstance(node, list) and not (skip_token_ids and set(map(type, node)) == {int}):
                yield node
                following += node
            elif isinstance(node, float) and not math.isfinite(node):
                raise _not_finite(key)
        level = following
        if not level:
            return
    raise _past_a_limit(f"The request is nested more than {settings.max_json_depth} levels deep.", "MAX_JSON_DEPTH")


def _check_kinds(body: Body, settings: Settings) -> None:
    for key in _ARE_OBJECTS:
        if not isinstance(body.get(key), list):
            continue
        _check_length(key, body[key], max(settings.max_items, settings.max_prompts), "MAX_ITEMS")
        for index, item in enumerate(body[key]):
            if not isinstance(item, dict | list):
                raise invalid_request(f"{key}.{index} is not an object.", f"Send {key} as a list of objects.", key)
    if isinstance(body.get("stop_token_ids"), list):
        _check_length(
            "stop_token_ids", body["stop_token_ids"], settings.vllm_max_stop_token_ids, "VLLM_MAX_STOP_TOKEN_IDS"
        )
    for key in ("stop", "stop_sequences", "bad_words"):
        if len(str(body.get(key))) > settings.max_stop_characters:
            message = f"{key} is longer than {settings.max_stop_characters:,} characters."
            raise _past_a_limit(message, "MAX_STOP_CHARACTERS", key)


def _check_numbers(body: Body) -> None:
    """vLLM also reads a number from text, and "nan" passes its checks of a range."""
    numbers = [(key, value) for key, value in body.items() if _IS_A_NUMBER.fullmatch(key)]
    if isinstance(body.get("logit_bias"), dict):
        numbers += [("logit_bias", value) for value in body["logit_bias"].values()]
    for key, value in numbers:
        with contextlib.suppress(ValueError):
            if isinstance(value, str) and not math.isfinite(float(value)):
                raise _not_finite(key)


def _not_finite(key: str) -> Failure:
    return invalid_request(f"{quoted(key)} holds a number that is NaN or infinite.", "Send finite numbers.", key[:80])


def _check_schemas(key: str, value: Any, settings: Settings) -> None:
    nodes = 0
    for node in _containers(key, _with_schema_parsed(key, value, settings), settings):
        nodes += len(node)
        if nodes > settings.max_schema_nodes:
            raise _past_a_limit(f"{key} has more than {settings.max_schema_nodes:,} entries.", "MAX_SCHEMA_NODES", key)
        if isinstance(node, dict):
            _check_schema_node(key, node, settings)


def _with_schema_parsed(key: str, value: Any, settings: Settings) -> Any:
    """vLLM also takes a schema as JSON text."""
    if not (key == "structured_outputs" and isinstance(value, dict) and isinstance(value.get("json"), str)):
        return value
    if len(value["json"]) > settings.max_grammar_characters:
        return {"grammar": value["json"]}
    try:
        return value | {"json": orjson.loads(value["json"])}
    except ValueError:
        return value  # vLLM refuses it, with its own message


def _check_schema_node(key: str, node: Body, settings: Settings) -> None:
    most_properties = settings.max_schema_nodes // _NODES_PER_PROPERTY
    properties = node.get("properties")
    if isinstance(properties, dict) and len(properties) > most_properties:
        raise _past_a_limit(
            f"An object in {key} has more than {most_properties:,} properties.", "MAX_SCHEMA_NODES", key
        )

    most_repeats = settings.max_schema_nodes // _NODES_PER_REPEAT
    for bound in ("minItems", "minLength", "minProperties"):
        least = node.get(bound)
        if isinstance(least, int | float) and least > most_repeats:
            raise _past_a_limit(f"{bound} in {key} is more than {most_repeats:,}.", "MAX_SCHEMA_NODES", key)

    for kind in ("grammar", "regex", "pattern", "structural_tag"):
        text = node.get(kind)
        if isinstance(text, str) and len(text) > settings.max_grammar_characters:
            message = f"A {kind} in {key} is longer than {settings.max_grammar_characters:,} characters."
            raise _past_a_limit(message, "MAX_GRAMMAR_CHARACTERS", key)


def check_text_to_tokenize(body: Body, context_tokens: int, settings: Settings) -> None:
    """Other routes have the context as their limit. A tokenizer takes 40 bytes of memory for each character."""
    most_characters = max(settings.max_tokenize_characters, _CHARACTERS_PER_TOKEN * context_tokens)
    if _characters(body) > most_characters:
        raise _past_a_limit(f"The text is longer than {most_characters:,} characters.", "MAX_TOKENIZE_CHARACTERS")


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
