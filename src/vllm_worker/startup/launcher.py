"""Starts an engine: the checks and the download once, and then one process for each attempt."""

import asyncio
import concurrent.futures
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from vllm_worker.config.flags import AUTO_CONTEXT, Options, as_variables
from vllm_worker.diagnosis.remedies import FP8_CACHE, LARGER_GPU, Remedy, advice
from vllm_worker.engine.client import trial_for
from vllm_worker.engine.engine import Engine
from vllm_worker.engine.engine_process import EngineProcess
from vllm_worker.engine.protocol import Facts
from vllm_worker.engine.spawner import Spawner
from vllm_worker.failures import Code, Failure
from vllm_worker.logs import log
from vllm_worker.plan import report
from vllm_worker.plan.advice import advise_after_start
from vllm_worker.plan.parsers import takes_tools
from vllm_worker.plan.probe import probe
from vllm_worker.plan.verdict import context_floor
from vllm_worker.startup.attempt import Attempt, plan_attempt
from vllm_worker.startup.compile_cache import CompileCache, cache_for
from vllm_worker.startup.ladder import FEATURES_CHOICE, Precautions
from vllm_worker.startup.preflight import prepare
from vllm_worker.startup.prepared import Prepared
from vllm_worker.units import GIB, gib

_MEMORY_RETURN_S = 10


class Launcher:
    _prepared: Prepared
    _cache: CompileCache

    def __init__(self, spawner: Spawner, environ: Mapping[str, str]) -> None:
        self._spawner = spawner
        self._environ = environ
        self._process: EngineProcess | None = None
        self._first: Facts | None = None  # of the first engine that served
        self._has_checked_files = False

    @property
    def choices(self) -> list[str]:
        """The worker's own choices that a start could do without."""
        features = [FEATURES_CHOICE] if self._prepared.deployment.settings.features else []
        return [*self._prepared.fallbacks, *features]

    async def prepare(self, precautions: Precautions | None = None) -> None:
        """With the precautions of the first attempt, its engine begins while the weights download."""
        schema = self._spawner.schema or await asyncio.to_thread(self._spawner.describe)
        early: concurrent.futures.Future[Prepared] = concurrent.futures.Future()
        preparing = asyncio.create_task(
            asyncio.to_thread(
                prepare, self._environ, schema, shards_loaded=self._shards_loaded, on_set_up=early.set_result
            )
        )
        try:
            await asyncio.wait([preparing, asyncio.wrap_future(early)], return_when=asyncio.FIRST_COMPLETED)
            self._prepared = preparing.result() if preparing.done() else early.result()
            self._cache = cache_for(self._prepared)
            await asyncio.to_thread(self._cache.restore, self._spawner.installation().home / "modelinfos")
            if precautions and not preparing.done():
                self._begin(self._plan(precautions), self._prepared.headers)
            self._prepared = await preparing
        finally:
            preparing.cancel()

    async def launch(self, precautions: Precautions) -> Engine:
        """Raises Failure, and leaves no process behind if it does."""
        try:
            return await self._launch(precautions)
        except Failure as failure:
            if failure.code == Code.UNSUPPORTED_MODEL and await self._mends_files():
                return await self.launch(precautions)
            gpu_size = self._prepared.deployment.env.get("RUNPOD_GPU_SIZE", "")
            raise advise_after_start(self._prepared.setup, failure, gpu_size) from None

    async def close(self) -> None:
        if self._first:
            self._cache.abandon_draft()
        if self._process:
            await self._process.stop()
        self._spawner.close()

    async def _launch(self, precautions: Precautions) -> Engine:
        began_s = time.monotonic()
        attempt = self._plan(precautions)
        if attempt.taken_back and not self._first:
            log.warning("Taking back the worker's own choice of %s.", ", ".join(map(str.upper, attempt.taken_back)))
        changes = self._changes(attempt)
        if changes:
            log.warning("Starting on a safer plan. To make it permanent, set %s.", as_variables(changes))
        process = self._process
        if process is None or not process.is_held:  # an engine that failed during the download counts for nothing
            await self._clear_the_way(precautions)
            process = self._begin(attempt)
        started = await process.becomes_ready(self._prepared.deployment.settings.vllm_startup_timeout)
        # Without a trial, an engine that every request kills would get each job blamed in turn.
        passed_trial = started and self._first is not None and await self._passes_trial(process)
        if not started or await process.is_down():
            raise await process.autopsy()
        too_short = _check_context(self._prepared, attempt, process.facts, self._first)
        if too_short:
            await process.stop()
            raise too_short
        _log_start(self._prepared, process, began_s if self._first else self._spawner.began_s, bool(self._first))
        if precautions.are_none and not self._first:
            self._cache.store_kv_bytes(self._prepared, process.facts.kv_bytes)
        self._first = self._first or process.facts
        process.has_served = True
        asyncio.get_running_loop().run_in_executor(None, self._cache.publish)
        return replace(_engine(self._prepared, attempt, process), passed_trial=passed_trial, changes=changes)

    def _plan(self, precautions: Precautions) -> Attempt:
        # A stored size is for a first attempt only, so that one that does not work here costs no more than that.
        is_first_attempt = precautions.are_none and not self._first
        uses_stored_size = is_first_attempt and "kv_size" in self._prepared.deployment.settings.features
        return plan_attempt(
            self._prepared,
            precautions,
            first=self._first,
            stored_kv_bytes=self._cache.stored_kv_bytes(self._prepared) if uses_stored_size else None,
            cache_variables=self._cache.variables(self._environ),
        )

    def _changes(self, attempt: Attempt) -> Options:
        """Any restart is given the size that was measured, so that is no change."""
        as_measured = ("kv_cache_memory_bytes", self._first.kv_bytes if self._first else None)
        return dict(change for change in attempt.safer.items() if change != as_measured) | attempt.cured_variables

    def _begin(self, attempt: Attempt, headers: dict[str, Any] | None = None) -> EngineProcess:
        kernels = self._spawner.installation().kernels / str(self._prepared.setup.hardware.architecture)
        if "prebuilt_kernels" in attempt.spec.features:
            self._cache.link_kernels(kernels)
        else:
            self._cache.unlink_kernels(kernels)
        server = self._spawner.fork_server(attempt.spec.features, attempt.cured_variables)
        self._process = EngineProcess(server, attempt.settings)
        self._process.begin(attempt.spec, headers)
        return self._process

    async def _clear_the_way(self, precautions: Precautions) -> None:
        if self._process:
            await self._process.stop()
            await self._wait_for_gpu_memory()
        if precautions.is_second_try and not self._first and self._cache.is_shared:
            self._cache.discard()  # it may be what broke the last attempt

    async def _wait_for_gpu_memory(self) -> None:
        """The driver frees a dead process's memory a little after the process is gone."""
        setup = self._prepared.setup
        if setup.hardware.device != "cuda":
            return
        for _ in range(_MEMORY_RETURN_S * 10):
            now = await asyncio.to_thread(probe, setup.schema, self._environ)
            if now.free_bytes > setup.hardware.free_bytes - GIB // 4:
                return
            await asyncio.sleep(0.1)

    def _shards_loaded(self) -> int:
        if self._first:
            return sys.maxsize  # whatever its log said
        if self._process is None:
            return 0
        return self._process.output.shards_loaded

    async def _passes_trial(self, process: EngineProcess) -> bool:
        deployment = self._prepared.deployment
        trial = trial_for(process.facts, deployment.served_names[0])
        on_cpu = self._prepared.setup.schema.device == "cpu"
        return await process.passes(trial, deployment.settings.engine_stall_timeout, on_cpu=on_cpu)

    async def _mends_files(self) -> bool:
        if self._has_checked_files:
            return False
        self._has_checked_files = True
        log.warning("vLLM cannot load the model, so its files are checked against their hashes.")
        self._prepared = await asyncio.to_thread(prepare, self._environ, self._prepared.setup.schema, distrust=True)
        return self._prepared.was_mended


