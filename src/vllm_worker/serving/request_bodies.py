"""From the bytes of an HTTP request to its body, for HTTP mode and the local endpoint."""

import base64
from typing import Any

import orjson
import python_multipart
from aiohttp import web
from python_multipart.multipart import Field, File, MultipartState

from vllm_worker.failures import Failure, invalid_request
from vllm_worker.jobs.limits import check_raw, with_whole_characters


async def read_object(request: web.Request) -> dict[str, Any]:
    """Raises Failure."""
    try:
        return parse_body(await request.read(), request)
    except web.RequestPayloadError:
        raise broken_encoding() from None


def broken_encoding() -> Failure:
    return invalid_request("The body's encoding is broken.", "Send a JSON object.")


def parse_body(content: bytes, request: web.Request, most_bytes: int = 0) -> dict[str, Any]:
    if request.content_type == "multipart/form-data":
        return parse_form(content, request.headers["Content-Type"])
    check_raw(content, most_bytes)
    try:
        body = orjson.loads(with_whole_characters(content.removeprefix(b"\xef\xbb\xbf")))
    except orjson.JSONDecodeError as error:
        message = f"The body is not valid JSON: {error.msg} at {error.pos}."
        raise invalid_request(message, "Send a JSON object.") from None
    if not isinstance(body, dict):
        raise invalid_request("The body is not a JSON object.", "Send a JSON object.")
    return body


_MOST_FIELDS = 100


_LISTS = ("timestamp_granularities", "include")


def parse_form(content: bytes, content_type: str) -> dict[str, Any]:
    """Reads OpenAI's multipart upload into the body of an audio job. The bytes are within the limits on a body."""
    parts: list[Field | File] = []

    def keep(part: Field | File) -> None:
        parts.append(part)
        if len(parts) > _MOST_FIELDS:
            raise invalid_request(
                f"The upload has more than {_MOST_FIELDS} fields.", "Send it as OpenAI's client does."
            )

    try:
        headers = {"Content-Type": content_type.encode(errors="replace")}
        parser = python_multipart.create_form_parser(headers, keep, keep, {"MAX_MEMORY_FILE_SIZE": len(content)})
        parser.write(content)
        is_whole = getattr(parser.parser, "state", None) == MultipartState.END
    except ValueError:
        is_whole = False
    if not is_whole:
        raise invalid_request("The upload is not a whole multipart form.", "Send it as OpenAI's client does.")
    body: dict[str, Any] = {}
    for part in parts:
        name = (part.field_name or b"").decode(errors="replace").removesuffix("[]")
        value = (part.value or b"") if isinstance(part, Field) else _content_of(part)
        if name == "file":
            body[name] = f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
        elif name in _LISTS:
            body.setdefault(name, []).append(value.decode(errors="replace"))
        else:
            body[name] = value.decode(errors="replace")
    return body


def _content_of(file: File) -> bytes:
    file.file_object.seek(0)
    return file.file_object.read()
