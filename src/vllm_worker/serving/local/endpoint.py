"""The local endpoint's server."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from vllm_worker.failures import Failure
from vllm_worker.serving.local.board import Board
from vllm_worker.serving.local.client_api import ClientApi
from vllm_worker.serving.local.worker_api import WorkerApi
from vllm_worker.serving.responses import error_response

_MAX_BODY_BYTES = 21_000_000


@dataclass(frozen=True)
class Endpoint:
    url: str
    board: Board


@asynccontextmanager
async def local_endpoint(port: int = 0, middlewares: Iterable[Middleware] = ()) -> AsyncIterator[Endpoint]:
    """On loopback only: it checks no key. Tests and benchmarks add delays and faults through `middlewares`."""
    board = Board()
    app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[*middlewares, _report_failures])
    app.add_routes([*WorkerApi(board).routes(), *ClientApi(board).routes()])
    # A heartbeat names every job in its URL.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2, max_line_size=2**17)
    await runner.setup()
    sweeping = asyncio.create_task(_sweep(board))
    try:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
        yield Endpoint(f"http://127.0.0.1:{runner.addresses[0][1]}", board)
    finally:
        sweeping.cancel()
        await runner.cleanup()


@web.middleware
async def _report_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Failure as failure:
        return error_response(failure.to_dict())


async def _sweep(board: Board) -> None:
    while True:
        await asyncio.sleep(0.5)
        board.sweep()
