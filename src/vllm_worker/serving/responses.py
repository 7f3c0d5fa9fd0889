"""HTTP bodies and answers that HTTP mode and the local endpoint share."""

import base64
from email import policy
from email.parser import BytesHeaderParser
from typing import Any

import orjson
from aiohttp import web

from vllm_worker.failures import Failure, invalid_request
from vllm_worker.jobs.limits import check_raw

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


async def read_object(request: web.Request) -> dict[str, Any]:
    """Raises Failure."""
    try:
        return parse_body(await request.read(), request)
    except web.RequestPayloadError:
        raise broken_encoding() from None


def broken_encoding() -> Failure:
    return invalid_request("The body's encoding is broken.", "Send a JSON object.")


def parse_body(content: bytes, request: web.Request) -> dict[str, Any]:
    if is_form(content_type := request.headers.get("Content-Type", "")):
        return parse_form(content, content_type)
    check_raw(content)
    try:
        body = orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        message = f"The body is not valid JSON: {error.msg} at {error.pos}."
        raise invalid_request(message, "Send a JSON object.") from None
    if not isinstance(body, dict):
        raise invalid_request("The body is not a JSON object.", "Send a JSON object.")
    return body


_MOST_FIELDS = 100
_LISTS = ("timestamp_granularities", "include")


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def parse_form(content: bytes, content_type: str) -> dict[str, Any]:
    """The bytes are already read, within the limits on a body."""
    boundary = _headers(f"Content-Type: {content_type}".encode(errors="replace")).get_boundary("").encode()
    parts = (b"\r\n" + content).split(b"\r\n--" + boundary, _MOST_FIELDS)
    if not (boundary and parts[1:] and parts[-1].startswith(b"--")):
        raise invalid_request("The upload is not a whole multipart form.", "Send it as OpenAI's client does.")
    body: dict[str, Any] = {}
    for part in parts[1:-1]:
        head, _, value = part.partition(b"\r\n\r\n")
        name = str(_headers(head.strip()[:4096]).get_param("name", "", "content-disposition")).removesuffix("[]")
        if name == "file":
            body[name] = f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
        elif name in _LISTS:
            body.setdefault(name, []).append(value.decode(errors="replace"))
        else:
            body[name] = value.decode(errors="replace")
    return body


def _headers(text: bytes) -> Any:
    return BytesHeaderParser(policy=policy.compat32).parsebytes(text)
