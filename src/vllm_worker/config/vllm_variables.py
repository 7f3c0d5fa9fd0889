"""vLLM's own variables, such as VLLM_USE_DEEP_GEMM. It reads each in one spelling, and people type many."""

import contextlib
from collections.abc import Callable, Mapping

from vllm_worker.config.values import parse_bool, parse_float, parse_int

# The kinds, as inside/describe.py finds them. vLLM raises on a bad value, but for the two lenient kinds.
SWITCH = "switch"  # 1 or 0
LENIENT_SWITCH = "lenient switch"  # 1, and all else is off
LENIENT_WORD = "lenient word"  # true, and all else is off
INT = "int"
FLOAT = "float"


def kind_of(read: Callable[[str], object]) -> str | None:
    """`read` gives what vLLM makes of a text, or None if it raises. Text, lists and choices have no kind."""
    refuses_words = read("word") is None
    if read("1") is True and read("0") is False:
        return SWITCH if refuses_words else LENIENT_SWITCH
    if read("true") is True and read("false") is False and not refuses_words:
        return LENIENT_WORD
    if refuses_words and read("0.5") is None and read("7") == 7:
        return INT
    if refuses_words and isinstance(read("0.5"), float) and read("true") is None:
        return FLOAT
    return None


def respelled(kind: str, text: str) -> str:
    """Raises ValueError with what the value must be."""
    if kind == INT:
        return str(parse_int(text))
    if kind == FLOAT:
        return str(parse_float(text))
    if kind == SWITCH and text.isdecimal():
        return text
    is_on = parse_bool(text)
    return str(is_on).lower() if kind == LENIENT_WORD else str(int(is_on))


def as_vllm_reads_them(env: Mapping[str, str], kinds: Mapping[str, str]) -> dict[str, str]:
    """A bad value stays as it is. It is reported with the deployment's other problems."""
    result = dict(env)
    for name in env.keys() & kinds.keys():
        with contextlib.suppress(ValueError):
            result[name] = respelled(kinds[name], env[name])
    return result
