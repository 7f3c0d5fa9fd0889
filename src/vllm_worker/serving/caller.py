"""The way back to one caller in HTTP mode, and the headers that pass between it and vLLM's app."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from aiohttp import web
from starlette.middleware.cors import CORSMiddleware

from vllm_worker import clock
from vllm_worker.config.front_end import FrontEnd
from vllm_worker.engine import protocol
from vllm_worker.jobs.calls import Headers
from vllm_worker.jobs.sse import Event
from vllm_worker.serving.responses import event_stream

_OF_ONE_CONNECTION = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "date", "server"),
    *("proxy-authorization", "proxy-authenticate", "accept-encoding", "content-encoding", "content-length"),
}
_KEEP_ALIVE = b": keep-alive\n\n"
_PIECE_BYTES = 2**16


def passing(headers: Iterable[tuple[str, str]], withheld: Collection[str] = ()) -> Headers:
    """Leaves out the headers of the connection, those of the worker's own protocol, and the names in `withheld`."""
    pairs = [(name.lower(), value.encode(errors="replace").decode()) for name, value in headers]
    named = {word.strip().lower() for name, value in pairs if name == "connection" for word in value.split(",")}
    dropped = {*_OF_ONE_CONNECTION, *protocol.HEADERS, *named, *withheld}
    return [(name, value) for name, value in pairs if name not in dropped]


def is_preflight(request: web.Request) -> bool:
    headers = request.headers
    return request.method == "OPTIONS" and "Origin" in headers and "Access-Control-Request-Method" in headers


async def cors_response(request: web.Request, front_end: FrontEnd) -> web.Response:
    """Asks the middleware that vLLM uses. A browser can so read the worker's own answers too, even with no engine."""
    messages: list[Mapping[str, Any]] = []

    async def keep(message: Mapping[str, Any]) -> None:
        messages.append(message)

    async def empty_app(scope: Any, receive: Any, send: Any) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": []})

    middleware = CORSMiddleware(
        empty_app,
        allow_origins=front_end.allowed_origins,
        allow_methods=front_end.allowed_methods,
        allow_headers=front_end.allowed_headers,
        allow_credentials=front_end.allow_credentials,
    )
    raw_headers = [(name.lower(), value) for name, value in request.raw_headers]
    await middleware({"type": "http", "method": request.method, "headers": raw_headers}, asyncio.Future, keep)
    headers = passing((name.decode(), value.decode(errors="replace")) for name, value in messages[0]["headers"])
    return web.Response(status=messages[0]["status"], headers=headers, body=messages[-1].get("body"))


class Caller:
    """Its methods raise CancelledError once the caller has left, or has stopped reading."""

    def __init__(self, request: web.Request, stall_s: float) -> None:
        self.response: web.StreamResponse | None = None  # once it is begun
        self._request = request
        self._stall_s = stall_s
        self._writing = asyncio.Lock()
        self._last_write_s = clock.now_s()

    async def send_events(self, events: list[Event]) -> None:
        """The headers go with the first, so that a failure before it has its true status."""
        await self.send(b"".join(event.encode() for event in events), event_stream())

    async def pass_on(self, status: int, content_type: str, content: bytes) -> None:
        await self.send(content, web.StreamResponse(status=status, headers={"Content-Type": content_type}))

    async def send_whole(self, whole: web.Response) -> None:
        assert isinstance(whole.body, bytes)
        response = web.StreamResponse(status=whole.status, headers=whole.headers)
        response.content_length = len(whole.body)
        await self.send(whole.body, response)

    async def keep_alive(self, interval_s: float) -> None:
        """Sends a comment whenever the stream has been silent for that long, also while it waits for an engine."""
        while True:
            await asyncio.sleep(self._last_write_s + interval_s - clock.now_s())
            if clock.now_s() >= self._last_write_s + interval_s:
                await self.send(_KEEP_ALIVE, event_stream())

    async def send(self, content: bytes, unless_begun: web.StreamResponse) -> None:
        async with self._writing:
            if self.response is None:
                self.response = unless_begun
            try:
                await self.response.prepare(self._request)
                for start in range(0, len(content), _PIECE_BYTES):
                    async with asyncio.timeout(self._stall_s):
                        await self.response.write(content[start : start + _PIECE_BYTES])
            except (ConnectionError, TimeoutError):
                self.hang_up()
                raise asyncio.CancelledError from None
            self._last_write_s = clock.now_s()

    async def end(self) -> web.StreamResponse:
        assert self.response is not None
        try:
            async with asyncio.timeout(self._stall_s):
                await self.response.write_eof()
        except (ConnectionError, TimeoutError):
            self.hang_up()
        return self.response

    def hang_up(self) -> None:
        if self._request.transport:
            self._request.transport.abort()
