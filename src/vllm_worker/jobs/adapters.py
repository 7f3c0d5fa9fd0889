"""Adapters that a request names: fetched once however many ask, loaded into each new engine, and evicted by age."""

import asyncio
import itertools
import shutil
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import orjson

from vllm_worker.diagnosis.wording import one_line
from vllm_worker.failures import Code, Failure
from vllm_worker.jobs import replies
from vllm_worker.logs import log
from vllm_worker.model import adapters
from vllm_worker.model.adapters import AdapterStore
from vllm_worker.startup.launcher import Engine
from vllm_worker.units import GIB

T = TypeVar("T")

_REMEMBER_MISSING_S = 10  # a caller's retries must not use up the Hub's rate limit
_MOST_MISSING = 1000
_SPARE_DISK_BYTES = GIB


@dataclass(eq=False)
class Adapter:
    name: str
    folder: Path  # that holds its copy
    fetching: "asyncio.Task[Path | None]" = field(init=False)
    users: int = 0
    engine: Engine | None = None  # that it was last loaded into
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Adapters:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        self._known: dict[str, Adapter] = {}  # the least recently used first
        self._missing: dict[str, tuple[float, Failure | None]] = {}
        self._threads = ThreadPoolExecutor(4, "adapters")  # of its own, so that slow downloads hold up nothing else

    @asynccontextmanager
    async def using(self, name: Any, engine: Engine) -> AsyncIterator[Adapter | None]:
        """Yields None for the model itself, and for a name that vLLM should judge. Raises Failure."""
        deployment = engine.deployment
        is_static = name in deployment.served_names or any(name == known.name for known in deployment.adapters)
        if engine.adapter_store is None or not isinstance(name, str) or is_static or self._is_missing(name):
            yield None
            return
        adapter = self._known.pop(name) if name in self._known else self._begin(name, engine.adapter_store)
        self._known[name] = adapter
        adapter.users += 1
        try:
            yield adapter if await asyncio.shield(adapter.fetching) else None
        finally:
            adapter.users -= 1

    async def load(self, adapter: Adapter, engine: Engine) -> None:
        """Raises Failure or NoAnswerError."""
        try:
            async with adapter.lock:
                if adapter.engine is not engine:
                    await _load(adapter, engine)
                    await self._unload_oldest(engine)
        except aiohttp.ClientError as error:
            raise replies.no_answer("broke off while it loaded an adapter") from error

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_missing(self, name: str) -> bool:
        at_s, failure = self._missing.get(name, (-_REMEMBER_MISSING_S, None))
        is_recent = time.monotonic() - at_s < _REMEMBER_MISSING_S
        if is_recent and failure:
            raise replace(failure)
        return is_recent

    def _begin(self, name: str, store: AdapterStore) -> Adapter:
        adapter = Adapter(name, self._folder / str(next(self._numbers)))
        adapter.fetching = asyncio.create_task(self._fetch(adapter, store))
        # Its askers may all have left, and asyncio would log an exception that nobody has read.
        adapter.fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
        return adapter

    async def _fetch(self, adapter: Adapter, store: AdapterStore) -> Path | None:
        path = None
        refusal = None
        try:
            source = await self._in_thread(store.find, adapter.name)
            if source:
                await self._make_room(await self._in_thread(adapters.size_bytes, source))
                path = await self._in_thread(store.fetch, source, adapter.folder)
                log.info("Fetched the adapter %r.", adapter.name)
            return path
        except (Failure, OSError) as error:
            failure = error if isinstance(error, Failure) else _cannot_copy(error)
            refusal = adapters.as_the_requests(adapter.name, failure)
            raise refusal from None
        finally:
            if path is None:
                self._forget(adapter)
                recent = list(self._missing.items())[-_MOST_MISSING:]
                self._missing = dict(recent) | {adapter.name: (time.monotonic(), refusal)}

    async def _make_room(self, size_bytes: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        while shutil.disk_usage(self._folder).free < size_bytes + _SPARE_DISK_BYTES:
            oldest = next(iter(self._idle()), None)
            if oldest is None:
                return
            self._forget(oldest)
            await _unload(oldest)

    async def _unload_oldest(self, engine: Engine) -> None:
        loaded = [adapter for adapter in self._known.values() if adapter.engine is engine]
        too_many = max(0, len(loaded) - engine.adapter_slots)
        idle = [adapter for adapter in self._idle() if adapter in loaded]
        for adapter in idle[:too_many]:
            await _unload(adapter)

    def _idle(self) -> list[Adapter]:
        return [adapter for adapter in self._known.values() if not adapter.users and adapter.fetching.done()]

    def _forget(self, adapter: Adapter) -> None:
        del self._known[adapter.name]
        shutil.rmtree(adapter.folder, ignore_errors=True)

    async def _in_thread(self, call: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call, *args)


async def _load(adapter: Adapter, engine: Engine) -> None:
    await engine.client.answers("/v1/unload_lora_adapter", {"lora_name": adapter.name})  # after a load that was cut off
    body = {"lora_name": adapter.name, "lora_path": str(adapter.fetching.result())}
    async with engine.client.request("/v1/load_lora_adapter", body) as response:
        content = await response.read()
    if not response.ok and await engine.is_down():
        raise replies.no_answer("died while it loaded an adapter")
    if not response.ok:
        reason = orjson.loads(content).get("error", {}).get("message", "vLLM refused it")
        raise adapters.unusable(adapter.name, one_line(reason.replace(str(body["lora_path"]), "it")))
    adapter.engine = engine


async def _unload(adapter: Adapter) -> None:
    if adapter.users or adapter.lock.locked():
        return
    async with adapter.lock:
        engine = adapter.engine
        adapter.engine = None
        if engine:
            await engine.client.answers("/v1/unload_lora_adapter", {"lora_name": adapter.name})


def _cannot_copy(error: OSError) -> Failure:
    return Failure(
        Code.DISK_FULL, f"An adapter could not be copied ({error.strerror}).", "Retry, or enlarge the container disk."
    )
