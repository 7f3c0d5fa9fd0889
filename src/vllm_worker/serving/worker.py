"""The worker's main task, and what every way in shares: the supervisor, the runner, and an orderly end."""

import asyncio
import os
import resource
import signal
import sys
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any, NoReturn, TypeVar

import uvloop

from vllm_worker import logs
from vllm_worker.clock import Clock, RunningTime
from vllm_worker.config.access import why_closed
from vllm_worker.config.deployment import all_variables
from vllm_worker.config.front_end import read_front_end
from vllm_worker.config.settings import Settings, read_settings
from vllm_worker.engine.protocol import Facts
from vllm_worker.engine.spawner import Spawner
from vllm_worker.failures import unexpected
from vllm_worker.fit import concurrency
from vllm_worker.jobs.memory import RequestMemory, limit_bytes
from vllm_worker.jobs.running import Runner
from vllm_worker.logs import log, log_bug
from vllm_worker.startup.launcher import Launcher
from vllm_worker.startup.preparer import Preparer
from vllm_worker.startup.time_limit import start_limit_s
from vllm_worker.supervision.supervisor import State, Supervisor
from vllm_worker.tasks import Tasks, cleaning_up

_LAST_UPLOADS_S = 5
_CLEAN_UP_S = 5
_OPEN_FILES = 65535

Serve = Callable[["Worker"], Coroutine[Any, Any, int | None]]
T = TypeVar("T")


class Worker:
    def __init__(
        self,
        supervisor: Supervisor,
        settings: Settings,
        variables: Mapping[str, str] | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.clock = clock or Clock()
        self.settings = settings
        self.front_end = read_front_end(variables or {})
        self.closed = why_closed(settings, variables or {})
        self.supervisor = supervisor
        self.tasks = Tasks(on_error=self.fail)
        self.jobs: set[asyncio.Task[Any]] = set()
        self.runner = Runner(supervisor, settings, self.tasks)
        self.memory = RequestMemory(limit_bytes(settings))
        self.concurrency = settings.max_concurrency or concurrency.WITHOUT_A_CACHE
        self.ending = asyncio.Event()
        self.changed = asyncio.Event()  # anything that bears on taking jobs; whoever waits on it clears it
        self._sized_for: Facts | None = None
        self._has_failed = False
        self._has_drained = False
        supervisor.on_change = self._on_change

    async def run(self, serve: Serve) -> int:
        """The main task, which owns all others. Returns the exit code.

        `serve` returns once `ending` is set and its jobs have ended, perhaps with an exit code.
        """
        self.tasks.spawn(self.supervisor.run())
        self.tasks.spawn(self._after_each_pause())
        serving = self.tasks.spawn(serve(self))
        await asyncio.wait([serving])
        if not self._has_drained:  # `serve` has failed, and left its jobs behind
            await self.drain(self.jobs)
        await self.tasks.cancel_all(_CLEAN_UP_S)
        self.runner.adapters.close()

        if self._has_failed or self.supervisor.state in (State.STOPPED, State.STANDING_BACK):
            return 1
        return serving.result() or 0

    async def _after_each_pause(self) -> None:
        wakings = 0
        while True:
            await self.clock.until_woken(wakings)
            wakings = self.clock.wakings
            hub = sys.modules.get("vllm_worker.model.hub")  # if it has been used
            if hub and hasattr(hub, "forget_connections"):  # another thread may still be importing it
                hub.forget_connections()
            self.changed.set()

    def begin_job(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = self.tasks.spawn(work)
        self.jobs.add(task)
        task.add_done_callback(self.jobs.discard)
        return task

    def fail(self, error: BaseException) -> None:
        """After an error that nobody expected, the jobs fail as retryable and the worker ends."""
        log_bug(error)
        self._has_failed = True
        self.runner.stop(unexpected(error))
        self.end()

    def end(self) -> None:
        self.ending.set()
        self.changed.set()

    async def drain(self, jobs: Collection["asyncio.Task[Any]"]) -> None:
        """Gives the jobs in hand their grace period, then fails them and lets them say so."""
        self._has_drained = True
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
        limits = (facts.kv_tokens if facts.generates else 0, facts.max_model_len, facts.max_num_seqs)
        self.concurrency = self.settings.max_concurrency or concurrency.jobs_at_once(*limits)
        log.info("Running up to %d jobs at once.", self.concurrency)
        held = concurrency.typical_requests_held(*limits)
        if 0 < held < (self.settings.max_concurrency or 0):
            log.warning("That is more than the %d typical requests that the engine holds; the rest will wait.", held)


class _Loop(RunningTime, uvloop.Loop):  # type: ignore[misc]  # uvloop's own stubs differ from asyncio's
    set_alarm = uvloop.Loop.call_later

    def __init__(self) -> None:
        self.clock = Clock()
        super().__init__()


def run_worker(head_start: Spawner, serve: Serve) -> NoReturn:
    """Runs the main task as this process, and exits."""

    async def main() -> NoReturn:
        exit_code = 1
        try:
            worker = _worker_of_this_process(head_start, loop.clock)
            worker.tasks.spawn(loop.clock.tick())
            exit_code = await worker.run(serve)
        except Exception as error:
            log_bug(error)
        finally:
            for step in (head_start.close, sys.stdout.flush, logs.flush):
                with cleaning_up():
                    step()
            os._exit(exit_code)  # a thread that is stuck cannot be interrupted, and a normal exit would wait for it

    _raise_open_files_limit()
    loop = _Loop()
    asyncio.Runner(loop_factory=lambda: loop).run(main())
    raise AssertionError


def _raise_open_files_limit() -> None:
    """As vllm serve does. A request in HTTP mode takes two sockets, and many hosts allow 1,024 at first."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _worker_of_this_process(spawner: Spawner, clock: Clock) -> Worker:
    variables = all_variables(os.environ, spawner.schema)
    settings, _ = read_settings(variables)
    logs.use_json(settings.log_format == "json")
    supervisor = Supervisor(Launcher(spawner, Preparer(spawner, os.environ)), settings, start_limit_s(variables))
    worker = Worker(supervisor, settings, variables, clock)

    def on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        was_raised_by_a_callback = "handle" in context and "exception" in context
        if was_raised_by_a_callback:
            worker.fail(context["exception"])
        else:  # such as a connection that broke, which is that caller's matter
            loop.default_exception_handler(context)

    loop = asyncio.get_running_loop()
    loop.set_exception_handler(on_loop_error)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, worker.end)
    return worker
