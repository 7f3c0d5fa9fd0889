"""Starts engines for the supervisor: the checks once, then one process for each attempt."""

import asyncio
import concurrent.futures
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import AUTO_CONTEXT, Options, as_variables, to_arguments
from vllm_worker.config.schema import Schema
from vllm_worker.diagnosis.remedies import FP8_CACHE, LARGER_GPU, Remedy, advice
from vllm_worker.engine.client import Client, trial_for
from vllm_worker.engine.installation import Installation
from vllm_worker.engine.kernel_plan import KERNELS_VARIABLE
from vllm_worker.engine.parent import HeadStart
from vllm_worker.engine.process import EngineProcess, Facts
from vllm_worker.engine.protocol import MAX_PROMPTS_VARIABLE, MODEL_NAME_VARIABLE
from vllm_worker.failures import Failure
from vllm_worker.logs import log
from vllm_worker.model.adapters import AdapterStore
from vllm_worker.plan import report
from vllm_worker.plan.advice import advise_after_start, considering_the_pool
from vllm_worker.plan.memory import batch_limits
from vllm_worker.plan.parsers import takes_tools
from vllm_worker.plan.probe import probe
from vllm_worker.plan.setup import Parallel
from vllm_worker.plan.verdict import context_floor, fallbacks
from vllm_worker.startup import compile_cache
from vllm_worker.startup.caution import Caution, MeasuredCache, safer_options
from vllm_worker.startup.compile_cache import CompileCache, cache_for
from vllm_worker.startup.preflight import Prepared, prepare
from vllm_worker.units import GIB

_MEMORY_RETURN_S = 10
_CONTEXT_MARGIN = 1.02  # for the rounding to whole blocks
_NCCL_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")


@dataclass(frozen=True)
class Engine:
    """A running engine, as jobs and the supervisor see it."""

    process: EngineProcess
    deployment: Deployment
    schema: Schema
    passed_trial: bool = False
    parses_reasoning: bool = False
    takes_tools: bool = True  # as far as is known, its chat template shows them to the model
    gpu: str = ""
    adapter_store: AdapterStore | None = None
    adapter_slots: int = 1  # in the host's RAM

    @property
    def client(self) -> Client:
        return self.process.client

    @property
    def facts(self) -> Facts:
        return self.process.facts

    async def watch(self, has_work: Callable[[], bool]) -> None:
        stall_timeout_s = self.deployment.settings.engine_stall_timeout
        await self.process.watch(has_work, stall_timeout_s, on_cpu=self.schema.device == "cpu")

    async def is_down(self) -> bool:
        return await self.process.is_down()

    async def autopsy(self, requests: Sequence[Any] | None = None) -> Failure:
        return await self.process.autopsy(requests)


