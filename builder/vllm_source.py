"""vLLM's source package, which has what its wheel lacks: its Dockerfile, and its recipes for models."""

import ast
import io
import re
import subprocess
import tarfile
import tomllib
import urllib.request
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml
from uv import find_uv_bin

from vllm_worker.config.schema import Schema

ParserNames = tuple[str | None, str | None]  # for tools, and for reasoning


def unpack_source(version: str, folder: Path) -> Path:
    """Fetches it from where uv finds it, without building it."""
    command = [find_uv_bin(), "pip", "compile", "--quiet", "--no-deps", "--format", "pylock.toml", "-"]
    lock = tomllib.loads(subprocess.check_output(command, input=f"vllm=={version}", text=True))
    with urllib.request.urlopen(lock["packages"][0]["sdist"]["url"]) as response:
        content = response.read()
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"vllm-{version}"


def parsers_by_architecture(source: Path, schema: Schema) -> dict[str, ParserNames]:
    """Leaves out an architecture whose recipes differ, and a parser that only a plugin has."""
    architectures = _architectures_by_model(source)
    found: dict[str, set[ParserNames]] = defaultdict(set)
    for file in source.glob("recipes/models/*/*.yaml"):
        recipe = yaml.safe_load(file.read_text())
        arguments = _arguments(recipe)
        tool = _parser_in(arguments, "--tool-call-parser", schema.tool_parsers)
        reasoning = _parser_in(arguments, "--reasoning-parser", schema.reasoning_parsers)
        for variant in (recipe["model"], *recipe.get("variants", {}).values()):
            for architecture in architectures[variant.get("model_id", "")]:
                found[architecture].add((tool, reasoning))

    agreed = {architecture: choices.pop() for architecture, choices in found.items() if len(choices) == 1}
    return {architecture: names for architecture, names in agreed.items() if any(names)}


def _arguments(recipe: dict[str, Any]) -> str:
    words = list(recipe["model"].get("base_args") or ())
    for feature in ("tool_calling", "reasoning"):
        words += (recipe.get("features") or {}).get(feature, {}).get("args") or ()
    return " ".join(map(str, words))


def _parser_in(arguments: str, flag: str, offered: frozenset[str]) -> str | None:
    found = re.search(rf"{flag}[ =](\S+)", arguments)
    return found[1] if found and found[1] in offered else None


def _architectures_by_model(source: Path) -> dict[str, set[str]]:
    """A recipe names only its model. vLLM's tests list an example or two of each architecture."""
    architectures = defaultdict(set)
    for table in ast.walk(ast.parse((source / "tests/models/registry.py").read_text())):
        if not isinstance(table, ast.Dict):
            continue
        for name, examples in zip(table.keys, table.values, strict=True):
            if isinstance(name, ast.Constant) and isinstance(examples, ast.Call) and not _is_a_draft(examples):
                for model in re.findall(r"'([\w.-]+/[\w.-]+)'", ast.unparse(examples)):
                    architectures[model].add(str(name.value))
    return architectures


def _is_a_draft(examples: ast.Call) -> bool:
    return any(keyword.arg == "speculative_model" for keyword in examples.keywords)
