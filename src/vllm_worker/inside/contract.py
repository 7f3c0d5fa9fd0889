"""Checks what the other modules here use of vLLM, short of running a model. Prints one line for each breach."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.config import CacheConfig
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.request import StructuredOutputRequest

from vllm_worker.inside import evidence, overlap, patches, server, streams

_LOG_LINES = ("Loading model from scratch", "Model loading took", "Available KV cache memory", "init engine")


def breaches() -> list[str]:
    for name in overlap.APP_MODULES:
        importlib.import_module(name)
    return [*patches.breaches(on_cpu=not torch.version.cuda), *_calls(), *_members(), *_log_lines()]


def main(*arguments: str) -> None:
    found = breaches()
    try:
        server.parse(list(arguments))
    except server.BadArgumentsError as error:
        found.append(str(error))
    for breach in found:
        print(f"BREACH {breach}")
    sys.exit(bool(found))


def _calls() -> Iterator[str]:
    calls: list[tuple[Any, int, dict[str, None]]] = [  # the function, its positional arguments, its keywords
        (vars(server)["setup_server"], 1, {"reuse_port": None}),
        (vars(server)["build_async_engine_client"], 1, {}),
        (vars(server)["build_and_serve"], 4, {}),
        (vars(server)["configure_logging_from_args"], 1, {}),
        (vars(streams)["Logprob"], 3, {}),
        (vars(streams)["IncrementalDetokenizer"].from_new_request, 2, {}),
        (vars(streams)["IncrementalDetokenizer"].update, 3, {}),
        (vars(streams)["IncrementalDetokenizer"].get_next_output_text, 2, {"delta": None}),
        (vars(streams)["CompletionOutput"], 5, {"finish_reason": None, "stop_reason": None}),
        (vars(streams)["RequestOutput"], 6, {}),
    ]
    for function, positional, keywords in calls:
        try:
            inspect.signature(function).bind(*[None] * positional, **keywords)
        except TypeError as error:
            yield f"{function.__qualname__}: {error}"


def _members() -> Iterator[str]:
    wanted = (
        ("AsyncLLMEngine", dir(AsyncLLMEngine), ("errored", "get_supported_tasks")),
        ("SamplingParams", dir(vllm.SamplingParams), ("clone", "extra_args", "min_tokens", *streams.NEEDS_HISTORY)),
        ("CacheConfig", [field.name for field in dataclasses.fields(CacheConfig)], ("kv_cache_size_tokens",)),
        ("RequestState", list(inspect.signature(RequestState).parameters), ("max_tokens_param",)),
        ("StructuredOutputRequest", dir(StructuredOutputRequest), ("grammar", "reasoning_ended")),
        ("StructuredOutputGrammar", dir(StructuredOutputGrammar), ("fill_bitmask", "accept_tokens")),
    )
    yield from (f"{owner} has no {name}" for owner, present, names in wanted for name in names if name not in present)


def _log_lines() -> Iterator[str]:
    source = "".join(path.read_text() for path in (Path(vllm.__file__).parent / "v1").rglob("*.py"))
    yield from (
        f"vLLM no longer logs {line!r}" for line in (*_LOG_LINES, *evidence.FATAL_MESSAGES) if line not in source
    )