class Launcher:
    _prepared: Prepared
    _schema: Schema
    _cache: CompileCache

    def __init__(self, head_start: HeadStart, environ: Mapping[str, str]) -> None:
        self._head_start, self._environ = head_start, environ
        self._process: EngineProcess | None = None
        self._first: Facts | None = None  # of the first engine that served
        self._has_checked_files = False
        self._is_closed = False

    @property
    def choices(self) -> list[str]:
        """The worker's own, that a start could do without."""
        return list(self._fallbacks())

    async def prepare(self) -> None:
        installation = self._head_start.installation()
        self._schema = self._head_start.schema or await asyncio.to_thread(self._head_start.describe)
        if not self._is_closed:  # a second look will likely fail again, and need no engine
            self._head_start.fork_server()
        early: concurrent.futures.Future[Prepared] = concurrent.futures.Future()
        preparing = asyncio.create_task(
            asyncio.to_thread(
                prepare, self._environ, self._schema, shards_loaded=self._shards_loaded, on_set_up=early.set_result
            )
        )
        try:
            await asyncio.wait([preparing, asyncio.wrap_future(early)], return_when=asyncio.FIRST_COMPLETED)
            self._prepared = preparing.result() if preparing.done() else early.result()
            await asyncio.to_thread(self._fill_cache, installation)
            if not preparing.done():
                await self._set_up_beside(preparing)
            self._prepared = preparing.result()
        finally:
            preparing.cancel()

    async def _set_up_beside(self, download: Awaitable[object]) -> None:
        """If this engine fails, that counts for nothing: the first attempt is then made with the weights there."""
        caution = Caution()
        options = self._options(caution)
        self._process = process = self._new_process(options)
        process.set_up(
            self._arguments(options, caution),
            self._environment(),
            spawn=self._spawns(caution),
            headers=self._prepared.headers,
        )
        await download
        if not process.is_held:
            await process.stop()

    def _fill_cache(self, installation: Installation) -> None:
        self._cache = cache_for(self._prepared)
        self._cache.restore(installation.home / "modelinfos")
        self._cache.link_kernels(installation.kernels / str(self._architecture))

    def _shards_loaded(self) -> int:
        """All of them once an engine has served, whatever its log said."""
        return sys.maxsize if self._first else self._process.output.shards_loaded if self._process else 0

    @property
    def _architecture(self) -> int:
        return round(10 * self._prepared.case.hardware.capability)

    async def launch(self, caution: Caution) -> Engine:
        """Raises Failure, and leaves no process behind if it does."""
        try:
            return await self._launch(caution)
        except Failure as failure:
            if failure.code == "unsupported_model" and await self._mends_files():
                return await self.launch(caution)
            raise self._with_advice(failure) from None

    async def _launch(self, caution: Caution) -> Engine:
        began, options = time.monotonic(), self._options(caution)
        if not (self._process and self._process.is_held):
            await self._clear_the_way(caution)
            self._process = self._new_process(options)
        process = self._process
        started = await process.start(
            self._arguments(options, caution),
            self._environment(),
            spawn=self._spawns(caution),
            timeout_s=self._prepared.deployment.settings.vllm_startup_timeout,
            trial=None,
        )
        # Without a trial, an engine that every request kills would get each job blamed in turn.
        passed_trial = started and self._first is not None and await self._passes_trial(process)
        if not started or await process.is_down():
            raise await process.autopsy()
        await self._check_context(process)
        self._log_start(process, began)
        compile_cache.remember(self._size_file(caution), process.facts.kv_bytes)
        self._first, process.has_served = self._first or process.facts, True
        asyncio.get_running_loop().run_in_executor(None, self._cache.publish)
        return self._engine(process, options, passed_trial)

    async def _clear_the_way(self, caution: Caution) -> None:
        if self._process:
            await self._wait_for_gpu_memory()
        if caution.is_second_try and not self._first and self._cache.is_shared:
            self._cache.discard()  # it may be what broke the last attempt

    def _new_process(self, options: Options) -> EngineProcess:
        return EngineProcess(self._head_start.fork_server(), options | self._circumstances())

    def _arguments(self, options: Options, caution: Caution) -> list[str]:
        sized = options | compile_cache.recall(self._size_file(caution))
        return [*to_arguments(sized, self._schema), *self._prepared.deployment.raw_arguments]

    def _spawns(self, caution: Caution) -> bool:
        return caution.spawn or self._prepared.deployment.settings.engine_start_method == "spawn"

    def _size_file(self, caution: Caution) -> Path | None:
        """Only for a first attempt, so that a size that does not work here costs no more than that."""
        is_first_attempt = caution == Caution() and not self._first and self._cache.is_shared
        return compile_cache.place_of(self._cache.root, self._prepared) if is_first_attempt else None

    def _engine(self, process: EngineProcess, options: Options, passed_trial: bool) -> Engine:
        deployment, case = self._prepared.deployment, self._prepared.case
        store = AdapterStore(deployment, case.metadata.checkpoint, options.get("max_lora_rank", 0))
        return Engine(
            process,
            deployment,
            self._schema,
            passed_trial,
            parses_reasoning="reasoning_parser" in options,
            takes_tools=takes_tools(case.metadata),
            gpu=case.hardware.name,
            adapter_store=store if deployment.settings.lora_sources else None,
            adapter_slots=options.get("max_cpu_loras", 1),
        )

    def _environment(self) -> dict[str, str]:
        deployment = self._prepared.deployment
        env = self._cache.variables(self._environ) | {MAX_PROMPTS_VARIABLE: str(deployment.settings.max_prompts)}
        shape = self._prepared.case.metadata.checkpoint.shape
        if self._schema.device == "cuda" and shape and shape.caches and not self._first:
            env[KERNELS_VARIABLE] = f"{self._architecture},{shape.vocab}"
        env[MODEL_NAME_VARIABLE] = deployment.model.name
        return env | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if deployment.settings.lora_sources else {})

    def _options(self, caution: Caution) -> Options:
        prepared, fallbacks = self._prepared, self._fallbacks()
        taken_back = {key: value for name in caution.withdrawn for key, value in fallbacks[name].items()}
        if taken_back and not self._first:
            log.warning("Taking back the worker's own choice of %s.", ", ".join(map(str.upper, taken_back)))
        options = {name: value for name, value in (prepared.options | taken_back).items() if value is not None}
        changes = safer_options(options, caution, batch_limits(options, prepared.case.hardware), self._measured())
        if changes and (caution.rung or caution.spare_ram):
            log.warning("Starting on a safer plan. To make it permanent, set %s.", as_variables(changes))
        return options | changes

    def _fallbacks(self) -> dict[str, Options]:
        return fallbacks(self._prepared.case, self._prepared.plan)

    def _measured(self) -> MeasuredCache | None:
        first, prepared = self._first, self._prepared
        if not (first and first.kv_bytes and first.kv_tokens) or "num_gpu_blocks_override" in prepared.options:
            return None
        if self._schema.sizes_cache_after_warmup and "kv_cache_memory_bytes" not in prepared.options:
            return None  # the size that was noted is then only an upper bound
        # With data parallelism, vLLM's count of tokens may be that of all ranks.
        share = _CONTEXT_MARGIN * Parallel.of(prepared.options).data * first.max_model_len / first.kv_tokens
        return MeasuredCache(first.kv_bytes, int(share * first.kv_bytes), prepared.case.hardware.total_bytes)

    def _circumstances(self) -> Options:
        """What a fix must know beside vLLM's options, so as not to advise what is already so."""
        deployment, stored = self._prepared.deployment, self._prepared.case.metadata.checkpoint.quantization
        known: Options = {name.lower(): True for name in _NCCL_SWITCHES if deployment.env.get(name) == "1"}
        known["quantization_is_asked"] = "quantization" in deployment.options
        return known | ({"quantization": f"int{stored.bits or 8}"} if stored else {})

    async def _passes_trial(self, process: EngineProcess) -> bool:
        deployment = self._prepared.deployment
        route, body = trial_for(process.facts, deployment.served_names[0])
        timeout_s = deployment.settings.engine_stall_timeout
        return await process.passes(route, body, timeout_s, on_cpu=self._schema.device == "cpu")

    async def _mends_files(self) -> bool:
        if self._has_checked_files:
            return False
        self._has_checked_files = True
        log.warning("vLLM cannot load the model, so its files are checked against their hashes.")
        self._prepared = await asyncio.to_thread(prepare, self._environ, self._schema, distrust=True)
        return self._prepared.was_mended

    def _with_advice(self, failure: Failure) -> Failure:
        case = self._prepared.case
        if failure.code == "gpu_out_of_memory" and failure.cause.phase == "weights":
            failure = advise_after_start(case, failure)
        return considering_the_pool(failure, case, self._prepared.deployment.env.get("RUNPOD_GPU_SIZE", ""))

    async def close(self) -> None:
        self._is_closed = True
        if self._first:
            self._cache.abandon_draft()
        if self._process:
            await self._process.stop()
        self._head_start.close()

    async def _wait_for_gpu_memory(self) -> None:
        """The driver frees a dead process's memory a little after the process is gone."""
        hardware = self._prepared.case.hardware
        for _ in range(_MEMORY_RETURN_S * 10 if hardware.device == "cuda" else 0):
            now = await asyncio.to_thread(probe, self._schema, self._environ)
            if now.free_bytes > hardware.free_bytes - GIB // 4:
                return
            await asyncio.sleep(0.1)

    async def _check_context(self, process: EngineProcess) -> None:
        """vLLM's `auto` settles for any length, however short."""
        prepared, length = self._prepared, process.facts.max_model_len
        if self._first and length < self._first.max_model_len:  # streams under way count on it
            await process.stop()
            raise Failure("context_does_not_fit", f"The context has shrunk to {length} tokens.", "Retry.")
        chosen_for_user = prepared.options["max_model_len"] == AUTO_CONTEXT and process.facts.generates
        enforced = prepared.deployment.settings.fit_check == "enforce"
        if chosen_for_user and enforced and length < context_floor(prepared.case):
            await process.stop()
            raise Failure(
                "model_does_not_fit",
                f"Beside the weights, the KV cache holds a context of only {length} tokens.",
                advice((Remedy(f"set MAX_MODEL_LEN={length} to accept that"), FP8_CACHE, LARGER_GPU), prepared.options),
                {"longest": length},
            )

    def _log_start(self, process: EngineProcess, began: float) -> None:
        measured = process.output.measured | asdict(process.facts)
        log.info("Memory, beside vLLM's own figures:\n  %s", "\n  ".join(report.table(self._prepared.plan, measured)))
        phases = [f"{phase} {seconds:.1f} s" for phase, seconds in process.output.phase_s.items()]
        if self._first:
            log.info("Ready again after %.1f s: %s.", time.monotonic() - began, ", ".join(phases))
        else:
            age_s = time.monotonic() - self._head_start.began_s
            log.info("Ready after %.1f s: %s.", age_s, ", ".join([self._prepared.phases, *phases]))
