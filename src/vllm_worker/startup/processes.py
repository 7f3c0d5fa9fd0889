"""An attempt's process: beginning it, and ending it so that the next has the card."""

import asyncio
import contextlib
from functools import partial

from vllm_worker.config.deployment import Deployment
from vllm_worker.engine.engine_process import EngineProcess
from vllm_worker.engine.spawner import Spawner
from vllm_worker.engine.stall import Limits
from vllm_worker.fit.case import Case
from vllm_worker.fit.probe import probe
from vllm_worker.startup.attempt import Attempt
from vllm_worker.startup.compile_cache import CompileCache
from vllm_worker.startup.time_limit import silence_limit_s
from vllm_worker.tasks import in_own_thread
from vllm_worker.units import GIB

_MEMORY_RETURN_S = 10


def process_for(attempt: Attempt, case: Case, cache: CompileCache, spawner: Spawner) -> EngineProcess:
    kernels = spawner.installation().kernels / str(case.hardware.architecture)
    if "prebuilt_kernels" in attempt.spec.features:
        cache.link_kernels(kernels)
    else:
        cache.unlink_kernels(kernels)
    return EngineProcess(spawner.fork_server(attempt.spec.features, attempt.cured_variables), attempt.settings)


async def clear_the_card(process: EngineProcess, case: Case, spawner: Spawner) -> None:
    """The driver frees a dead process's memory a little after the process is gone. Raises Failure."""
    await process.stop()
    if case.hardware.device != "cuda":
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_MEMORY_RETURN_S):  # the driver of a card that has hung may never answer
            while True:
                now = await in_own_thread(partial(probe, case.schema, spawner.environ))
                if now.free_bytes > case.hardware.free_bytes - GIB // 4:
                    return
                await asyncio.sleep(0.1)


def starting_limits(deployment: Deployment) -> Limits:
    return Limits.of(silence_limit_s(deployment), is_stated="VLLM_STARTUP_TIMEOUT" in deployment.env)
