"""Takes a caller's values out of a refusal, for the log. The sentences around them stay."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

_GAP = "…"
_MAX_TEXTS = 10_000  # looked at, of one request
_SHORTEST_VALUE = 4  # a shorter one, such as a stop string, is a part of any sentence
_BEGINNING = 20  # characters, by which a long value is known
# Either runs to the end if it is never closed. Brackets may be nested, so they run to the last one.
_IN_QUOTES = r"""(?<!\w)[bu]?(?P<quote>['"`])(?P<content>(?:\\.|(?!(?P=quote)(?!\w)).)*)(?:(?P=quote)|$)"""
_IN_BRACKETS = r"(?<!\w)[{\[](?:.*[}\]]|.*)"
_SET_APART = re.compile(f"{_IN_QUOTES}|{_IN_BRACKETS}")
_AFTER_A_COLON = re.compile(r"(?:(?<=\bgot )|(?<=: ))(?=[^\d\s…])[^;…]*")
_ROLES = {"system", "user", "assistant", "developer", "tool"}
_CHOICES = {"auto", "none", "required", "any", "low", "medium", "high"}
_TYPES = {"function", "text", "json_object", "json_schema", "float", "base64"}
_FIELDS = {"role", "content", "type", "name", "model", "messages", "prompt", "input", "stream", "tools", "tool_choice"}
_API_WORDS = _ROLES | _CHOICES | _TYPES | _FIELDS


def without_values(message: str, request: Any = None) -> str:
    """Returns its first line. A value stands in quotes or brackets, or it is found as the request has it."""
    texts = list(itertools.islice(_texts_in(request), _MAX_TEXTS))
    if len(texts) == _MAX_TEXTS:
        return re.sub(r"""(?s)((?<!\w)['"`{\[]|(?<=\bgot )\D|(?<=: ).|\n).*""", _GAP, message, count=1)
    for text in sorted(texts, key=len, reverse=True):
        message = _without(text, message)
    sent = "\n".join(texts)

    def set_apart(found: re.Match[str]) -> str:
        word = found["content"] or ""
        is_a_name = request is not None and re.fullmatch(r"[A-Za-z_-][\w.-]{0,40}", word, re.ASCII)
        if word in _API_WORDS or (is_a_name and word not in sent):
            return found[0]
        return _GAP

    def after_a_colon(found: re.Match[str]) -> str:
        first_words = " ".join(found[0].split()[:3]).rstrip(".")
        return _GAP if first_words in sent and first_words not in _API_WORDS else found[0]

    line = message.partition("\n")[0]
    return _AFTER_A_COLON.sub(after_a_colon, _SET_APART.sub(set_apart, line))


def _without(text: str, message: str) -> str:
    """A value that is there only in part may have been cut short or escaped, so all after its beginning goes."""
    if text in _API_WORDS or len(text.strip()) < _SHORTEST_VALUE or text.isdecimal():
        return message
    if text in message:
        message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", _GAP, message)
    if len(text) > _BEGINNING and text[:_BEGINNING] in message:
        return message.partition(text[:_BEGINNING])[0] + _GAP
    return message


def _texts_in(request: Any) -> Iterator[str]:
    """Yields its strings. It does not recurse, as a request may be too deep."""
    waiting = list(request.values()) if isinstance(request, dict) else [request]
    while waiting:
        node = waiting.pop()
        if isinstance(node, str):
            yield node
        elif isinstance(node, dict):
            waiting += node.values()
        elif isinstance(node, list) and not (node and isinstance(node[0], int | float)):
            waiting += node
        else:
            yield ""  # so that every part counts towards the limit
