"""HTTP to the engine, over its Unix socket, and the request that shows that it works."""

import asyncio
import base64
import contextlib
import errno
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from multidict import CIMultiDict

from vllm_worker.engine.protocol import ENVELOPE_HEADER, OWN_HEADER
from vllm_worker.failures import Code, Failure, invalid_request

Content = bytes | aiohttp.FormData | None

_UPLOAD_ROUTES = "/v1/audio/"
_METRICS_TIMEOUT_S = 5
_CLOSE_TIMEOUT_S = 1
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN)


@dataclass(eq=False)
class NoAnswerError(Exception):
    """The engine gave no usable answer. `failure` stands unless the engine turns out to be down."""

    failure: Failure
    by_vllm: bool = False  # it said so itself, rather than break off


def broken_off(error: Exception) -> Exception:
    """Returns what a job makes of an error of its connection to the engine."""
    if isinstance(error, ShortageError):
        fix = "Retry. If it recurs, lower MAX_QUEUED_REQUESTS or MAX_CONCURRENCY."
        return Failure(Code.WORKER_BUSY, f"The worker cannot open another connection ({error}).", fix)
    return no_answer(f"broke off its answer ({type(error).__name__})")


def no_answer(what: str, *, by_vllm: bool = False) -> NoAnswerError:
    fix = "Retry. If it happens again, look in the worker's log for vLLM's error."
    return NoAnswerError(Failure(Code.INTERNAL_ERROR, f"The engine {what}.", fix), by_vllm)


class EngineGoneError(aiohttp.ClientConnectionError):
    """The worker has hung up on the engine, as it is down."""


class ShortageError(aiohttp.ClientConnectionError):
    """The worker lacks a file descriptor or memory for a connection. That says nothing about the engine."""


class Client:
    """No wait on the engine outlasts `hang_up`, whatever the socket says. Another process may hold that open."""

    def __init__(self, socket_path: Path) -> None:
        self._session = aiohttp.ClientSession(
            "http://engine",
            connector=aiohttp.UnixConnector(str(socket_path), limit=0, keepalive_timeout=3600),
            timeout=aiohttp.ClientTimeout(total=None),
            skip_auto_headers=("Accept-Encoding",),
            max_field_size=2**20,  # embeddings as bytes have their shapes in a header
            cookie_jar=aiohttp.DummyCookieJar(),
            # When this much waits unread, the socket fills and vLLM merges its outputs: slow uploads cost no memory.
            read_bufsize=2**16,
        )
        self._has_hung_up = False
        self._waits_for_headers: list[asyncio.Timeout] = []
        self._open_responses: list[aiohttp.ClientResponse] = []

    def request(
        self,
        path: str,
        body: dict[str, Any] | None,
        headers: Mapping[str, str] | None = None,
        envelope: dict[str, Any] | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """With no headers, it is the worker's own. Leaving the block early closes the connection, which aborts it."""
        all_headers = CIMultiDict({OWN_HEADER: "1"} if headers is None else headers)
        all_headers.popall("Content-Type", None)
        if body is None:
            return self.forward("GET", path, None, all_headers)
        if path.startswith(_UPLOAD_ROUTES):
            return self.forward("POST", path, _as_form(body), all_headers)

        content = orjson.dumps(body)
        all_headers["Content-Type"] = "application/json"
        if envelope:
            front = orjson.dumps(envelope)
            content = front + content
            all_headers[ENVELOPE_HEADER] = str(len(front))
        return self.forward("POST", path, content, all_headers)

    @contextlib.asynccontextmanager
    async def forward(
        self, method: str, target: str, content: Content, headers: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        response = await self._send(method, target, content, headers)
        self._open_responses.append(response)
        try:
            if self._has_hung_up:  # just as the headers came
                _break_off(response)
            yield response
        finally:
            self._open_responses.remove(response)
            response.release()

    async def _send(
        self, method: str, target: str, content: Content, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        if self._has_hung_up:
            raise EngineGoneError
        wait = asyncio.timeout(None)
        self._waits_for_headers.append(wait)
        try:
            async with wait:
                return await self._session.request(method, target, data=content, headers=headers, allow_redirects=False)
        except TimeoutError:
            raise EngineGoneError from None
        except aiohttp.ClientOSError as error:
            if error.errno in _SHORTAGES:
                raise ShortageError(os.strerror(error.errno)) from error
            raise
        finally:
            self._waits_for_headers.remove(wait)

    async def metrics(self) -> str:
        """Returns vLLM's Prometheus text, or nothing if it does not answer."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_METRICS_TIMEOUT_S), self.request("/metrics", None) as response:
                return await response.text() if response.ok else ""
        return ""

    async def answers(self, path: str, body: dict[str, Any] | None = None) -> bool:
        try:
            async with self.request(path, body) as response:
                await response.read()
                return response.ok
        except aiohttp.ClientError:
            return False

    async def is_alive(self) -> bool:
        """Only the engine's own error counts as a no."""
        try:
            async with self.request("/health", None) as response:
                return response.ok
        except ShortageError:
            return True
        except aiohttp.ClientError:
            return False

    def hang_up(self) -> None:
        """From now on, each wait and each new request raises EngineGoneError."""
        if self._has_hung_up:
            return
        self._has_hung_up = True
        for wait in self._waits_for_headers:
            wait.reschedule(0)
        for response in self._open_responses:
            _break_off(response)

    async def close(self) -> None:
        self.hang_up()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):  # aiohttp waits until all that was written has been read
                await self._session.close()


def _break_off(response: aiohttp.ClientResponse) -> None:
    if not response.content.is_eof():  # an answer that has arrived whole needs no engine
        response.content.set_exception(EngineGoneError())


def _as_form(body: dict[str, Any]) -> aiohttp.FormData:
    """Makes OpenAI's upload from a body whose `file` is a data: URL."""
    form = aiohttp.FormData(quote_fields=False)
    for name, value in body.items():
        if name == "file":
            form.add_field(name, _decoded(value), filename="audio")
        elif isinstance(value, list) and name.isidentifier():
            for item in value:
                form.add_field(f"{name}[]" if name == "timestamp_granularities" else name, _as_text(item))
        elif value is not None and name.isidentifier():
            form.add_field(name, _as_text(value))
    return form


def _decoded(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2] + "==")
    except ValueError:
        raise invalid_request("file is not valid base64.", "Encode the audio again.", "file") from None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
