"""One caller's connection in HTTP mode. aiohttp itself would wait for a request's headers for ever."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler


class Connection(web.RequestHandler):
    """It is cut off if its headers take too long. One that is idle between two requests may stay."""

    def __init__(self, server: web.Server, headers_timeout_s: float) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self._headers_timeout_s = headers_timeout_s
        self._cut_off: asyncio.TimerHandle | None = None
        self._has_headers = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        if data and not self._has_headers:
            self._start_timer()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    @contextmanager
    def handling_a_request(self) -> Iterator[None]:
        self._stop_timer()
        self._has_headers = True
        try:
            yield
        finally:
            self._has_headers = False

    def _start_timer(self) -> None:
        if self._cut_off is None:
            self._cut_off = asyncio.get_running_loop().call_later(self._headers_timeout_s, self.force_close)

    def _stop_timer(self) -> None:
        if self._cut_off:
            self._cut_off.cancel()
            self._cut_off = None


@web.middleware
async def note_headers(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.protocol
    assert isinstance(connection, Connection)
    with connection.handling_a_request():
        return await handler(request)
