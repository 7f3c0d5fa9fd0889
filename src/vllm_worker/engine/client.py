"""HTTP to the engine, over its Unix socket, and the request that shows that it works."""

import base64
import io
import itertools
import wave
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from vllm_worker.engine.protocol import ENVELOPE_HEADER, NOTICE_HEADER, Facts
from vllm_worker.failures import invalid_request

_UPLOAD_ROUTES = "/v1/audio/"


class Client:
    def __init__(self, socket_path: Path) -> None:
        self._session = aiohttp.ClientSession(
            "http://engine",
            connector=aiohttp.UnixConnector(str(socket_path), limit=0, keepalive_timeout=3600),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            # When this much waits unread, the socket fills and vLLM merges its outputs: slow uploads cost no memory.
            read_bufsize=2**16,
        )
        self._numbers = itertools.count()
        self._on_ending: dict[int, Callable[[], None]] = {}

    @contextmanager
    def notice(self, seconds: float, on_ending: Callable[[], None]) -> Iterator[dict[str, str]]:
        """Gives the headers of a request whose end is to be announced so long ahead."""
        number = next(self._numbers)
        self._on_ending[number] = on_ending
        try:
            yield {NOTICE_HEADER: f"{number} {seconds:.4f}"} if seconds else {}
        finally:
            del self._on_ending[number]

    def announce_ends(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if on_ending := self._on_ending.get(number):
                on_ending()

    def request(
        self,
        path: str,
        body: dict[str, Any] | None,
        headers: Mapping[str, str] | None = None,
        envelope: dict[str, Any] | None = None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, on which vLLM aborts the request."""
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the engine is down")
        if body is None:
            return self._session.get(path)
        if path.startswith(_UPLOAD_ROUTES):
            return self._session.post(path, data=_as_form(body), headers=headers)
        front = orjson.dumps(envelope) if envelope else b""
        framing = {"Content-Type": "application/json", ENVELOPE_HEADER: str(len(front))}
        return self._session.post(path, data=front + orjson.dumps(body), headers={**(headers or {}), **framing})

    async def answers(self, path: str, body: dict[str, Any] | None = None) -> bool:
        try:
            async with self.request(path, body) as response:
                await response.read()
                return response.ok
        except aiohttp.ClientError:
            return False

    async def close(self) -> None:
        await self._session.close()


def _as_form(body: dict[str, Any]) -> aiohttp.FormData:
    """OpenAI's upload, from a body whose `file` is a data: URL."""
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


_WORDS = 100
_POOLING_ROUTES = {"embed": "/v1/embeddings", "classify": "/classify"}


def trial_for(facts: Facts, model: str) -> tuple[str, dict[str, Any]]:
    """A route and its body."""
    text = " a" * min(_WORDS, max(1, facts.max_model_len // 4))
    if facts.generates:  # token ids, as there may be no tokenizer
        sampling = {"max_tokens": 4, "temperature": 0.7, "top_p": 0.9}
        return "/v1/completions", {"model": model, "prompt": [[1], [1] * (len(text) // 2)]} | sampling
    if "transcription" in facts.tasks:
        return "/v1/audio/transcriptions", {
            "model": model,
            "file": silence(),
            "language": "en",
            "max_completion_tokens": 4,
        }
    route = next((route for task, route in _POOLING_ROUTES.items() if task in facts.tasks), "/pooling")
    return route, {"model": model, "input": ["a", text]}


def silence() -> str:
    """A second of it, as a data: URL."""
    content = io.BytesIO()
    with wave.open(content, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000))
    return f"data:audio/wav;base64,{base64.b64encode(content.getvalue()).decode()}"
