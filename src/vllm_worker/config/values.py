"""Values as people type them. Each parser raises ValueError with the words that follow "must be"."""

import ast
import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

_QUOTES = {'"': '"', "'": "'", "`": "`", "\u201c": "\u201d", "\u2018": "\u2019"}
_INVISIBLE = " \t\r\n\u00a0\u200b\ufeff"
_UNSET = {"", "none", "null"}
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on", "y", "t"), True) | dict.fromkeys(
    ("0", "false", "no", "off", "n", "f"), False
)
# vLLM's convention: 32k is 32,000 and 32K is 32,768.
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30, "": 1}
_NEGATIVE = re.compile(r"-*(no[-_]|di?s+able|skip)", re.IGNORECASE)


def unquote(text: str) -> str:
    text = text.strip(_INVISIBLE)
    while len(text) >= 2 and _QUOTES.get(text[0]) == text[-1]:
        text = text[1:-1].strip(_INVISIBLE)
    return text


def variable_name(name: str) -> str:
    return name.strip(_INVISIBLE).lstrip("-").upper().replace("-", "_")


def tidy(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns upper-case names and bare values, without the unset ones. An exact name wins over a respelled one."""
    by_exactness = sorted(environ.items(), key=lambda item: item[0] == variable_name(item[0]))
    pairs = ((variable_name(name), unquote(value)) for name, value in by_exactness)
    return {name: value for name, value in pairs if _is_set(name, value)}


def _is_set(name: str, value: str) -> bool:
    if name == "ENGINE_FEATURES" and value.lower() == "none":  # here it is a choice
        return True
    return value.lower() not in _UNSET


def parse_bool(text: str) -> bool:
    try:
        return _BOOLEANS[text.strip().lower()]
    except KeyError:
        raise ValueError("true or false") from None


def parse_int(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}([,_ ]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    match = re.fullmatch(r"([+-]?\d{1,19})(?:\.0*)?", text)
    if match:
        return int(match[1])
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([kmgKMG])", text)
    if match:
        return int(float(match[1]) * _MULTIPLIERS[match[2]])
    raise ValueError("a whole number")


def parse_float(text: str) -> float:
    text = re.sub(r"^0,(?=\d+$)", "0.", text)
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise ValueError("a number") from None
    if not math.isfinite(number):
        raise ValueError("a number")
    return number


def parse_json(text: str) -> Any:
    """Reads JSON, or the Python spelling with single quotes that older workers took."""
    straightened = text.translate({0x201C: '"', 0x201D: '"'})
    for parse, source in ((json.loads, text), (json.loads, straightened), (ast.literal_eval, text)):
        try:
            return json.loads(json.dumps(parse(source)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError("valid JSON")


def parse_object(text: str) -> dict[str, Any]:
    value = parse_json(text)
    if not isinstance(value, dict):
        raise ValueError("a JSON object")
    return value


def parse_list(text: str) -> list[str]:
    """Reads a JSON array, or items between commas."""
    items = parse_json(text) if text.startswith("[") else None
    if isinstance(items, list):
        return [item if isinstance(item, str) else json.dumps(item) for item in items]
    return [unquote(item) for item in text.split(",") if item.strip()]


def parse_keys(text: str) -> list[str]:
    """A JSON array holds several keys. Any other text is one key, whatever commas or spaces it has."""
    try:
        keys = parse_list(text) if text.startswith("[") else [text]
    except ValueError:
        keys = [text]
    return [key for key in keys if key]


def parse_choice(text: str, choices: Iterable[str]) -> str:
    by_key = {variable_name(choice): choice for choice in choices}
    if variable_name(text) in by_key:
        return by_key[variable_name(text)]
    raise ValueError(f"one of {', '.join(by_key.values())}{did_you_mean(text.lower(), by_key.values())}")


def closest(word: str, known: Iterable[str], cutoff: float = 0.75) -> str | None:
    """Never suggests the opposite of what was typed, however alike the two look."""
    same_sense = [name for name in known if bool(_NEGATIVE.match(name)) == bool(_NEGATIVE.match(word))]
    return next(iter(difflib.get_close_matches(word[:100], same_sense, n=1, cutoff=cutoff)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    match = closest(word, known)
    return f" (did you mean {match}?)" if match else ""
