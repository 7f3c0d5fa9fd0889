"""Starts an engine: the checks and the download once, and then one process for each attempt."""

import asyncio
import concurrent.futures
import contextlib
import sys
import time
from collections.abc import Mapping
from functools import partial

from vllm_worker.config.deployment import Deployment, read_deployment
from vllm_worker.config.flags import as_variables
from vllm_worker.config.schema import Schema
from vllm_worker.engine.engine import Engine, serving_limits
from vllm_worker.engine.engine_process import EngineProcess
from vllm_worker.engine.protocol import Facts
from vllm_worker.engine.spawner import Spawner
from vllm_worker.engine.trial import trial_for
from vllm_worker.failures import Code, Failure
from vllm_worker.fit.probe import probe
from vllm_worker.logs import log
from vllm_worker.startup import outcome, preflight, volume
from vllm_worker.startup.attempt import Attempt, plan_attempt
from vllm_worker.startup.compile_cache import CompileCache, cache_for
from vllm_worker.startup.precautions import FEATURES_CHOICE, Precautions
from vllm_worker.startup.prepared import Prepared
from vllm_worker.startup.time_limit import starting_limits
from vllm_worker.startup.volume import Volume, VolumeError
from vllm_worker.tasks import cleaning_up, first_of, in_own_thread
from vllm_worker.units import GIB

_MEMORY_RETURN_S = 10
_RESTORE_TIMEOUT_S = 90
_REMOVE_DRAFT_TIMEOUT_S = 2


