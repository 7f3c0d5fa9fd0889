"""What a model's tokenizer files say: its chat template, and which tokens it lacks."""

import contextlib
import functools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from vllm_worker.config.template import as_plain_jinja
from vllm_worker.model.source import MAX_JSON_BYTES, Source, read_json


@dataclass(frozen=True)
class Behaviour:
    takes_tools: bool
    opening: str = ""  # the end of a prompt, where the reply begins
    opening_without_thinking: str = ""


def read_templates(source: Source) -> str | None:
    """Returns the default one and the one for tools, one after the other."""
    names = [
        name for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja") if name in source.files
    ]
    if names:
        return "".join(source.read(name, 0, MAX_JSON_BYTES).decode(errors="replace") for name in names)
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = read_json(source, name).get("chat_template")
        if isinstance(template, list):
            wanted = (
                entry for entry in template if isinstance(entry, dict) and entry.get("name") in ("default", "tool_use")
            )
            return "".join(str(entry.get("template")) for entry in wanted)
        if isinstance(template, str):
            return template
    return None


@functools.lru_cache(maxsize=4)
def behaviour_of(template: str) -> Behaviour:
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", template, re.DOTALL))
    takes_tools = bool(re.search(r"(?<![\w<'\"/])tools\b", code))
    if "think>" not in template:
        return Behaviour(takes_tools)
    return Behaviour(takes_tools, _opening(template), _opening(template, enable_thinking=False))


def _opening(template: str, **switches: Any) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # slow to import, and few templates think

    with contextlib.suppress(Exception):  # a template can raise anything
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        prompt = environment.from_string(as_plain_jinja(template)).render(
            messages=[{"role": "user", "content": "QUESTION"}], add_generation_prompt=True, strftime_now=str, **switches
        )
        return prompt.rpartition("QUESTION")[2].strip()
    return ""


def missing_tokens(source: Source, tokens: Collection[str]) -> frozenset[str]:
    """Only a tokenizer.json can show that one is missing. It is large, so the small files are searched first."""
    lacking = set(tokens)
    for name in ("tokenizer_config.json", "added_tokens.json", "tokenizer.json"):
        if lacking and name in source.files:
            content = source.read(name, 0, MAX_JSON_BYTES)
            lacking = {token for token in lacking if not any(text in content for text in _spellings(token))}
            if name == "tokenizer.json" and b'"vocab"' in content and len(content) < MAX_JSON_BYTES:
                return frozenset(lacking)
    return frozenset()


def _spellings(token: str) -> tuple[bytes, bytes]:
    return json.dumps(token).encode(), json.dumps(token, ensure_ascii=False).encode()
