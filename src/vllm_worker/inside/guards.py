"""The feature `guards`: stops two kinds of request that would slow all others, and that only vLLM can recognise.

Every request of a batch waits for each one's grammar, and an ambiguous grammar gets slower with each token.

vLLM validates /v1/responses by trying every kind of item on every item, and keeps every error. That takes 4 ms and 2 MB
for each bad item, on the event loop.
"""

import argparse
import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from vllm_worker.inside import features
from vllm_worker.inside.features import App, AsgiMessage, Feature, Hook, Receive, Send

_GRAMMAR = "vllm.v1.structured_output.backend_types:StructuredOutputGrammar"
_CREATE_GRAMMAR = Hook("vllm.v1.structured_output:StructuredOutputManager", "_create_grammar", ("request",))
_GRAMMAR_S_PER_TOKEN = 0.01
_MOST_GRAMMAR_DEBT_S = 1.0
_FEW_ITEMS = 8  # vLLM's own message is the better one, where it is cheap


class Guards(Feature):
    hooks = (
        _CREATE_GRAMMAR,
        Hook(_GRAMMAR, "fill_bitmask"),
        Hook(_GRAMMAR, "accept_tokens", ("request_id", "tokens")),
    )

    def configure(self, args: argparse.Namespace) -> None:
        features.add_middleware(args, ItemsMiddleware)

    def install(self) -> None:
        _CREATE_GRAMMAR.wrap_method(_create_with_budget)


def _create_with_budget(create: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """A grammar that keeps taking too much CPU time rejects its next token, on which vLLM ends that request alone."""
    grammar = create(*args, **kwargs)
    fill_bitmask = grammar.fill_bitmask
    accept_tokens = grammar.accept_tokens
    debt_s = 0.0

    def timed(call: Callable[..., Any], *args: Any) -> Any:
        nonlocal debt_s
        began_s = time.thread_time()
        result = call(*args)
        debt_s += time.thread_time() - began_s
        return result

    def accept_within_budget(request_id: str, tokens: list[int]) -> bool:
        nonlocal debt_s
        debt_s = max(0, debt_s - _GRAMMAR_S_PER_TOKEN * len(tokens))
        return debt_s <= _MOST_GRAMMAR_DEBT_S and bool(timed(accept_tokens, request_id, tokens))

    grammar.fill_bitmask = lambda *args: timed(fill_bitmask, *args)
    grammar.accept_tokens = accept_within_budget
    return grammar


@dataclass
class ItemsMiddleware:
    app: App

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope.get("path") != "/v1/responses":
            return await self.app(scope, receive, send)
        try:
            content = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        index = await _first_bad_item(json.loads(content).get("input"))
        if index is None:
            whole_body = {"type": "http.request", "body": content}
            return await self.app(scope, features.with_body_put_back(whole_body, receive), send)
        error = {"message": f"input.{index} is not a valid input item.", "param": "input"}
        return await JSONResponse({"error": error}, 400)(scope, receive, send)


async def _first_bad_item(items: object) -> int | None:
    if not isinstance(items, list) or len(items) <= _FEW_ITEMS:
        return None
    for index, item in enumerate(items):
        try:
            ResponsesRequest.model_validate({"input": [item]})
        except Exception:  # vLLM's validators raise errors of their own, too
            return index
        await asyncio.sleep(0)
    return None


FEATURE = Guards()
