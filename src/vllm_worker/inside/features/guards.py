"""The feature `guards`: stops kinds of request that would harm all others, and that only vLLM can recognise.

Every request of a batch waits for each one's grammar, and an ambiguous grammar gets slower with each token.

A NaN in one request's audio or embeddings reaches the others of its batch, and later ones through the KV cache.
"""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from vllm_worker.engine import protocol
from vllm_worker.inside import features
from vllm_worker.inside.features import Feature, Hook

_GRAMMAR = "vllm.v1.structured_output.backend_types:StructuredOutputGrammar"
_CREATE_GRAMMAR = Hook("vllm.v1.structured_output:StructuredOutputManager", "_create_grammar", ("request",))
_PARSE_MEDIA = Hook("vllm.multimodal.parse:MultiModalDataParser", "parse_mm_data", ("mm_data",))
_LOAD_EMBEDS = Hook(("vllm.renderers.embed_utils", "vllm.utils.sparse_utils"), "safe_to_dense")
_MOST_GRAMMAR_DEBT_S = 1.0
_LARGEST_SAMPLE = 2.0**32  # some programs write whole numbers as floats
_LARGEST_EMBEDDING = torch.finfo(torch.float16).max


class Guards(Feature):
    hooks = (
        _CREATE_GRAMMAR,
        _PARSE_MEDIA,
        _LOAD_EMBEDS,
        Hook(_GRAMMAR, "fill_bitmask"),
        Hook(_GRAMMAR, "accept_tokens", ("request_id", "tokens")),
    )

    def install(self) -> None:
        _CREATE_GRAMMAR.wrap_method(_create_with_budget)
        _PARSE_MEDIA.wrap_method(lambda parse, parser, mm_data, **kwargs: parse(_finite(mm_data), **kwargs))
        _LOAD_EMBEDS.wrap(lambda load, *args, **kwargs: _finite(load(*args, **kwargs)))


def _finite(data: Any) -> Any:
    if not _is_finite(data):
        raise features.RefusedRequestError(
            "The request's audio or embeddings hold a number that is NaN, infinite or huge."
        )
    return data


def _is_finite(data: Any) -> bool:
    """A comparison with NaN is false."""
    if isinstance(data, torch.Tensor):
        if not (data.is_floating_point() and data.numel()):
            return True
        return bool(data.float().abs().max() <= _LARGEST_EMBEDDING)  # torch has no maximum of FP8 values
    if isinstance(data, numpy.ndarray):
        return not (data.dtype.kind == "f" and data.size) or bool(numpy.abs(data).max() <= _LARGEST_SAMPLE)
    if isinstance(data, Mapping):
        return all(map(_is_finite, data.values()))
    if isinstance(data, list | tuple):
        return all(map(_is_finite, data))
    return not isinstance(data, float) or abs(data) <= _LARGEST_SAMPLE


def _create_with_budget(create: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """A grammar that keeps taking too much CPU time rejects its next token, on which vLLM ends that request alone."""
    grammar = create(*args, **kwargs)
    fill_bitmask = grammar.fill_bitmask
    accept_tokens = grammar.accept_tokens
    allowed_s = float(os.environ[protocol.GRAMMAR_MS_VARIABLE]) / 1000
    debt_s = 0.0

    def timed(call: Callable[..., Any], *args: Any) -> Any:
        nonlocal debt_s
        began_s = time.thread_time()
        result = call(*args)
        debt_s += time.thread_time() - began_s
        return result

    def accept_within_budget(request_id: str, tokens: list[int]) -> bool:
        nonlocal debt_s
        debt_s = max(0, debt_s - allowed_s * len(tokens))
        return debt_s <= _MOST_GRAMMAR_DEBT_S and bool(timed(accept_tokens, request_id, tokens))

    grammar.fill_bitmask = lambda *args: timed(fill_bitmask, *args)
    grammar.accept_tokens = accept_within_budget
    return grammar


FEATURE = Guards()
