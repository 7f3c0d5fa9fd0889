"""Adapters that a request names: fetched once however many ask, kept up to date, and loaded into each new engine."""

import asyncio
import errno
import itertools
import shutil
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import orjson

from vllm_worker import clock
from vllm_worker.adapters.store import AdapterStore, as_the_requests, size_bytes, unusable, version_of
from vllm_worker.engine.client import broken_off, no_answer
from vllm_worker.engine.diagnosis.wording import one_line
from vllm_worker.engine.engine import Engine
from vllm_worker.failures import Code, Failure, quoted, unexpected
from vllm_worker.logs import log, log_bug
from vllm_worker.model.source import Source
from vllm_worker.tasks import Tasks, is_set_within
from vllm_worker.units import MIB

T = TypeVar("T")
Aside = Callable[[], AbstractAsyncContextManager[None]]

_REMEMBER_MISSING_S = 10  # a caller's retries must not use up the Hub's rate limit
_MAX_MISSING = 1000
_SPARE_DISK_BYTES = 64 * MIB
_MAX_LOOK_S = 3  # while a source does not answer, the copy is served
_THREADS = 16


@dataclass(eq=False)
class Adapter:
    """One version of an adapter."""

    name: str
    folder: Path  # that holds its copy
    looked_s: float  # when the latest look at its source began
    is_fetched: asyncio.Event = field(default_factory=asyncio.Event)  # or has failed to be
    path: Path | None = None  # None if no source has it, or if there is a refusal
    refusal: Failure | None = None
    version: object = None
    is_looked_at: asyncio.Event | None = None  # set when that look has ended
    users: int = 0
    engine: Engine | None = None  # that has it under its name


