"""Writes down what this vLLM offers, so that the worker can check a deployment without importing it.

Only the flags are essential. Any other part that cannot be read is left empty, which switches its check off.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_origin
from unittest import mock

import torch
import transformers
import vllm
from vllm.engine.arg_utils import AsyncEngineArgs

from vllm_worker.config import vllm_variables
from vllm_worker.config.features import FEATURES
from vllm_worker.engine import protocol
from vllm_worker.inside import core, features

_FIELD_TYPES = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
_KIND_BY_PARSER = {"int": "int", "float": "float", "human_readable_int": "int", "human_readable_int_or_auto": "int"}
_REGISTRY = "vllm.model_executor.models.registry"
_IN_SUBPROCESS = features.Hook(_REGISTRY, "_run_in_subprocess", ("fn",))
_CALLS_OF_THE_CORE = (
    features.Hook(core.__name__, "setup_server", ("args", "reuse_port")),
    features.Hook(core.__name__, "build_async_engine_client", ("args",)),
    features.Hook(core.__name__, "build_and_serve", ("engine_client", "listen_address", "sock", "args")),
    features.Hook("vllm.v1.engine.async_llm:AsyncLLM", "errored"),
    features.Hook("vllm.v1.engine.async_llm:AsyncLLM", "get_supported_tasks"),
)
# The phases of a start, its memory, the dump of requests that is kept out of the log, and deaths.
_LOG_PHRASES = (
    "Loading model from scratch",
    "Model loading took",
    "Available KV cache memory",
    "init engine",
    "Dumping scheduler output",
    *protocol.FATAL_MESSAGES,
)

find = pkgutil.resolve_name


def main(schema_path: str, fill_registry_cache: str = "") -> None:
    parser = core.make_parser()  # loads the plugins, which add to the lists below
    actions = [(action, group.title) for group in parser._action_groups for action in group._group_actions]
    gaps: list[str] = []

    def read(what: str, reader: Callable[[], Any], otherwise: Any = ()) -> Any:
        try:
            return reader()
        except Exception as error:
            gaps.append(f"The {what} cannot be read: {error}.")
            return otherwise

    description = {
        "version": vllm.__version__,
        "device": "cuda" if torch.version.cuda else "cpu",
        "cuda_version": torch.version.cuda,
        "transformers_version": importlib.metadata.version("transformers"),
        "package_folders": [folder for folder in sys.path if Path(folder).is_dir()],
        "flags": dict(_flag(*pair) for pair in actions if pair[0].option_strings and pair[0].dest != "help"),
        "template_folders": read("folder of chat templates", _template_folders),
        "variables": read("kinds of vLLM's variables", _variables, {}),
        "reasoning_tokens": read("tokens of the reasoning parsers", _reasoning_tokens, {}),
        "least_capabilities": read("least cards of the quantizations", _least_capabilities, {}),
        "request_fields": read("fields of a request", _request_fields, {}),
        "names": {kind: sorted(read(kind.replace("_", " "), reader)) for kind, reader in _NAMES.items()},
    }
    if fill_registry_cache:
        read("model registry", _fill_registry_cache)
    description["gaps"] = [*gaps, *_missing_hooks(), *_missing_log_phrases()]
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
    if action.type is json.loads and not isinstance(action.default, list):
        return "json"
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


_NAMES: dict[str, Callable[[], Any]] = {
    "architectures": lambda: find(f"{_REGISTRY}:ModelRegistry").get_supported_archs(),
    "transformers_architectures": lambda: [name for name in dir(transformers) if name[0].isupper()],
    "model_types": lambda: {
        *find("transformers.models.auto.configuration_auto:CONFIG_MAPPING_NAMES"),
        *find("vllm.transformers_utils.config:_CONFIG_REGISTRY"),
    },
    "quantizations": lambda: find("vllm.model_executor.layers.quantization:QUANTIZATION_METHODS"),
    "tool_parsers": lambda: find("vllm.tool_parsers:ToolParserManager").list_registered(),
    "reasoning_parsers": lambda: find("vllm.reasoning:ReasoningParserManager").list_registered(),
}


def _variables() -> dict[str, str]:
    """vLLM's list has a function for each, which reads it from the environment."""

    def read(name: str, text: str) -> object:
        with mock.patch.dict(os.environ, {name: text}), contextlib.suppress(Exception):
            return readers[name]()
        return None

    readers = find("vllm.envs:environment_variables")
    kinds = {name: vllm_variables.kind_of(partial(read, name)) for name in readers if name.startswith("VLLM_")}
    return {name: kind for name, kind in kinds.items() if kind}


