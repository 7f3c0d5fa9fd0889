"""Flags, from a YAML file or a command line, read as vLLM reads them into the variables that they stand for."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vllm_worker.config import worker_vllm, yaml_file
from vllm_worker.config.schema import Flag, Schema, shipped_schema
from vllm_worker.config.settings import VARIABLES
from vllm_worker.config.values import did_you_mean, parse_bool, parse_int, variable_name
from vllm_worker.failures import Problem, quoted

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")
_NOT_VLLMS = VARIABLES | worker_vllm.TRANSLATED | worker_vllm.IGNORED
_ARGUMENTS_FIX = "Write {} as flags of vllm serve, such as --max-num-seqs 64, with JSON in single quotes."
_FILE_FIX = "Name a YAML file with lines such as 'max-model-len: 8192'."

Group = tuple[str, list[str]]  # a flag as it was typed, and its values


def read_config_file(path: Path, schema: Schema | None = None) -> tuple[dict[str, str], list[Problem]]:
    reader = _FlagReader(
        schema or shipped_schema(), "VLLM_CONFIG_FILE", _FILE_FIX, _NOT_VLLMS.union(worker_vllm.FALLBACKS)
    )
    reader.read(reader.groups_in_file(path))
    return reader.variables, reader.problems


def read_extra_args(
    text: str, schema: Schema, source: str = "VLLM_EXTRA_ARGS"
) -> tuple[dict[str, str], list[str], list[Problem]]:
    """Returns the variables, the words that cannot be judged where no vLLM is installed, and problems."""
    reader = _FlagReader(schema, source, _ARGUMENTS_FIX.format(source))
    try:
        groups = _group_by_flag(shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " ")))
    except ValueError as error:
        reader.complain(f"cannot be split: {str(error).lower()}")
        groups = []
    files = [Path(value) for word, values in groups if word == "--config" for value in values]
    from_files = [group for path in files for group in reader.groups_in_file(path)]
    reader.read([*from_files, *(group for group in groups if group[0] != "--config")])
    return reader.variables, reader.unjudged, reader.problems


def _group_by_flag(words: list[str]) -> list[Group]:
    groups: list[Group] = []
    for word in words:
        awaits_value = bool(groups) and "." in groups[-1][0] and not groups[-1][1]
        if word.startswith("-O") and not awaits_value:
            groups.append(("--optimization-level", [word[2:].removeprefix("=")] if word[2:] else []))
        elif _FLAG.match(word) and not awaits_value:
            flag, equals, value = word.partition("=")
            groups.append((flag, [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise ValueError("it must start with a flag")
    return groups


@dataclass
class _FlagReader:
    schema: Schema
    source: str
    fix: str
    other_names: frozenset[str] = _NOT_VLLMS
    variables: dict[str, str] = field(default_factory=dict)
    unjudged: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def complain(self, what: str, fix: str | None = None) -> None:
        self.problems.append(
            Problem(self.source, f"{self.source[0].upper()}{self.source[1:]} {what}.", fix or self.fix)
        )

    def groups_in_file(self, path: Path) -> list[Group]:
        try:
            root = yaml_file.read(path)
            entries = yaml_file.entries(root, _as_flag) if root else ()
            return [(flag, _values(node)) for flag, node in entries if node.value != []]
        except yaml_file.YamlError as error:
            self.problems.append(
                Problem(self.source, f"{error.in_file(quoted(path, 200))[:-1]} ({self.source}).", error.fix)
            )
            return []

    def read(self, groups: list[Group]) -> None:
        for word, values in _with_dotted_joined(groups):
            spellings = self._spellings(word)
            if len(set(spellings.values())) == 1:
                self._set(word, *next(iter(spellings.values())), values)
            elif spellings:
                self.complain(f"has {quoted(word)}, which could mean {' or '.join(sorted(spellings)[:4])}")
            elif self.schema.installed:
                known = (f"--{name.replace('_', '-')}" for name in self.schema.flags)
                what = f"has {quoted(word)}, which this vLLM does not know{did_you_mean(word, known)}"
                self.complain(what, f"Remove {quoted(word)} from {self.source}, or correct it.")
            else:
                self.unjudged += [word, *values]

    def _spellings(self, word: str) -> dict[str, tuple[str, bool]]:
        """Returns each flag that the word may stand for, and whether it is negated. A unique beginning will do."""
        typed = "--" + variable_name(word).lower().replace("_", "-") if word.startswith("--") else word
        known = self.schema.spellings
        if typed in known:
            return {typed: known[typed]}
        if variable_name(typed) in self.other_names:
            return {typed: (variable_name(typed).lower(), False)}
        negated = known.get("--" + typed.removeprefix("--no-"))
        if negated:
            return {typed: (negated[0], True)}
        return {spelling: meaning for spelling, meaning in known.items() if spelling.startswith(typed)}

    def _set(self, word: str, name: str, is_negated: bool, values: list[str]) -> None:
        variable = name.upper()
        kind = self.schema.flags.get(name, Flag("text" if values else "switch")).kind
        if name == "api_key" and not values:  # it must never mean that no key is needed
            self.complain(f"gives no key to {word}")
        elif kind in ("list", "repeated"):
            earlier = json.loads(self.variables.get(variable, "[]")) if kind == "repeated" else []
            self.variables[variable] = json.dumps(earlier + values)
        elif len(values) > 1 or not (values or kind in ("switch", "bool")):
            self.complain(f"gives {len(values)} values to {word}, which takes one")
        else:
            text = values[0] if values else "true"
            self.variables[variable] = _opposite(text) if is_negated else text


def _opposite(text: str) -> str:
    try:
        return str(not parse_bool(text)).lower()
    except ValueError:
        return text  # reported with the other bad values


def _with_dotted_joined(groups: list[Group]) -> Iterator[Group]:
    """--a.b 1 --a.c 2 is --a '{"b": 1, "c": 2}'. As in vLLM it comes last, and so replaces any other --a."""
    objects: dict[str, dict[str, Any]] = {}
    for word, values in groups:
        if "." not in word or len(values) != 1:
            yield word, values
            continue
        flag, *keys = word.removesuffix("+").split(".")
        value = values[0].split(",") if word.endswith("+") else _dotted_value(values[0])
        for key in reversed(keys[1:]):
            value = {key: value}
        _merge(objects.setdefault(flag.replace("_", "-"), {}), {keys[0]: value})
    yield from ((flag, [json.dumps(value)]) for flag, value in objects.items())


def _dotted_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return parse_int(text) if re.fullmatch(r"\d{1,9}([kmgKMG]|\.\d+[kmg])?", text) else text


def _merge(target: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            _merge(target[key], value)
        elif isinstance(value, list) and isinstance(target.get(key), list):
            target[key] += value
        else:
            target[key] = value


def _as_flag(key: str) -> str:
    name, dot, keys = key.lstrip("-").partition(".")
    return f"--{name.lower().replace('_', '-')}{dot}{keys}"


def _values(node: yaml.Node) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [yaml_file.text_of(item) for item in items]
