"""HTTP to the engine, over its Unix socket."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import aiohttp
import orjson


class Client:
    def __init__(self, socket_path: Path) -> None:
        self._session = aiohttp.ClientSession(
            "http://engine",
            connector=aiohttp.UnixConnector(str(socket_path), limit=0, keepalive_timeout=3600),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"},
            # When this much waits unread, the socket fills and vLLM merges its outputs: slow uploads cost no memory.
            read_bufsize=2**16,
        )

    def request(self, path: str, body: dict[str, Any] | None) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, on which vLLM aborts the request."""
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the engine is down")
        if body is None:
            return self._session.get(path)
        return self._session.post(path, data=orjson.dumps(body))

    async def answers(self, path: str, body: dict[str, Any] | None = None) -> bool:
        try:
            async with self.request(path, body) as response:
                await response.read()
                return response.ok
        except aiohttp.ClientError:
            return False

    async def close(self) -> None:
        await self._session.close()
