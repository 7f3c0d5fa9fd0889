"""Adapters that a request names: fetched once however many ask, kept up to date, and loaded into each new engine."""

import asyncio
import itertools
import shutil
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import orjson

from vllm_worker.adapters.store import AdapterStore, as_the_requests, size_bytes, unusable, version_of
from vllm_worker.diagnosis.wording import one_line
from vllm_worker.engine.client import no_answer
from vllm_worker.engine.engine import Engine
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.logs import log
from vllm_worker.units import MIB

T = TypeVar("T")
_REMEMBER_MISSING_S = 10  # a caller's retries must not use up the Hub's rate limit
_MOST_MISSING = 1000
_SPARE_DISK_BYTES = 64 * MIB
_LONGEST_LOOK_S = 3  # while a source does not answer, the copy is served


@dataclass(eq=False)
class Adapter:
    name: str
    folder: Path  # that holds its copy
    fetching: "asyncio.Task[Path | None]" = field(init=False)
    looking: "asyncio.Task[Any] | None" = None  # whether its source has changed
    looked_s: float = field(default_factory=time.monotonic)
    version: object = None
    warning: str | None = None
    users: int = 0
    engine: Engine | None = None  # that has it under its name


class Adapters:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        self._known: dict[str, Adapter] = {}  # the least recently used first
        self._outdated: set[Adapter] = set()  # until their last job has ended
        self._missing: dict[str, tuple[float, Failure | None]] = {}
        self._loading = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._threads = ThreadPoolExecutor(16, "adapters")  # of its own, so that slow downloads hold up nothing else

    @asynccontextmanager
    async def using(
        self, name: Any, engine: Engine, aside: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
    ) -> AsyncIterator[Adapter | None]:
        """Yields None for the model itself, and for a name that vLLM should judge. Raises Failure."""
        deployment = engine.deployment
        is_static = name in deployment.served_names or any(name == known.name for known in deployment.adapters)
        if not deployment.settings.lora_sources or not isinstance(name, str) or is_static or self._is_missing(name):
            yield None
            return

        store = AdapterStore(deployment, engine.metadata.checkpoint, engine.options, engine.metadata.layout)
        async with aside():
            await self._wait_for_a_look(name, store)
        adapter = self._known.pop(name) if name in self._known else self._begin(name, store)
        self._known[name] = adapter
        adapter.users += 1
        try:
            async with aside():
                path = await _fetched(adapter, deployment.settings.lora_wait_timeout)
            yield adapter if path else None
        finally:
            adapter.users -= 1
            if adapter in self._outdated and not adapter.users:
                self._in_background(self._drop(adapter))

    async def load(self, adapter: Adapter, engine: Engine) -> None:
        """Raises Failure or NoAnswerError."""
        if adapter.engine is engine:
            return
        try:
            async with self._loading:
                if adapter.engine is not engine:
                    for version in (*self._outdated, *self._known.values()):
                        version.engine = None if version.name == adapter.name else version.engine
                    await _load(adapter, engine)
                    await self._unload_oldest(engine)
        except aiohttp.ClientError as error:
            raise no_answer("broke off while it loaded an adapter") from error
        except Failure as refusal:
            self._outdate(adapter)
            self._note_missing(adapter.name, refusal)
            raise

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_missing(self, name: str) -> bool:
        at_s, failure = self._missing.get(name, (-_REMEMBER_MISSING_S, None))
        is_recent = time.monotonic() - at_s < _REMEMBER_MISSING_S
        if is_recent and failure:
            raise replace(failure)
        return is_recent

    def _note_missing(self, name: str, refusal: Failure | None) -> None:
        recent = list(self._missing.items())[-_MOST_MISSING:]
        self._missing = dict(recent) | {name: (time.monotonic(), refusal)}

    def _begin(self, name: str, store: AdapterStore) -> Adapter:
        adapter = Adapter(name, self._folder / str(next(self._numbers)))
        adapter.fetching = self._in_background(self._fetch(adapter, store))
        return adapter

    async def _fetch(self, adapter: Adapter, store: AdapterStore) -> Path | None:
        path = None
        refusal = None
        try:
            source = await self._in_thread(store.find, adapter.name)
            if source:
                adapter.version = await self._in_thread(version_of, source)
                adapter.warning = await self._in_thread(store.check, adapter.name, source)
                await self._make_room(await self._in_thread(size_bytes, source))
                path = await self._in_thread(store.fetch, adapter.name, source, adapter.folder)
                log.info("Fetched the adapter %r. %s", adapter.name, adapter.warning or "")
            return path
        except (Failure, OSError) as error:
            failure = error if isinstance(error, Failure) else _cannot_copy(error)
            refusal = as_the_requests(adapter.name, failure)
            raise refusal from None
        finally:
            if path is None:
                del self._known[adapter.name]
                shutil.rmtree(adapter.folder, ignore_errors=True)
                self._note_missing(adapter.name, refusal)

    async def _wait_for_a_look(self, name: str, store: AdapterStore) -> None:
        adapter = self._known.get(name)
        if adapter is None or not adapter.fetching.done():
            return
        if time.monotonic() - adapter.looked_s >= store.deployment.settings.lora_recheck_interval:
            adapter.looked_s = float("inf")  # one look at a time, however long the source takes
            look = self._in_background(self._look_again(adapter, store))
            adapter.looking = self._in_background(asyncio.wait([look], timeout=_LONGEST_LOOK_S))
        if adapter.looking:
            await asyncio.shield(adapter.looking)

    async def _look_again(self, adapter: Adapter, store: AdapterStore) -> None:
        try:
            source = await self._in_thread(store.find, adapter.name)
            is_current = source is not None and await self._in_thread(version_of, source) == adapter.version
        except Failure as failure:
            is_current = failure.retryable
        except OSError:
            is_current = True
        adapter.looked_s = time.monotonic()
        if not is_current:
            log.info("The adapter %r has changed or gone at its source.", adapter.name)
            await self._drop(adapter)

    async def _make_room(self, size_bytes: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        while shutil.disk_usage(self._folder).free < 2 * size_bytes + _SPARE_DISK_BYTES and self._idle():
            await self._drop(self._idle()[0])

    def _outdate(self, adapter: Adapter) -> None:
        if self._known.get(adapter.name) is adapter:
            del self._known[adapter.name]
        self._outdated.add(adapter)

    async def _drop(self, adapter: Adapter) -> None:
        """Jobs that use it keep its files. vLLM reads them again whenever its slots have dropped them."""
        self._outdate(adapter)
        async with self._loading:
            await _unload(adapter)
        if not adapter.users:
            self._outdated.discard(adapter)
            shutil.rmtree(adapter.folder, ignore_errors=True)

    async def _unload_oldest(self, engine: Engine) -> None:
        loaded = [adapter for adapter in self._known.values() if adapter.engine is engine]
        too_many = max(0, len(loaded) - engine.options.get("max_cpu_loras", 1))
        idle = [adapter for adapter in self._idle() if adapter in loaded]
        for adapter in idle[:too_many]:
            if not adapter.users:
                await _unload(adapter)

    def _idle(self) -> list[Adapter]:
        return [adapter for adapter in self._known.values() if not adapter.users and adapter.fetching.done()]

    def _in_background(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # Its askers may all have left, and asyncio would log an exception that nobody has read.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def _in_thread(self, call: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call, *args)


async def _fetched(adapter: Adapter, timeout_s: float) -> Path | None:
    if not adapter.fetching.done():
        await asyncio.wait([adapter.fetching], timeout=timeout_s)
    if not adapter.fetching.done():
        message = f"The adapter {quoted(adapter.name)} has not arrived after {timeout_s:g} s. Its download goes on."
        raise Failure(Code.DOWNLOAD_FAILED, message, "Retry. If it recurs, raise LORA_WAIT_TIMEOUT on the endpoint.")
    return adapter.fetching.result()


async def _load(adapter: Adapter, engine: Engine) -> None:
    await engine.client.answers("/v1/unload_lora_adapter", {"lora_name": adapter.name})  # after a load that was cut off
    body = {"lora_name": adapter.name, "lora_path": str(adapter.fetching.result())}
    async with engine.client.request("/v1/load_lora_adapter", body) as response:
        content = await response.read()
    if not response.ok and await engine.is_down():
        raise no_answer("died while it loaded an adapter")
    if not response.ok:
        reason = orjson.loads(content).get("error", {}).get("message", "vLLM refused it")
        raise unusable(adapter.name, one_line(reason.replace(str(body["lora_path"]), "it")))
    adapter.engine = engine


async def _unload(adapter: Adapter) -> None:
    engine = adapter.engine
    adapter.engine = None
    if engine:
        await engine.client.answers("/v1/unload_lora_adapter", {"lora_name": adapter.name})


def _cannot_copy(error: OSError) -> Failure:
    message = f"An adapter could not be copied ({error.strerror})."
    return Failure(Code.DISK_FULL, message, "Retry, or enlarge the container disk.")
