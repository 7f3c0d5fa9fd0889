"""What a log says of the settings: vLLM's line of arguments, its line of config, or a pasted command."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vllm_worker.config import images
from vllm_worker.engine.diagnosis.remedies import CurrentSettings, Options
from vllm_worker.engine.diagnosis.suspects import option_of, worth_suspecting

_OPTION = re.compile(
    r"""\b(enforce_eager|quantization|tensor_parallel_size|kv_cache_dtype|gpu_memory_utilization|max_num_seqs"""
    r"""|cpu_offload_gb)['"]?[=:] ?['"]?([\w.-]{1,30})"""
)
_ARGUMENTS = re.compile(r"non-default args: \{(.*)")
_KEY_OR_BRACKET = re.compile(r"""['"](\w+)['"]: |[{\[(]|[}\])]""")
_COMMAND = re.compile(r"(?:vllm serve|api_server|vllm-openai\S*) (?:.*\\\r?\n)*.*")
_FLAG = re.compile(r"(?<=\s)(--[a-z][\w-]*|-[a-z]{2,3})(?:\.\S+)?[ =]?((?:(?!\s-[-a-z]).)*)")
_VARIABLE = re.compile(r"(?:^|export |-e |--env )((?:VLLM|PYTORCH|HF_HUB)_\w+)=(\S+)", re.MULTILINE)
_OTHER_NAMES = {"TOKENIZER": "TOKENIZER_NAME", "REVISION": "MODEL_REVISION"}


def settings_in(text: str) -> CurrentSettings:
    stated = dict([*_in_a_command(text), *_in_the_arguments(text), *_VARIABLE.findall(text)])
    given = worth_suspecting({_OTHER_NAMES.get(name) or name: value for name, value in stated.items()})
    options = _options_in(text)
    if "ENFORCE_EAGER" in given:
        options = {"enforce_eager": True, **options}
    return CurrentSettings(options, given=given, quantization_was_asked="QUANTIZATION" in given)


def _in_the_arguments(text: str) -> Iterator[tuple[str, str]]:
    """The line is a dict as Python prints it, with objects in it that no parser reads."""
    for line in _ARGUMENTS.findall(text)[-1:]:
        depth = 0
        keys = []
        for token in _KEY_OR_BRACKET.finditer(line):
            if token[1] is None:
                depth += 1 if token[0] in "{[(" else -1
            elif depth == 0:
                keys.append(token)
        ends = [key.start() for key in keys[1:]] + [len(line)]
        for key, end in zip(keys, ends, strict=False):
            yield key[1].upper(), line[key.end() : end].strip(" ,}'\"")


def _in_a_command(text: str) -> Iterator[tuple[str, str]]:
    flags = images.DEFAULT.flags | images.NEXT.flags
    by_alias = {alias: name for name, flag in flags.items() for alias in flag.get("aliases", ())}
    for command in _COMMAND.findall(text):
        for flag, value in _FLAG.findall(command):
            name = by_alias.get(flag) or option_of(flag)
            if name in flags:
                yield name.upper(), value.strip(" \\'\"") or "true"


def _options_in(text: str) -> Options:
    options: dict[str, Any] = {}
    for name, value in _OPTION.findall(text):
        is_a_name = name in ("quantization", "kv_cache_dtype")
        parsed = value if is_a_name else _json_number(value.lower())
        if parsed is not None and value != "None":
            options[name] = parsed
    return options


def _json_number(text: str) -> float | None:
    return json.loads(text) if re.fullmatch(r"true|false|[1-9]\d{0,8}|\d\.\d{1,8}", text) else None