def _engine(prepared: Prepared, attempt: Attempt, process: EngineProcess) -> Engine:
    options = attempt.settings.options
    metadata = prepared.setup.metadata
    budget = prepared.plan.budget
    return Engine(
        process,
        prepared.deployment,
        prepared.setup.schema,
        metadata,
        dict(options),
        parses_reasoning="reasoning_parser" in options,
        takes_tools=takes_tools(metadata),
        gpu=prepared.setup.hardware.name,
        phase_s=prepared.phase_s | process.output.phase_s,
        planned_gib={"weights_gib": gib(budget.weight_bytes), "kv_gib": gib(budget.kv_bytes)},
    )


def _check_context(prepared: Prepared, attempt: Attempt, facts: Facts, first: Facts | None) -> Failure | None:
    """vLLM's `auto` settles for any length, however short."""
    length = facts.max_model_len
    if first and length < first.max_model_len:  # streams under way count on it
        return Failure(Code.CONTEXT_DOES_NOT_FIT, f"The context has shrunk to {length} tokens.", "Retry.")
    is_chosen = prepared.options["max_model_len"] == AUTO_CONTEXT and facts.generates
    if is_chosen and prepared.deployment.settings.fit_check == "enforce" and length < context_floor(prepared.setup):
        remedies = (Remedy(f"set MAX_MODEL_LEN={length} to accept that"), FP8_CACHE, LARGER_GPU)
        message = f"Beside the weights, the KV cache holds a context of only {length} tokens."
        fix = advice(remedies, attempt.settings)
        return Failure(Code.MODEL_DOES_NOT_FIT, message, fix, {"longest": length})
    return None


def _log_start(prepared: Prepared, process: EngineProcess, began_s: float, is_restart: bool) -> None:
    measured = process.output.measured | asdict(process.facts)
    log.info("Memory, beside vLLM's own figures:\n  %s", "\n  ".join(report.table(prepared.plan, measured)))
    log.info("Features: %s.", ", ".join(process.facts.features) or "none, so this is plain vLLM")
    phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in process.output.phase_s.items())
    if is_restart:
        log.info("Ready again after %.1f s: %s.", time.monotonic() - began_s, phases)
    else:
        log.info("Ready after %.1f s: %s, %s.", time.monotonic() - began_s, prepared.phases, phases)
