"""Refuses a bad item of /v1/responses before vLLM's own validation meets it.

That tries every kind of item on every item, and keeps every error: 4 ms and 2 MB for each `{}`, on the event loop.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import JSONResponse
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from vllm_worker.inside.tape import AsgiMessage, Receive, Send

_FEW_ITEMS = 8  # vLLM's own message is the better one, where it is cheap


class ItemsMiddleware:
    def __init__(self, app: Callable[[AsgiMessage, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        if scope.get("path") != "/v1/responses":
            return await self._app(scope, receive, send)
        content = await Request(scope, receive).body()
        if (index := await _first_bad_item(json.loads(content).get("input"))) is not None:
            error = {"message": f"input.{index} is not a valid input item.", "param": "input"}
            await JSONResponse({"error": error}, 400)(scope, receive, send)
            return None
        unread = [{"type": "http.request", "body": content}]

        async def receive_again() -> AsgiMessage:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)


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