def _least_capabilities() -> dict[str, float]:
    found = {}
    for method in _NAMES["quantizations"]():
        with contextlib.suppress(Exception):  # it needs a missing library, or goes by the checkpoint
            config = find("vllm.model_executor.layers.quantization:get_quantization_config")(method)
            found[method] = config.get_min_capability() / 10
    return found


def _template_folders() -> list[str]:
    return [str(find("vllm.transformers_utils.chat_templates.registry:CHAT_TEMPLATES_DIR"))]


def _request_fields() -> dict[str, list[str]]:
    """Reads the types that vLLM's routers declare for their bodies."""
    package = Path(vllm.__file__).parent
    fields = {}
    for file in package.glob("entrypoints/**/api_router.py"):
        with contextlib.suppress(Exception):  # it needs a missing library, or makes its router later
            for route in find(".".join(["vllm", *file.relative_to(package).with_suffix("").parts]) + ":router").routes:
                if getattr(route, "body_field", None):
                    fields[route.path] = sorted(set(_fields_of(route.body_field.field_info.annotation)))
    if "/v1/chat/completions" not in fields:
        raise LookupError("no router declares a chat request")
    return fields


def _fields_of(annotation: Any) -> Iterator[str]:
    """Takes a model, or a union of several."""
    yield from getattr(annotation, "model_fields", ())
    for member in get_args(annotation):
        yield from _fields_of(member)


def _reasoning_tokens() -> dict[str, list[str]]:
    """Returns the two tokens of each parser that stops the start if the vocabulary lacks them."""
    manager = find("vllm.reasoning:ReasoningParserManager")
    needs_tokens = find("vllm.reasoning.basic_parsers:BaseThinkingReasoningParser")
    tokens = {}
    for name in manager.list_registered():
        with contextlib.suppress(Exception):  # needs a missing library, or has tokens that depend on the tokenizer
            parser = manager.get_reasoning_parser(name)
            if issubclass(parser, needs_tokens):
                blank = parser.__new__(parser)
                tokens[name] = [blank.start_token, blank.end_token]
    return tokens


def _fill_registry_cache() -> None:
    """On a miss, vLLM inspects the model's class in a new interpreter, which imports everything again."""
    _IN_SUBPROCESS.check()
    _IN_SUBPROCESS.set(lambda inspect: inspect())
    for model in find(f"{_REGISTRY}:ModelRegistry").models.values():
        with contextlib.suppress(Exception):  # needs a GPU or a missing library; inspected at start, if ever
            if protocol.is_portable(model._get_cache_filename()):
                model.inspect_model_cls()
    for entry in Path(os.environ["VLLM_CACHE_ROOT"], "modelinfos").glob("*"):
        entry.chmod(0o644)  # vLLM makes them private, and the image may run as another user


def _missing_hooks() -> Iterator[str]:
    for call in _CALLS_OF_THE_CORE:
        try:
            call.check()
        except features.StepAsideError as error:
            yield f"The plain core may not start: {error}."
    for name in FEATURES:
        try:
            features.checked(name)
        except Exception as error:
            yield f"The feature {name} steps aside: {features.reason_of(error)}."


def _missing_log_phrases() -> list[str]:
    package = Path(vllm.__file__).parent
    files = [*(package / "v1").rglob("*.py"), *(package / "logging_utils").rglob("*.py")]
    source = "".join(path.read_text() for path in files)
    return [f"vLLM no longer logs {phrase!r}." for phrase in _LOG_PHRASES if phrase not in source]
