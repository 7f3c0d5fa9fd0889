"""An endpoint's start command, which reaches handler.py as its arguments. worker-vllm ignores it, so many are stale."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from vllm_worker.config.schema import Schema

VARIABLE = "WORKER_START_COMMAND"  # in which handler.py passes it on, quoted as for a shell

_PROGRAM = re.compile(
    r"python[\d.]*|(ba|da|z)?sh|uvx?|exec|env|sleep|tail|tini|start|.*\.(py|sh)|vllm(-worker)?|http|local",
    re.IGNORECASE,
)
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.[\w.]*(api_server(\.entry)?|cli\.main)")


def vllms_arguments(words: Sequence[str], schema: Schema) -> list[str] | None:
    """Returns them as flags of `vllm serve`. Returns None for a command that is meant for another program."""
    arguments = _after_vllms_own_command(list(words))
    if not arguments:
        return []
    first, *rest = arguments
    if first.startswith("-"):
        return arguments if any(_is_vllms_flag(word, schema) for word in arguments) else None

    is_followed_by_flags = not rest or rest[0].startswith("-")
    if _PROGRAM.fullmatch(PurePosixPath(first).name) or not is_followed_by_flags:
        return None
    return ["--model", first, *rest]


def _after_vllms_own_command(words: list[str]) -> list[str]:
    for place, word in enumerate(words[:4]):  # as in: python3 -u -m MODULE
        if PurePosixPath(word).name == "vllm" and words[place + 1 : place + 2] == ["serve"]:
            return words[place + 2 :]
        if _SERVER_MODULE.fullmatch(word):
            words = words[place + 1 :]
            break
    return words[1:] if words[:1] == ["serve"] else words


def _is_vllms_flag(word: str, schema: Schema) -> bool:
    flag = re.split(r"[=.]", word)[0].replace("_", "-")
    return flag in schema.spellings or flag.startswith("-O")
