"""HTTP mode's own guards, on the real server. There is no engine: a request that is let in is told of a bad setting."""

import asyncio
import contextlib
import resource
from types import SimpleNamespace

import aiohttp
import psutil
import pytest

from benchmarks.rig import free_port
from tests.support.processes import CLI, Product
from vllm_worker.config.settings import Settings
from vllm_worker.failures import Failure
from vllm_worker.serving.http import HttpServer
from vllm_worker.serving.worker import Worker
from vllm_worker.supervision.supervisor import Supervisor

LET_IN = 500
REQUEST = b"GET /ping HTTP/1.1\r\nHost: a\r\n\r\n"


@contextlib.asynccontextmanager
async def server(**fields):
    async def refuse():
        raise Failure("invalid_config", "It is wrong.", "Mend it.")

    settings, port = Settings(**fields), free_port()
    launcher = SimpleNamespace(preparer=SimpleNamespace(prepare=refuse), close=lambda: asyncio.sleep(0))
    worker = Worker(Supervisor(launcher, settings), settings)
    running = asyncio.create_task(worker.run(lambda worker: HttpServer(worker).run(port)))
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
        while True:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                (await session.get("/ping")).release()
                break
        yield SimpleNamespace(
            session=session, worker=worker, connect=lambda: asyncio.open_connection("127.0.0.1", port)
        )
    worker.end()
    assert await running == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"Authorization": "Basic one"}, 401),
        ({"x-api-key": "on"}, 401),
        ({"x-api-key": "é"}, 401),
        ({"Authorization": "bearer  one"}, LET_IN),
        ({"Authorization": "Bearer the tenant's own", "X-API-Key": "two"}, LET_IN),
    ],
)
async def test_the_key(headers, status):
    async with server(api_key='["one", "two"]') as http, http.session.get("/v1/models", headers=headers) as response:
        assert response.status == status


@pytest.mark.parametrize("before", [b"", REQUEST], ids=["first", "second"])
async def test_headers_that_never_end_are_cut_off_even_if_they_trickle(before):
    async with server(client_stall_timeout=0.2) as http, asyncio.timeout(10):
        reader, writer = await http.connect()
        if before:
            writer.write(before)
            await reader.readuntil(b"\r\n\r\n")
        writer.write(b"GET /ping HTTP/1.1\r\nx: ")
        while not (reader.at_eof() or writer.is_closing()):
            writer.write(b"a")
            await asyncio.sleep(0.02)
        writer.close()


async def test_a_connection_may_be_idle_between_requests_but_not_before_the_first():
    async with server(client_stall_timeout=0.2) as http, asyncio.timeout(10):
        reader, writer = await http.connect()
        writer.write(REQUEST)
        await reader.readuntil(b"\r\n\r\n")
        silent, silent_writer = await http.connect()
        assert await silent.read() == b""
        writer.write(REQUEST)
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        writer.close()
        silent_writer.close()


async def test_large_requests_are_refused_once_memory_is_full_and_small_ones_never():
    async with server() as http:

        async def status_of(prompt):
            async with http.session.post("/v1/completions", json={"prompt": prompt}) as response:
                return response.status

        with http.worker.memory.share() as others:
            others.add(512_000_000)
            assert [await status_of("a" * 10**6), await status_of("a")] == [429, LET_IN]
        assert await status_of("a" * 10**6) == LET_IN


def test_the_limit_on_open_files_is_raised_as_vllm_raises_it():
    command = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *CLI, "http", "--port", str(free_port())]
    with Product(command, {"MODEL_NAME": "/no/such/folder"}) as worker:
        worker.wait_for_log("Listening on")
        soft, hard = psutil.Process(worker.process.pid).rlimit(resource.RLIMIT_NOFILE)
    assert soft == min(65535, hard)
