"""What a model's tokenizer files say: its chat template, and which tokens it lacks."""

import contextlib
import functools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from vllm_worker.config.template import as_plain_jinja
from vllm_worker.model.source import MAX_JSON_BYTES, Source, read_json, read_text

QUESTION = {"role": "user", "content": "QUESTION"}


@dataclass(frozen=True)
class Behaviour:
    """What a template does. Rendering it is slow, so each part waits until it is asked for."""

    template: str

    @functools.cached_property
    def takes_tools(self) -> bool:
        code = " ".join(re.findall(r"\{[{%].*?[%}]\}", self.template, re.DOTALL))
        return bool(re.search(r"(?<![\w<'\"/])tools\b", code))

    @functools.cached_property
    def prompt(self) -> str | None:
        return rendered(self.template, [QUESTION], add_generation_prompt=True)

    @functools.cached_property
    def opening(self) -> str:
        """The end of a prompt, where a reply that may think begins."""
        return _after_the_question(self.prompt) if "think>" in self.template else ""

    @functools.cached_property
    def opening_without_thinking(self) -> str:
        if "think>" not in self.template:
            return ""
        return _after_the_question(
            rendered(self.template, [QUESTION], add_generation_prompt=True, enable_thinking=False)
        )


def read_templates(source: Source, *, for_tools: bool = True) -> str | None:
    """Returns the default one and the one for tools, one after the other."""
    files = ["chat_template.jinja", *(["additional_chat_templates/tool_use.jinja"] if for_tools else [])]
    if source.files.intersection(files):
        return "".join(read_text(source, name) for name in files if name in source.files)
    names = ("default", "tool_use") if for_tools else ("default",)
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = read_json(source, name).get("chat_template")
        if isinstance(template, list):
            wanted = (entry for entry in template if isinstance(entry, dict) and entry.get("name") in names)
            return "".join(str(entry.get("template")) for entry in wanted)
        if isinstance(template, str):
            return template
    return None


behaviour_of = functools.lru_cache(maxsize=4)(Behaviour)


def rendered(template: str, messages: list[dict[str, str]], **variables: Any) -> str | None:
    """Renders it as Transformers does. Returns None if the template raises, as it can with anything."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # slow to import

    with contextlib.suppress(Exception):
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        tokens = {"bos_token": "", "eos_token": ""}
        return environment.from_string(as_plain_jinja(template)).render(
            tokens | variables, messages=messages, strftime_now=str
        )
    return None


def _after_the_question(prompt: str | None) -> str:
    return (prompt or "").rpartition(QUESTION["content"])[2].strip()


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
