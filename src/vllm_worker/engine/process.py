"""One life of the engine: from the fork to the diagnosis of its death."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_worker.config.flags import Options
from vllm_worker.diagnosis import causes
from vllm_worker.engine import protocol, stall
from vllm_worker.engine.client import Client
from vllm_worker.engine.log_reader import LogReader
from vllm_worker.engine.parent import ForkServer
from vllm_worker.engine.protocol import Facts as Facts
from vllm_worker.engine.stall import usage_of
from vllm_worker.failures import Failure
from vllm_worker.inside.evidence import ERRORS_FILE_VARIABLE, HOLD_FILE
from vllm_worker.logs import log
from vllm_worker.plan.probe import oom_kills

_TICK_S = 0.25
_QUIET_BEFORE_LOOKING_S = 5  # reading every process's usage would slow a healthy start
_LAST_WORDS_S = 2
_TEARDOWN_S = 30


class EngineProcess:
    """Timeouts count ticks of this loop and not the clock, so that time in a paused container does not count."""

    facts: Facts

    def __init__(self, server: ForkServer, options: Options) -> None:
        self._server, self._options = server, options
        # Socket paths are limited to 107 bytes, and TMPDIR can be long.
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-worker-", dir="/tmp"))
        self._errors_file = self._folder / "errors.jsonl"
        self._hold_file = self._folder / HOLD_FILE
        self.socket_path = self._folder / "engine.sock"
        self.client = Client(self.socket_path)
        self.output = LogReader("setup" if server.imported else "imports")
        self.down = asyncio.Event()
        self.has_served = False  # from then on, a request's words can be in its errors
        self._listening, self._exited, self._gone = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._pid: int | None = None
        self._exit_codes: list[int] = []
        self._stall: Failure | None = None
        self._silent_s = 0.0
        self._usage: stall.Usage | None = None
        self._oom_kills_before = oom_kills()
        server.on_message, server.on_output = self._handle, self.output.add
        server.listen()

    def set_up(self, arguments: list[str], env: dict[str, str], *, spawn: bool, headers: dict[str, Any]) -> None:
        """Does the part of a start that needs no weights. `start` lets it go on."""
        self._hold_file.write_text(json.dumps(headers))
        self.output.hold()
        self._fork(arguments, env, spawn)

    @property
    def is_held(self) -> bool:
        """By `set_up`, with nothing gone wrong."""
        is_out_of_step = self.down.is_set() or self._errors_file.exists() or self._listening.is_set()
        return self._hold_file.exists() and not is_out_of_step

    async def start(
        self, arguments: list[str], env: dict[str, str], *, spawn: bool, timeout_s: float, trial: dict[str, Any] | None
    ) -> bool:
        """`trial` is a completion that a generating engine must survive to count as started."""
        if self._hold_file.exists():
            self._hold_file.unlink()
            self.output.go_on()
        else:
            self._fork(arguments, env, spawn)
        return await _first_of(self._answers(trial), self._watch_start(timeout_s, spawn)) is True

    def _fork(self, arguments: list[str], env: dict[str, str], spawn: bool) -> None:
        spec = {
            "arguments": [*arguments, f"--uds={self.socket_path}"],
            "env": env | {ERRORS_FILE_VARIABLE: str(self._errors_file)},
            "spawn": spawn,
        }
        (self._folder / "spec.json").write_text(json.dumps(spec))
        self._server.fork(self._folder / "spec.json")

    async def _answers(self, trial: dict[str, Any] | None) -> bool:
        await self._listening.wait()
        if trial and self.facts.generates:
            await self.client.answers("/v1/completions", trial)
        is_healthy = await self.client.answers("/health")
        if is_healthy:
            self.output.end_of_start()
        return is_healthy

    async def passes(self, route: str, body: dict[str, Any], stall_timeout_s: float, *, on_cpu: bool) -> bool:
        """Whether it answers this request. If not, it may be down."""
        watching = self.watch(lambda: True, stall_timeout_s, on_cpu=on_cpu)
        out_of_patience = asyncio.sleep(stall_timeout_s * stall.PATIENCE_FACTOR)
        return await _first_of(self.client.answers(route, body), watching, out_of_patience) is True

    async def _watch_start(self, timeout_s: float, spawn: bool) -> None:
        progress, silence = -1, stall.Silence()
        while not stall.start_has_stalled(silence, timeout_s, forked=not spawn):
            if await self._goes_down_in_a_tick():
                return
            if progress != self.output.progress:
                progress, silence = self.output.progress, stall.Silence()
            is_quiet = silence.silent_s > min(_QUIET_BEFORE_LOOKING_S, timeout_s / 4)
            silence = stall.while_starting(silence, _TICK_S, self._activity(look=is_quiet))
        self._stall = Failure(
            "startup_timeout",
            f"The engine's start made no progress for {silence.silent_s:g} s, in the phase '{self.output.phase}'.",
            causes.fix_for_a_stalled_start(self._options, silence.silent_s >= timeout_s),
            {"phase": self.output.phase, "stalled_s": silence.silent_s},
        )

    async def watch(self, has_work: Callable[[], bool], stall_timeout_s: float, *, on_cpu: bool) -> None:
        """Returns when the engine is down or hung."""
        while not await self._goes_down_in_a_tick():
            activity = self._activity(look=self._silent_s > 0)
            self._silent_s = stall.while_serving(self._silent_s, _TICK_S, activity, on_cpu=on_cpu) if has_work() else 0
            if self._silent_s > stall_timeout_s + _TICK_S:
                was_stopped = bool(self._usage and self._usage.is_stopped)
                self._stall = causes.hung(stall_timeout_s, self._options, was_stopped=was_stopped)
                self.down.set()

    async def _goes_down_in_a_tick(self) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.down.wait(), _TICK_S)
        if self._errors_file.exists():  # vLLM waits for minutes on a failed rank that is not the one that answers
            self.down.set()
        return self.down.is_set()

    def _activity(self, *, look: bool) -> stall.Activity:
        before, self._usage = self._usage, usage_of(self._server.pid) if look else None
        return stall.Activity.between(before, self._usage, _TICK_S) if before and self._usage else stall.Activity()

    async def is_down(self) -> bool:
        """After a request failed: was that the request's own matter, or is the engine gone?"""
        if not self.down.is_set() and (not await self.client.answers("/health") or self._errors_file.exists()):
            self.down.set()
        return self.down.is_set()

    async def autopsy(self, requests: Sequence[Any] | None = None) -> Failure:
        """Kills what is left of the engine, and gives the first cause, with no word of these requests in it."""
        if self._stall is None and not self._errors_file.exists():
            with contextlib.suppress(TimeoutError):  # a dying engine reports its exit codes first
                await asyncio.wait_for(self._exited.wait(), _LAST_WORDS_S)
        elif self._stall is None:
            with contextlib.suppress(TimeoutError):  # for its traceback to reach the log
                await asyncio.wait_for(self._exited.wait(), _TICK_S)
        self._server.drain_output()
        evidence = causes.Evidence(
            was_ready=self.has_served,
            errors=self._errors(),
            output=list(self.output.tail),
            exit_codes=list(self._exit_codes),
            oom_killed=oom_kills() > self._oom_kills_before,
            phase=self.output.phase,
            requests=requests,
        )
        await self.stop()
        return self._stall or await asyncio.to_thread(causes.diagnose_death, evidence, self._options)

    async def stop(self) -> None:
        """Returns once its processes, and so their memory, are gone."""
        self.down.set()
        if self._pid is None:
            self._server.close()  # still importing, or about to fork
        elif not self._gone.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            self._server.resume()
            try:
                await asyncio.wait_for(self._gone.wait(), _TEARDOWN_S)
            except TimeoutError:
                self._server.close()
        await self.client.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case protocol.Pulse():
                self._silent_s = 0
            case protocol.Ending(numbers):
                self.client.announce_ends(numbers)
            case protocol.Imported(can_fork):
                self.output.enter("setup")
                if not can_fork:
                    log.warning("An import initialised CUDA, so the engine is spawned rather than forked.")
            case protocol.Forked(pid):
                self._pid = pid
            case Facts():
                self.facts = message
                self.output.enter("server")
                self._listening.set()
            case protocol.CoreDied(codes):
                self._exit_codes += codes
                self.down.set()
            case protocol.Exited(code):
                self._exit_codes.append(code)
                self.down.set()
                self._exited.set()
            case protocol.Gone():
                self._gone.set()

    def _errors(self) -> list[causes.Raised]:
        errors = []
        with contextlib.suppress(OSError, ValueError), self._errors_file.open() as file:
            for line in file:
                errors.append(json.loads(line))
        return errors


async def _first_of(*waits: Awaitable[object]) -> object:
    """The result of whichever ends first."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task.result() for task in tasks if task.done())
    finally:
        for task in tasks:
            task.cancel()