class Adapters:
    def __init__(self, folder: Path, tasks: Tasks) -> None:
        self._folder = folder
        self._tasks = tasks
        self._numbers = itertools.count()
        self._known: dict[str, Adapter] = {}  # the least recently used first
        self._outdated: set[Adapter] = set()  # until their last job has ended
        self._missing: dict[str, tuple[float, Failure | None]] = {}
        self._arriving_bytes = 0
        self._loading = asyncio.Lock()
        # Apart, so that a Hub that makes its callers wait holds up no folder, and a volume that hangs no download.
        self._hub_threads = ThreadPoolExecutor(_THREADS, "adapters-hub")
        self._folder_threads = ThreadPoolExecutor(_THREADS, "adapters-folder")

    @asynccontextmanager
    async def using(self, name: Any, engine: Engine, aside: Aside = nullcontext) -> AsyncIterator[Adapter | None]:
        """Yields None for the model itself, and for a name that vLLM should judge. Raises Failure."""
        deployment = engine.deployment
        is_static = name in deployment.served_names or any(name == known.name for known in deployment.adapters)
        if not deployment.settings.lora_sources or not isinstance(name, str) or is_static or self._is_missing(name):
            yield None
            return

        store = AdapterStore(deployment, engine.metadata, engine.options)
        async with aside():
            await self._wait_for_a_look(name, store)
        adapter = self._known.pop(name, None) or self._begin(name, store)
        self._known[name] = adapter
        adapter.users += 1
        try:
            async with aside():
                await _wait_until_fetched(adapter, deployment.settings.lora_wait_timeout)
            yield adapter if adapter.path else None
        finally:
            adapter.users -= 1
            if adapter in self._outdated and not adapter.users:
                self._tasks.spawn(self._drop(adapter))

    async def load(self, adapter: Adapter, engine: Engine) -> None:
        """Raises Failure or NoAnswerError."""
        if adapter.engine is engine:
            return
        try:
            async with self._loading:
                if adapter.engine is not engine:
                    self._mark_as_unloaded(adapter.name)
                    await _load(adapter, engine)
                    await self._unload_oldest(engine)
        except aiohttp.ClientError as error:
            raise broken_off(error) from error
        except Failure as refusal:
            self._outdate(adapter)
            self._note_missing(adapter.name, refusal)
            raise

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_missing(self, name: str) -> bool:
        at_s, failure = self._missing.get(name, (-_REMEMBER_MISSING_S, None))
        is_recent = clock.now_s() - at_s < _REMEMBER_MISSING_S
        if is_recent and failure:
            raise replace(failure)
        return is_recent

    def _note_missing(self, name: str, refusal: Failure | None) -> None:
        recent = list(self._missing.items())[-_MAX_MISSING:]
        self._missing = dict(recent) | {name: (clock.now_s(), refusal)}

    def _new(self, name: str) -> Adapter:
        return Adapter(name, self._folder / str(next(self._numbers)), looked_s=clock.now_s())

    def _begin(self, name: str, store: AdapterStore) -> Adapter:
        adapter = self._new(name)
        self._tasks.spawn(self._fetch_first_version(adapter, store))
        return adapter

    async def _fetch_first_version(self, adapter: Adapter, store: AdapterStore) -> None:
        await self._fetch(adapter, store)
        if adapter.path is None:
            del self._known[adapter.name]
            self._note_missing(adapter.name, adapter.refusal)

    async def _fetch(self, adapter: Adapter, store: AdapterStore, known_version: object = None) -> None:
        """Gives it a path or a refusal. It gets neither if no source has it, or if its version is the known one."""
        try:
            source = await self._in_thread(adapter, store, store.find, adapter.name)
            if source:
                adapter.version = await self._in_thread(adapter, store, version_of, source)
            if source and adapter.version != known_version:
                await self._copy(adapter, store, source)
        except Exception as error:  # whatever an adapter's files cause is the matter of its own requests
            adapter.refusal = as_the_requests(adapter.name, _as_failure(error))
            shutil.rmtree(adapter.folder, ignore_errors=True)
        adapter.is_fetched.set()

    async def _copy(self, adapter: Adapter, store: AdapterStore, source: Source) -> None:
        await self._in_thread(adapter, store, store.check, adapter.name, source)
        needed_bytes = 2 * await self._in_thread(adapter, store, size_bytes, source)  # it may need a renamed copy
        self._arriving_bytes += needed_bytes
        try:
            await self._make_room()
            adapter.path = await self._in_thread(adapter, store, store.fetch, adapter.name, source, adapter.folder)
        finally:
            self._arriving_bytes -= needed_bytes
        log.info("Fetched the adapter %r.", adapter.name)

    async def _wait_for_a_look(self, name: str, store: AdapterStore) -> None:
        adapter = self._known.get(name)
        if adapter is None or not adapter.is_fetched.is_set():
            return
        is_due = clock.now_s() - adapter.looked_s >= store.deployment.settings.lora_recheck_interval
        is_under_way = adapter.is_looked_at is not None and not adapter.is_looked_at.is_set()
        if is_due and not is_under_way:
            adapter.looked_s = clock.now_s()
            adapter.is_looked_at = asyncio.Event()
            self._tasks.spawn(self._look_again(adapter, store, adapter.is_looked_at))
        if adapter.is_looked_at and not adapter.is_looked_at.is_set():
            await is_set_within(adapter.is_looked_at, adapter.looked_s + _MAX_LOOK_S - clock.now_s())

    async def _look_again(self, adapter: Adapter, store: AdapterStore, is_done: asyncio.Event) -> None:
        """The copy serves until a new version has arrived whole, or the source plainly has the adapter no more."""
        newer = self._new(adapter.name)
        await self._fetch(newer, store, known_version=adapter.version)
        is_gone = newer.version is None and (newer.refusal is None or not newer.refusal.retryable)

        if newer.path or is_gone:
            log.info("The adapter %r has changed or gone at its source.", adapter.name)
            self._outdate(adapter)
        elif newer.refusal:
            log.warning("The adapter %r is served from its copy. %s", adapter.name, newer.refusal.message)
        if newer.path and self._known.setdefault(adapter.name, newer) is not newer:
            shutil.rmtree(newer.folder, ignore_errors=True)  # the old copy was dropped meanwhile, and asked for anew
        is_done.set()
        if adapter in self._outdated:
            await self._drop(adapter)

    async def _make_room(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        while shutil.disk_usage(self._folder).free < self._arriving_bytes + _SPARE_DISK_BYTES and self._idle():
            await self._drop(self._idle()[0])

    def _outdate(self, adapter: Adapter) -> None:
        if self._known.get(adapter.name) is adapter:
            del self._known[adapter.name]
        self._outdated.add(adapter)

    async def _drop(self, adapter: Adapter) -> None:
        """Jobs that use it keep its files. vLLM reads them again whenever its slots have dropped them."""
        self._outdate(adapter)
        if adapter.engine:
            async with self._loading:
                await _unload(adapter)
        if not adapter.users:
            self._outdated.discard(adapter)
            shutil.rmtree(adapter.folder, ignore_errors=True)

    def _mark_as_unloaded(self, name: str) -> None:
        for version in (*self._outdated, *self._known.values()):
            if version.name == name:
                version.engine = None

    async def _unload_oldest(self, engine: Engine) -> None:
        loaded = [adapter for adapter in self._known.values() if adapter.engine is engine]
        too_many = max(0, len(loaded) - engine.options.get("max_cpu_loras", 1))
        idle = [adapter for adapter in self._idle() if adapter in loaded]
        for adapter in idle[:too_many]:
            if not adapter.users:
                await _unload(adapter)

    def _idle(self) -> list[Adapter]:
        return [adapter for adapter in self._known.values() if adapter.path and not adapter.users]

    async def _in_thread(self, adapter: Adapter, store: AdapterStore, call: Callable[..., T], *args: Any) -> T:
        threads = self._hub_threads if store.may_ask_the_hub(adapter.name) else self._folder_threads
        return await asyncio.get_running_loop().run_in_executor(threads, call, *args)


async def _wait_until_fetched(adapter: Adapter, timeout_s: float) -> None:
    if not await is_set_within(adapter.is_fetched, timeout_s):
        message = f"The adapter {quoted(adapter.name)} has not arrived after {timeout_s:g} s. Its download goes on."
        raise Failure(Code.DOWNLOAD_FAILED, message, "Retry. If it recurs, raise LORA_WAIT_TIMEOUT on the endpoint.")
    if adapter.refusal:
        raise replace(adapter.refusal)


async def _load(adapter: Adapter, engine: Engine) -> None:
    await engine.client.answers("/v1/unload_lora_adapter", {"lora_name": adapter.name})  # after a load that was cut off
    body = {"lora_name": adapter.name, "lora_path": str(adapter.path)}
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


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if not isinstance(error, OSError):
        log_bug(error)
        return unexpected(error)
    message = f"An adapter could not be copied ({error.strerror})."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(Code.DISK_FULL, message, "Retry, or enlarge the container disk.")
    return Failure(Code.DOWNLOAD_FAILED, message, "Retry. If it recurs, check the volume of LORA_SOURCES.")
