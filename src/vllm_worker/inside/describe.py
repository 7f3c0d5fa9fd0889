"""Writes down what this vLLM offers, so that the worker can check a deployment without importing it."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

import torch
import transformers
import vllm
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.models import registry
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser
from vllm.tool_parsers import ToolParserManager
from vllm.transformers_utils.chat_templates.registry import CHAT_TEMPLATES_DIR
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from vllm_worker.engine.installation import is_portable
from vllm_worker.inside import contract
from vllm_worker.inside.patches import INSPECT_MODEL
from vllm_worker.inside.server import make_parser

_FIELD_TYPES = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
_KIND_BY_PARSER = {"int": "int", "float": "float", "human_readable_int": "int", "human_readable_int_or_auto": "int"}


def main(schema_path: str, fill_registry_cache: str = "") -> None:
    parser = make_parser()  # loads the plugins, which add to the lists below
    version_file = Path(vllm.__file__).with_name("_version.py")
    description = {
        "version": vllm.__version__,
        "version_file": str(version_file) if version_file.exists() else None,
        "device": "cuda" if torch.version.cuda else "cpu",
        "cuda_version": torch.version.cuda,
        "transformers_version": importlib.metadata.version("transformers"),
        "flags": dict(
            _flag(action, group.title)
            for group in parser._action_groups
            for action in group._group_actions
            if action.option_strings and action.dest != "help"
        ),
        "template_folders": [str(CHAT_TEMPLATES_DIR)],
        "reasoning_tokens": dict(_reasoning_tokens()),
        "request_fields": {
            "/v1/chat/completions": sorted(ChatCompletionRequest.model_fields),
            "/v1/completions": sorted(CompletionRequest.model_fields),
        },
        "names": {
            "architectures": sorted(registry.ModelRegistry.get_supported_archs()),
            "transformers_architectures": sorted(name for name in dir(transformers) if name[0].isupper()),
            "model_types": sorted({*CONFIG_MAPPING_NAMES, *_CONFIG_REGISTRY}),
            "quantizations": sorted(QUANTIZATION_METHODS),
            "tool_parsers": ToolParserManager.list_registered(),
            "reasoning_parsers": ReasoningParserManager.list_registered(),
        },
    }
    if fill_registry_cache:  # as an install does
        if breaches := contract.breaches():
            sys.exit(f"It lacks what the worker uses: {'; '.join(breaches)}")
        _fill_registry_cache()
    draft = Path(f"{schema_path}.{os.getpid()}")
    draft.write_text(json.dumps(description))
    draft.replace(schema_path)


def _flag(action: argparse.Action, group: str) -> tuple[str, dict[str, Any]]:
    name = next(option for option in action.option_strings if option.startswith("--"))
    choices = [str(choice) for choice in action.choices or () if choice is not None]
    aliases = [option for option in action.option_strings if option != name and not option.startswith("--no-")]
    return name[2:].replace("-", "_"), {"kind": _kind(action), "choices": choices, "aliases": aliases, "group": group}


def _kind(action: argparse.Action) -> str:
    if isinstance(action, argparse.BooleanOptionalAction):
        return "bool"
    if action.nargs == 0:
        return "switch"
    if action.nargs in ("+", "*"):
        return "list"
    if isinstance(action, argparse._AppendAction):
        return "repeated"
    parser_name = getattr(action.type, "__name__", "")
    if parser_name in _KIND_BY_PARSER:
        return _KIND_BY_PARSER[parser_name]
    # Most parsers are closures that say nothing, but the field that they fill has a type.
    annotation = _FIELD_TYPES.get(action.dest)
    members = get_args(annotation) if get_origin(annotation) not in (dict, list, None) else (annotation,)
    kinds = {get_origin(member) or member for member in members} - {type(None)}
    if kinds in ({int}, {float}):
        return "int" if kinds == {int} else "float"
    return "json" if parser_name == "parse_dataclass" or (dict in kinds and str not in kinds) else "text"


def _reasoning_tokens() -> Iterator[tuple[str, list[str]]]:
    """Of the parsers that stop the start if the vocabulary lacks their two tokens."""
    for name in ReasoningParserManager.list_registered():
        with contextlib.suppress(Exception):  # needs a missing library, or has tokens that depend on the tokenizer
            parser = ReasoningParserManager.get_reasoning_parser(name)
            if issubclass(parser, BaseThinkingReasoningParser):
                blank = parser.__new__(parser)
                yield name, [blank.start_token, blank.end_token]


def _fill_registry_cache() -> None:
    """On a miss, vLLM inspects the model's class in a new interpreter, which imports everything again."""
    INSPECT_MODEL.set(lambda inspect: inspect())
    for model in registry.ModelRegistry.models.values():
        with contextlib.suppress(Exception):  # needs a GPU or a missing library; inspected at start, if ever
            if is_portable(model._get_cache_filename()):
                model.inspect_model_cls()
