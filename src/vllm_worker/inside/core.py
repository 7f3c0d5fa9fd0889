"""The worker's changes inside EngineCore's process."""

import copy
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from vllm_worker.engine.protocol import RESUME_TOKEN_IDS
from vllm_worker.inside import evidence, hold
from vllm_worker.inside.patches import ADVANCE_GRAMMAR, CREATE_GRAMMAR, SIZE_KV_CACHE

# Every request of a batch waits for each one's grammar, and an ambiguous grammar gets slower with each token.
_GRAMMAR_S_PER_TOKEN = 0.01
_MOST_GRAMMAR_DEBT_S = 1.0


def install() -> None:
    hold.install()
    SIZE_KV_CACHE.wrap(_note_kv_bytes)
    CREATE_GRAMMAR.wrap(_create_grammar)


def _note_kv_bytes(size: Callable[..., Any], config: Any, specs: Any, available_bytes: list[int], *rest: Any) -> Any:
    evidence.kv_bytes_file().write_text(str(int(min(available_bytes))))
    return size(config, specs, available_bytes, *rest)


def _create_grammar(create: Callable[..., Any], manager: Any, request: Any, *backend: Any) -> Any:
    grammar = create(request, *backend) if backend else create(manager, request)  # a static method in vLLM 0.35
    if resumed := (request.sampling_params.extra_args or {}).get(RESUME_TOKEN_IDS):
        _advance(manager, request, grammar, resumed)
    _put_on_a_budget(grammar)
    return grammar


def _advance(manager: Any, request: Any, grammar: Any, token_ids: list[int]) -> None:
    """Shows the manager the request as it was before the crash: it knows where reasoning ends and grammar begins."""
    state = copy.copy(request.structured_output_request)
    state.grammar = grammar
    as_it_was = SimpleNamespace(
        request_id=request.request_id,
        use_structured_output=True,
        structured_output_request=state,
        prompt_token_ids=request.prompt_token_ids[: -len(token_ids)],
        all_token_ids=list(request.prompt_token_ids),
        _all_token_ids=list(request.prompt_token_ids),
    )
    if not ADVANCE_GRAMMAR.original()(manager, as_it_was, token_ids):
        raise ValueError("The grammar does not accept the tokens so far.")
    request.structured_output_request.reasoning_ended = state.reasoning_ended


def _put_on_a_budget(grammar: Any) -> None:
    """A grammar that keeps taking too much CPU time rejects its next token, on which vLLM ends that request alone."""
    fill_bitmask, accept_tokens, debt_s = grammar.fill_bitmask, grammar.accept_tokens, 0.0

    def timed(call: Callable[..., Any], *args: Any) -> Any:
        nonlocal debt_s
        began_s = time.thread_time()
        result = call(*args)
        debt_s += time.thread_time() - began_s
        return result

    def accept_within_budget(request_id: str, token_ids: list[int]) -> bool:
        nonlocal debt_s
        debt_s = max(0, debt_s - _GRAMMAR_S_PER_TOKEN * len(token_ids))
        return debt_s <= _MOST_GRAMMAR_DEBT_S and bool(timed(accept_tokens, request_id, token_ids))

    grammar.fill_bitmask = lambda *args: timed(fill_bitmask, *args)
    grammar.accept_tokens = accept_within_budget
