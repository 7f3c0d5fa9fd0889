"""What every way in shares: the supervisor, the runner, and an orderly end."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Collection, Coroutine
from typing import Any, NoReturn

import uvloop

from vllm_worker import logs
from vllm_worker.config.deployment import all_variables
from vllm_worker.config.front_end import FrontEnd, read_front_end
from vllm_worker.config.settings import Settings, read_settings
from vllm_worker.engine.protocol import Facts
from vllm_worker.engine.spawner import Spawner
from vllm_worker.jobs.running import Runner
from vllm_worker.logs import log, log_bug
from vllm_worker.plan.setup import MOST_CONCURRENCY
from vllm_worker.startup.launcher import Launcher
from vllm_worker.supervision.supervisor import State, Supervisor

_TYPICAL_REQUEST_TOKENS = 2048
_CONCURRENCY_WITHOUT_CACHE = 30
_LAST_UPLOADS_S = 5


def concurrency_for(facts: Facts) -> int:
    """Takes as many typical requests as the KV cache holds, within vLLM's batch."""
    if not (facts.generates and facts.kv_tokens):
        return _CONCURRENCY_WITHOUT_CACHE
    return max(min(_requests_held(facts), MOST_CONCURRENCY), 4)


def _requests_held(facts: Facts) -> int:
    return min(facts.kv_tokens // min(facts.max_model_len, _TYPICAL_REQUEST_TOKENS), facts.max_num_seqs)


class Worker:
    def __init__(self, supervisor: Supervisor, settings: Settings, front_end: FrontEnd | None = None) -> None:
        self.settings = settings
        self.front_end = front_end or FrontEnd()
        self.supervisor = supervisor
        self.runner = Runner(supervisor, settings)
        self.concurrency = settings.max_concurrency or _CONCURRENCY_WITHOUT_CACHE
        self.ending = asyncio.Event()
        self.changed = asyncio.Event()  # anything that bears on taking jobs; whoever waits on it clears it
        self._sized_for: Facts | None = None
        supervisor.on_change = self._on_change

    def end(self) -> None:
        self.ending.set()
        self.changed.set()

    async def drain(self, jobs: Collection["asyncio.Task[Any]"]) -> None:
        """Gives the jobs in hand their grace period, then fails them and lets them say so."""
        if jobs:
            log.info("Stopping; %d jobs get %g s to finish.", len(jobs), self.settings.shutdown_grace_period)
            await asyncio.wait(jobs, timeout=self.settings.shutdown_grace_period)
        self.runner.stop()
        if jobs:
            await asyncio.wait(jobs, timeout=_LAST_UPLOADS_S)

    def _on_change(self) -> None:
        self.changed.set()
        if self.supervisor.state is State.STOPPED:
            self.end()
        engine = self.supervisor.engine
        if engine and engine.facts is not self._sized_for:
            self._size_for(engine.facts)

    def _size_for(self, facts: Facts) -> None:
        self._sized_for = facts
        self.concurrency = self.settings.max_concurrency or concurrency_for(facts)
        log.info("Running up to %d jobs at once.", self.concurrency)
        held = _requests_held(facts)
        if facts.generates and 0 < held < (self.settings.max_concurrency or 0):
            log.warning("That is more than the %d typical requests that the engine holds; the rest will wait.", held)


def run_worker(head_start: Spawner, serve: Callable[[Worker], Coroutine[Any, Any, int | None]]) -> NoReturn:
    """`serve` returns once `Worker.ending` is set and its jobs have ended, perhaps with an exit code."""

    async def main() -> NoReturn:
        variables = all_variables(os.environ, head_start.schema)
        settings, _ = read_settings(variables)
        logs.use_json(settings.log_format == "json")
        worker = Worker(Supervisor(Launcher(head_start, os.environ), settings), settings, read_front_end(variables))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, worker.end)
        supervising = asyncio.create_task(worker.supervisor.run())
        try:
            exit_code = await serve(worker) or int(worker.supervisor.state in (State.STOPPED, State.STANDING_BACK))
        except Exception as error:
            log_bug(error)
            exit_code = 1
        supervising.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await supervising
        head_start.close()
        worker.runner.adapters.close()
        sys.stdout.flush()
        logs.flush()
        os._exit(exit_code)  # a download's threads cannot be interrupted, and a normal exit would wait for them

    uvloop.run(main())
    raise AssertionError
