"""One bound on the bytes that all requests hold together: their bodies, and the media that they name."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_worker.config.settings import Settings

_SMALL_REQUEST_BYTES = 2**18  # always let in, so that a few large requests cannot shut out the usual one
_LARGEST_BODIES = 16
_LARGEST_MEDIA = 8


def limit_bytes(settings: Settings) -> int:
    return max(_LARGEST_BODIES * settings.max_request_bytes, _LARGEST_MEDIA * settings.max_media_bytes)


class RequestMemory:
    """The oldest large request may always grow. Otherwise all of them could wait for each other."""

    def __init__(self, max_bytes: float = float("inf")) -> None:
        self._max_bytes = max_bytes
        self._held_bytes = 0
        self._large: list[Share] = []  # oldest first
        self._has_shrunk = asyncio.Event()

    @property
    def free_bytes(self) -> float:
        return self._max_bytes - self._held_bytes

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.resize(share, 0)

    def has_room(self, share: "Share", more_bytes: int) -> bool:
        if share.size_bytes + more_bytes <= _SMALL_REQUEST_BYTES:
            return True
        if not self._large or self._large[0] is share:
            return True
        return self._held_bytes + more_bytes <= self._max_bytes

    async def wait_for_room(self, share: "Share", more_bytes: int) -> None:
        while not self.has_room(share, more_bytes):
            await self._has_shrunk.wait()

    def resize(self, share: "Share", size_bytes: int) -> None:
        before_bytes = share.size_bytes
        share.size_bytes = size_bytes
        self._held_bytes += size_bytes - before_bytes

        if before_bytes <= _SMALL_REQUEST_BYTES < size_bytes:
            self._large.append(share)
        elif size_bytes <= _SMALL_REQUEST_BYTES < before_bytes:
            self._large.remove(share)
        if size_bytes < before_bytes:
            self._has_shrunk.set()
            self._has_shrunk.clear()


class Share:
    """What one request holds. Made by itself, it has no bound."""

    def __init__(self, memory: RequestMemory | None = None) -> None:
        self.size_bytes = 0
        self._memory = memory or RequestMemory()

    def has_room(self, more_bytes: int) -> bool:
        return self._memory.has_room(self, more_bytes)

    async def wait_for_room(self, more_bytes: int) -> None:
        await self._memory.wait_for_room(self, more_bytes)

    def add(self, more_bytes: int) -> None:
        self._memory.resize(self, self.size_bytes + more_bytes)
