"""The two sources of flags besides variables. Each is read into the variables that it stands for."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from vllm_worker.config.schema import Schema
from vllm_worker.config.values import did_you_mean, variable_name
from vllm_worker.failures import Problem, quoted

_FLAG = re.compile(r"--?[A-Za-z]")


def read_config_file(path: Path) -> tuple[dict[str, str], list[Problem]]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        reason = error.strerror or "unreadable"
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # not the error's text, which quotes the file
        reason = "not valid YAML" + (f" at line {mark.line + 1}" if mark else "")
    else:
        if isinstance(content, dict):
            return {variable_name(str(key)): _as_text(value) for key, value in content.items()}, []
        reason = "not a mapping of flags to values"
    message = f"VLLM_CONFIG_FILE={quoted(path)} cannot be used: {reason}."
    return {}, [Problem("VLLM_CONFIG_FILE", message, "Name a YAML file with lines such as 'max-model-len: 8192'.")]


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def read_extra_args(text: str, schema: Schema) -> tuple[dict[str, str], list[str], list[Problem]]:
    """Gives the variables, the words that only vLLM's parser understands (-O3, --a.b=c), and problems."""
    try:
        groups = _group_by_flag(shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " ")))
    except ValueError as error:
        return {}, [], [_problem(f"cannot be split: {str(error).lower()}")]
    aliases = {alias: name for name, flag in schema.flags.items() for alias in flag.aliases}
    variables: dict[str, str] = {}
    raw: list[str] = []
    problems: list[Problem] = []
    for word, arguments in groups:
        name = aliases.get(word) or variable_name(word).lower()
        flag = schema.flags.get(name)
        if "." in word or word.startswith("-O"):
            raw += [word, *arguments]
        elif name.startswith("no_") and name[3:] in schema.flags:
            variables[name[3:].upper()] = "false"
        elif flag is None:
            if schema.installed:
                known = (f"--{name.replace('_', '-')}" for name in schema.flags)
                problems.append(_problem(f"has {quoted(word)}, which vLLM does not know{did_you_mean(word, known)}"))
        elif flag.kind in ("list", "repeated"):
            earlier = json.loads(variables.get(name.upper(), "[]"))
            variables[name.upper()] = json.dumps(earlier + arguments)
        elif len(arguments) == 1 or (not arguments and flag.kind in ("switch", "bool")):
            variables[name.upper()] = arguments[0] if arguments else "true"
        else:
            problems.append(_problem(f"gives {len(arguments)} values to {word}, which takes one"))
    return variables, raw, problems


def _group_by_flag(words: list[str]) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            groups.append((flag, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise ValueError("it must start with a flag")
    return groups


def _problem(what: str) -> Problem:
    fix = "Write VLLM_EXTRA_ARGS as flags of vllm serve, such as --max-num-seqs 64, with JSON in single quotes."
    return Problem("VLLM_EXTRA_ARGS", f"VLLM_EXTRA_ARGS {what}.", fix)
