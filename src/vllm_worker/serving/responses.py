"""The answers that HTTP mode and the local endpoint share."""

from typing import Any

import orjson
from aiohttp import web

_RETRY_AFTER_S = 5


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")


def error_response(error: dict[str, Any]) -> web.Response:
    """OpenAI's and Anthropic's clients obey x-should-retry; left to themselves, they retry every 5xx."""
    retry = {"x-should-retry": "true", "Retry-After": str(_RETRY_AFTER_S)} if error["retryable"] else None
    return json_response({"error": error}, error["status"], retry or {"x-should-retry": "false"})


def event_stream() -> web.StreamResponse:
    headers = {
        "Content-Type": "text/event-stream; charset=utf-8",
        "Cache-Control": "no-cache",
        "X-Accel-Buffering": "no",
    }
    return web.StreamResponse(headers=headers)
