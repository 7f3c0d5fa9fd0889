"""One life of the engine: from the fork to the diagnosis of its death."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from vllm_worker.config.values import tidy
from vllm_worker.engine import protocol, stall
from vllm_worker.engine.client import Client
from vllm_worker.engine.diagnosis import causes, tracebacks
from vllm_worker.engine.diagnosis.remedies import CurrentSettings
from vllm_worker.engine.hang_watch import HangWatch
from vllm_worker.engine.log_privacy import Censor
from vllm_worker.engine.log_reader import LogReader
from vllm_worker.engine.protocol import Facts
from vllm_worker.engine.spawner import ForkServer
from vllm_worker.engine.trial import Trial
from vllm_worker.failures import Failure
from vllm_worker.fit.probe import oom_kills
from vllm_worker.logs import warn_once
from vllm_worker.tasks import cleaning_up, first_of, is_set_within

_TICK_S = 0.25
_QUIET_BEFORE_LOOKING_S = 5  # reading every process's usage would slow a healthy start
_LAST_WORDS_S = 2
_TEARDOWN_S = 30


class EngineProcess:
    facts: Facts

    def __init__(self, server: ForkServer, settings: CurrentSettings) -> None:
        self._server = server
        self._settings = settings
        # Socket paths are limited to 107 bytes, and TMPDIR can be long.
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-worker-", dir="/tmp"))
        self.socket_path = self._folder / "engine.sock"
        self.client = Client(self.socket_path)
        wants_all = tidy(server.environ).get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"
        censor = None if wants_all else Censor(server.schema.vllm_folder if server.schema else None)
        self.output = LogReader("setup" if server.imported else "imports", censor)
        self.down = asyncio.Event()
        self.has_served = False  # from then on, a request's words can be in its errors
        self.usage_listeners: dict[int, Callable[[protocol.Used], None]] = {}  # by the number of a request
        self._listening = asyncio.Event()
        self._exited = asyncio.Event()
        self._gone = asyncio.Event()
        self._pid: int | None = None
        self._is_forked = False
        self._errors: list[tracebacks.FatalException] = []
        self._exit_codes: list[int] = []
        self._stall: Failure | None = None
        self._meter = stall.Meter(server.pid)
        self._oom_kills_before = oom_kills()
        self._segments: set[Path] = set()
        server.on_message = self._handle
        server.on_output = self.output.add
        server.listen()

    def begin(self, spec: protocol.Spec) -> None:
        spec = replace(spec, arguments=[*spec.arguments, f"--uds={self.socket_path}"])
        self._is_forked = "fork" in spec.features
        spec.write(self._folder / "spec.json")
        self._server.fork(self._folder / "spec.json")

    async def becomes_ready(self, limits: stall.Limits) -> bool:
        return await first_of(self._is_healthy_once_listening(), self._watch_start(limits)) is True

    async def _is_healthy_once_listening(self) -> bool:
        await self._listening.wait()
        is_healthy = await self.client.is_alive()
        if is_healthy:
            self.output.end_of_start()
        return is_healthy

    async def _watch_start(self, usual: stall.Limits) -> None:
        """Returns when the engine is down, or its start has stalled."""
        progress = -1
        silence = stall.Silence()
        limits = usual
        while not stall.start_has_stalled(silence, limits, forked=self._is_forked):
            if await is_set_within(self.down, _TICK_S):
                return
            if progress != self.output.progress:
                progress = self.output.progress
                silence = stall.Silence()
                in_this_phase = partial(causes.start_timeout_s, phase=self.output.phase, now=self._settings)
                limits = stall.Limits(in_this_phase(usual.idle_s), in_this_phase(usual.computing_s))
            if silence.silent_s > min(_QUIET_BEFORE_LOOKING_S, usual.idle_s / 4):
                activity = self._meter.activity_in(_TICK_S)
            else:
                activity = stall.Activity()
                self._meter.forget()
            silence = stall.while_starting(silence, _TICK_S, activity)

        ran_out_of_time = stall.start_is_out_of_time(silence, limits)
        phase = self.output.phase
        self._stall = causes.stalled_start(silence.silent_s, phase, self._settings, ran_out_of_time=ran_out_of_time)

    async def passes(self, trial: Trial, limits: stall.Limits, *, on_cpu: bool) -> bool:
        """Returns whether it answers this request. If not, it may be down."""
        watching = self.watch(lambda: True, limits, on_cpu=on_cpu)
        out_of_patience = asyncio.sleep(limits.idle_s * stall.PATIENCE_FACTOR)
        return await first_of(self.client.answers(*trial), watching, out_of_patience) is True

    async def watch(
        self, has_work: Callable[[], bool], limits: stall.Limits, *, on_cpu: bool, trial: Trial | None = None
    ) -> None:
        """Returns when the engine is down or hung."""
        hang_watch = HangWatch(self.client, self._meter, limits, on_cpu=on_cpu)
        await first_of(self.down.wait(), hang_watch.until_hung(has_work, trial))
        if not self.down.is_set():
            self._stall = causes.hung(limits.idle_s, self._settings, was_stopped=self._meter.saw_a_stopped_process)
            self._go_down()

    async def is_down(self) -> bool:
        """After a request failed: was that the request's own matter, or is the engine gone?"""
        if await self.client.is_alive():
            self._server.drain_output()  # word of its death may be waiting
        else:
            self._go_down()
        return self.down.is_set()

    def _go_down(self) -> None:
        self.down.set()
        self.client.hang_up()

    async def autopsy(self, requests: Sequence[Any] | None = None) -> Failure:
        """Kills what is left of the engine, and returns the first cause, with no word of these requests in it."""
        self._go_down()
        if self._stall is None:
            # A dying engine reports its exit codes last. With an exception in hand, only its traceback is awaited.
            await is_set_within(self._exited, _TICK_S if self._errors else _LAST_WORDS_S)
        self._server.drain_output()
        evidence = causes.Evidence(
            was_ready=self.has_served,
            errors=self._first_errors(),
            output=list(self.output.tail),
            exit_codes=list(self._exit_codes),
            oom_killed=oom_kills() > self._oom_kills_before,
            phase=self.output.phase,
            requests=requests,
        )
        await self.stop()
        return self._stall or await asyncio.to_thread(causes.diagnose_death, evidence, self._settings)

    def _first_errors(self) -> list[tracebacks.FatalException]:
        """Without the feature `evidence`, those of vLLM's other processes are only in the log."""
        if self.has_served and "evidence" in self.facts.features:
            return list(self._errors)
        logged = [tracebacks.read_traceback(lines, was_ready=self.has_served) for lines in self.output.fatal_records]
        fatal = [error for error in logged if error and not self._was_survived(error)]
        return [*fatal, *self._errors] if self.has_served else [*self._errors, *fatal]

    def _was_survived(self, error: tracebacks.FatalException) -> bool:
        return self.has_served and not protocol.SURVIVED_CALLS.isdisjoint(error["functions"])

    async def stop(self) -> None:
        """Returns once its processes, and so their memory, are gone. It raises no error."""
        self._go_down()
        try:
            with cleaning_up():
                await self._kill()
        finally:
            if not self._gone.is_set():
                self._server.close()  # and the engine's processes die with it
            with cleaning_up():
                self._server.drain_output()  # the next engine's reader would take its last lines for those of a start
            with cleaning_up():
                while self._segments:
                    self._segments.pop().unlink(missing_ok=True)
            shutil.rmtree(self._folder, ignore_errors=True)
            with cleaning_up():
                await self.client.close()

    async def _kill(self) -> None:
        if self._pid is None:  # still importing, or about to fork
            return
        if self._gone.is_set() or self._server.ended:
            return
        self._segments |= stall.shared_segments(self._pid)
        self._server.kill_engine(self._pid)
        await is_set_within(self._gone, _TEARDOWN_S)

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case protocol.Imported():
                self.output.enter("setup")
            case protocol.SteppedAside(feature, reason):
                warn_once(feature, f"The feature {feature} steps aside: {reason}. The worker goes on without it.")
            case protocol.Forked(pid):
                self._pid = pid
            case Facts():
                self.facts = message
                self._segments |= stall.shared_segments(self._server.pid)
                self.output.enter("server")
                self._listening.set()
            case protocol.Used(number) if number in self.usage_listeners:
                self.usage_listeners[number](message)
            case protocol.Raised(error):
                self._errors.append(cast(tracebacks.FatalException, error))
                self._go_down()  # vLLM waits for minutes on a failed rank that is not the one that answers
            case protocol.CoreDied(codes):
                self._exit_codes += codes
                self._go_down()
            case protocol.Exited(code):
                self._exit_codes.append(code)
                self._go_down()
                self._exited.set()
            case protocol.Gone():
                self._gone.set()
