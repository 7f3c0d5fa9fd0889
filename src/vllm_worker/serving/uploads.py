"""One upload to RunPod, tried again for as long as that is safe."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import aiohttp

CHUNK_PAUSES_S = (0.1, 0.25, 0.5, 1, 2, 4, 5, 5, 5)
RESULT_PAUSES_S = (*CHUNK_PAUSES_S, 10, 10, 20, 30)
_NOT_STORED = (408, 429, 500, 502, 503)  # with a 504, a proxy may have passed it on


@dataclass(eq=False)
class UploadError(Exception):
    reason: str
    status: int | None = None


async def upload(post: Callable[[], Awaitable[None]], pauses_s: Sequence[float], *, may_repeat: bool) -> None:
    """A dropped connection or a proxy's time-out leaves it open whether the body arrived. Then `may_repeat` decides."""
    for pause_s in (*pauses_s, None):
        try:
            return await post()
        except aiohttp.ClientResponseError as refusal:
            error = UploadError(f"HTTP {refusal.status}", refusal.status)
            try_again = refusal.status in _NOT_STORED or (refusal.status >= 500 and may_repeat)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            error = UploadError("no connection")
            try_again = True
        except (aiohttp.ClientError, TimeoutError):
            error = UploadError("a dropped connection")
            try_again = may_repeat
        if not try_again or pause_s is None:
            raise error
        await asyncio.sleep(pause_s)