class Launcher:
    _prepared: Prepared
    _cache: CompileCache

    def __init__(self, spawner: Spawner, environ: Mapping[str, str]) -> None:
        self._spawner = spawner
        self._environ = environ
        self._process: EngineProcess | None = None
        self._first: Facts | None = None  # of the first engine that served
        self._avoided: Volume | None = None
        self._publishing: asyncio.Future[None] | None = None
        self._is_prepared = False
        self._has_checked_files = False
        self._has_discarded_cache = False

    @property
    def choices(self) -> list[str]:
        """The worker's own choices that a start could do without."""
        choices = list(self._prepared.fallbacks)
        if self._prepared.deployment.settings.features:
            choices.append(FEATURES_CHOICE)
        return choices

    @property
    def phase(self) -> str:
        if self._is_prepared and self._process:
            return self._process.output.phase
        return "download"

    async def prepare(self, precautions: Precautions | None = None) -> None:
        """With the precautions of the first attempt, its engine begins while the weights download."""
        self._is_prepared = False
        self._avoided = None
        schema = self._spawner.schema or await in_own_thread(self._spawner.describe)
        deployment = await in_own_thread(partial(read_deployment, self._environ, schema))
        try:
            await first_of(self._prepare(schema, precautions), Volume.of(deployment).watch())
        except (Failure, OSError, VolumeError) as error:
            await self._prepare_without_the_volume(deployment, schema, error)
        self._is_prepared = True

    async def launch(self, precautions: Precautions) -> Engine:
        """Raises Failure, and leaves no process behind if it does."""
        try:
            return await self._launch(precautions)
        except Failure as failure:
            if failure.code == Code.UNSUPPORTED_MODEL and await self._mends_files():
                return await self.launch(precautions)
            raise outcome.advised(self._prepared, failure) from None

    async def close(self) -> None:
        """It raises no error."""
        try:
            if self._process:
                await self._process.stop()
        finally:
            self._spawner.close()
        if self._publishing and not self._publishing.done():
            with cleaning_up():
                await asyncio.wait([in_own_thread(self._cache.abandon_draft)], timeout=_REMOVE_DRAFT_TIMEOUT_S)

    async def _prepare(self, schema: Schema, precautions: Precautions | None) -> None:
        before_weights: concurrent.futures.Future[Prepared] = concurrent.futures.Future()
        preparing = self._preflight(schema, on_set_up=before_weights.set_result)
        try:
            await asyncio.wait([preparing, asyncio.wrap_future(before_weights)], return_when=asyncio.FIRST_COMPLETED)
            if preparing.done():
                self._prepared = preparing.result()
            else:
                self._prepared = before_weights.result()
            await self._restore_cache()
            if precautions and not preparing.done():
                attempt = self._plan(precautions)
                self._new_process(attempt).begin(attempt.spec, self._prepared.headers)
            self._prepared = await preparing
        finally:
            preparing.cancel()

    def _preflight(self, schema: Schema, **options: object) -> "asyncio.Future[Prepared]":
        call = partial(preflight.prepare, self._environ, schema, shards_loaded=self._shards_loaded)
        return in_own_thread(partial(call, avoided=self._avoided, **options))

    async def _restore_cache(self) -> None:
        registry_cache = self._spawner.installation().home / "modelinfos"
        cache = self._cache = await in_own_thread(partial(cache_for, self._prepared))
        restoring = in_own_thread(partial(cache.restore, registry_cache))
        try:
            async with asyncio.timeout(_RESTORE_TIMEOUT_S):
                await restoring
        except TimeoutError:
            raise VolumeError(f"has not given its compile cache in {_RESTORE_TIMEOUT_S} s") from None
        finally:
            if restoring.cancelled():
                cache.abandon_restore()

    async def _prepare_without_the_volume(self, deployment: Deployment, schema: Schema, error: Exception) -> None:
        """Raises the error if the volume is not its cause."""
        trouble = volume.trouble_in(error)
        avoided = Volume.of(deployment)
        if trouble is None or not await avoided.may_be_there():
            raise error
        if avoided.holds_the_model(deployment):
            raise error if volume.is_full(error) else trouble.as_failure("the model is on it.")

        log.warning("The volume %s. The worker goes on without it, on the container's disk.", trouble.what)
        if self._process:
            await self._process.stop()
        self._avoided = avoided
        self._spawner.environ = avoided.left_out_of_variables(self._spawner.environ)
        try:
            await self._prepare(schema, None)
        except Failure as failure:
            if volume.is_full(error):
                raise error from None
            raise trouble.as_failure(f"the start fails without it too. {failure.message}") from None

    async def _launch(self, precautions: Precautions) -> Engine:
        began_s = time.monotonic()
        attempt = self._plan(precautions)
        changes = outcome.changes_of(self._prepared, attempt, self._first)
        if changes:
            log.warning("Starting on a safer plan. To make it permanent, set %s.", as_variables(changes))

        process = self._process
        if process is None or not process.is_held:  # an engine that failed during the download counts for nothing
            await self._clear_the_way(precautions)
            process = self._new_process(attempt)
            process.begin(attempt.spec)
        passed_trial = await self._wait_until_it_works(process)

        too_short = outcome.check_context(self._prepared, attempt, process.facts, self._first)
        if too_short:
            await process.stop()
            raise too_short
        engine = outcome.engine_of(self._prepared, attempt, process, changes, passed_trial=passed_trial)
        if self._first:
            outcome.log_restart(self._prepared, engine, time.monotonic() - began_s)
        else:
            outcome.log_start(self._prepared, engine, time.monotonic() - self._spawner.began_s)

        if precautions.are_none and not self._first:
            self._cache.store_kv_bytes(self._prepared, process.facts.kv_bytes)
        if attempt.compiles_as_planned:  # or later starts would find an archive, and compile to no avail
            self._publish_cache()
        self._first = self._first or process.facts
        process.has_served = True
        return engine

    async def _wait_until_it_works(self, process: EngineProcess) -> bool:
        """Returns whether it has passed a trial. Raises Failure."""
        deployment = self._prepared.deployment
        if not await process.becomes_ready(starting_limits(deployment)):
            raise await process.autopsy()

        passed_trial = False
        if self._first:  # without a trial, an engine that every request kills would get each job blamed in turn
            trial = trial_for(process.facts, deployment.served_names[0])
            on_cpu = self._prepared.case.schema.device == "cpu"
            passed_trial = await process.passes(trial, serving_limits(deployment), on_cpu=on_cpu)
        if await process.is_down():
            raise await process.autopsy()
        return passed_trial

    def _plan(self, precautions: Precautions) -> Attempt:
        # A stored size is for a first attempt only, so that one that does not work here costs no more than that.
        is_first_attempt = precautions.are_none and not self._first
        stored_kv_bytes = None
        if is_first_attempt and "kv_size" in self._prepared.deployment.settings.features:
            stored_kv_bytes = self._cache.stored_kv_bytes(self._prepared)
        return plan_attempt(
            self._prepared,
            precautions,
            first=self._first,
            stored_kv_bytes=stored_kv_bytes,
            cache_variables=self._cache.variables(self._spawner.environ),
        )

    def _new_process(self, attempt: Attempt) -> EngineProcess:
        kernels = self._spawner.installation().kernels / str(self._prepared.case.hardware.architecture)
        if "prebuilt_kernels" in attempt.spec.features:
            self._cache.link_kernels(kernels)
        else:
            self._cache.unlink_kernels(kernels)
        server = self._spawner.fork_server(attempt.spec.features, attempt.cured_variables)
        self._process = EngineProcess(server, attempt.settings)
        return self._process

    async def _clear_the_way(self, precautions: Precautions) -> None:
        if self._process:
            await self._process.stop()
            await self._wait_for_gpu_memory()
        cache_is_suspect = precautions.is_second_try and self._cache.is_shared and not self._first
        if cache_is_suspect and not self._has_discarded_cache:
            self._has_discarded_cache = True
            self._cache.discard()

    async def _wait_for_gpu_memory(self) -> None:
        """The driver frees a dead process's memory a little after the process is gone. Raises Failure."""
        case = self._prepared.case
        if case.hardware.device != "cuda":
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MEMORY_RETURN_S):  # the driver of a card that has hung may never answer
                while True:
                    now = await in_own_thread(partial(probe, case.schema, self._environ))
                    if now.free_bytes > case.hardware.free_bytes - GIB // 4:
                        return
                    await asyncio.sleep(0.1)

    def _publish_cache(self) -> None:
        is_stuck_or_busy = self._publishing and not self._publishing.done()
        if not is_stuck_or_busy:
            self._publishing = in_own_thread(self._cache.publish)

    def _shards_loaded(self) -> int:
        if self._first:
            return sys.maxsize  # whatever its log said
        if self._process is None:
            return 0
        return self._process.output.shards_loaded

    async def _mends_files(self) -> bool:
        if self._has_checked_files:
            return False
        self._has_checked_files = True
        log.warning("vLLM cannot load the model, so its files are checked against their hashes.")
        self._prepared = await self._preflight(self._prepared.case.schema, distrust=True)
        return self._prepared.was_mended
