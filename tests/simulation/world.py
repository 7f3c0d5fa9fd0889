"""Plays a scenario on the real worker: its main task, dispatcher, runner, relay, client, supervisor and launcher.

Scripted are only the edges: RunPod, the fork server with vLLM behind it, the download, and what processes use.
"""

import asyncio
import contextlib
import contextvars
import errno
import functools
import os
import random
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.simulation.engine import ForkServer
from tests.simulation.loop import Loop, current_host, run_unless_paused
from tests.simulation.runpod import JobApi, Queue
from tests.simulation.scenario import HostFaults
from tests.support.models import LLAMA31_8B, card, case_for
from vllm_worker.adapters import keeper
from vllm_worker.clock import _SHORTEST_PAUSE_S, Clock
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import shipped_schema
from vllm_worker.config.settings import Settings
from vllm_worker.engine import engine_process, log_reader, stall
from vllm_worker.engine.diagnosis import causes
from vllm_worker.engine.diagnosis.causes import diagnose_death
from vllm_worker.fit.verdict import make_plan
from vllm_worker.serving.queue import Dispatcher
from vllm_worker.serving.worker import Worker
from vllm_worker.startup import preflight, preparer, processes
from vllm_worker.startup.launcher import Launcher
from vllm_worker.startup.prepared import Prepared
from vllm_worker.startup.time_limit import DEFAULT_LIMIT_S
from vllm_worker.supervision.supervisor import State, Supervisor

HORIZON_S = 8000  # before the REQUEST_TIMEOUT that is set here, which would hide a job that waits for ever
ADAPTER_S = 5
_DOWNLOAD_S = 0.3
_REPLACE_AFTER_S = 5
_SCRATCH = tempfile.TemporaryDirectory()


@functools.cache
def prepared():
    """Llama 3.1 8B on two cards of 24 GB. One card would hold it too, with a third of the context."""
    folder = Path(_SCRATCH.name)
    env = {"RUNPOD_ENDPOINT_ID": "simulation", "LORA_SOURCES": "/adapters", "START_MODE": "fast"}
    case = case_for(folder, LLAMA31_8B, 15, card(23.5, count=2), shipped_schema(), **env)
    deployment = read_deployment({"MODEL_NAME": str(folder)} | env, shipped_schema())
    plan = make_plan(case)
    return Prepared(deployment, case, plan, plan.options | {"model": str(folder)}, phases="")


class Host:
    """One worker on its machine. To the launcher, it is the spawner."""

    began_s = 0

    def __init__(self, world, faults):
        self.world = world
        self.faults = faults
        self.chance = world.chance
        self.loop = asyncio.get_running_loop()
        self.schema = shipped_schema()
        self.environ = {}
        self.engines = []
        self.bugs = set()  # that lie in wait
        self.met_bug_s = None
        self.told_to_stop_s = None
        self.is_sick = False
        self.is_reading = False
        self.lacks_descriptors_until_s = 0
        self.disk_is_full_until_s = 0
        self.born_s = time.monotonic()
        self.clock = Clock()
        self.paused_at_s = None  # by its own clock, like all its times
        self.frozen = []
        self.paused_unnoticed_s = 0
        self.may_hang_up_s = []  # when it got a reason to
        self.disturbed_s = self.born_s
        self.context = contextvars.copy_context()
        self.context.run(current_host.set, self)
        self.exit_s = None
        self.exit_code = None

        self.api = JobApi(world.queue, self)
        self.supervisor = Supervisor(Launcher(self, preparer.Preparer(self, {})), world.settings, DEFAULT_LIMIT_S)
        self.worker = Worker(self.supervisor, world.settings, clock=self.clock)
        self.supervisor.on_change = self._on_change
        self.main = asyncio.create_task(self._live(), context=self.context)

    async def _live(self):
        self.exit_code = await self.worker.run(lambda worker: Dispatcher(worker, self.api).run())
        self.exit_s = self.loop.time()
        self.close()
        self.world.queue.notify()
        if not self.world.is_over:
            self.loop.call_later(_REPLACE_AFTER_S, self.world.add_host, HostFaults())

    def _on_change(self):
        if self.supervisor.state is State.STOPPED:
            self.meet_bug("giving up")
        if self.supervisor.state is State.STOPPED or self.supervisor.word_for_one_job:
            self.may_hang_up_s.append(self.now_s)
        self.disturbed_s = max(self.disturbed_s, self.now_s)
        self.worker._on_change()
        self.world.queue.notify()

    @property
    def is_paused(self):
        return self.paused_at_s is not None

    @property
    def now_s(self):
        return self.paused_at_s if self.is_paused else self.clock.look()

    def pause(self, seconds, connections_die):
        if self.is_paused or self.exit_s is not None:
            return
        self.paused_at_s = self.now_s
        self.loop.call_later(seconds, self._wake, seconds)
        if connections_die:
            self.api.lose_connections(is_noticed=seconds > _SHORTEST_PAUSE_S)

    def _wake(self, seconds):
        self.paused_at_s = None
        if seconds > _SHORTEST_PAUSE_S:  # as the ticks of a real worker find
            counted_s = self.clock.paused_s
            self.clock.note_pause(seconds)
            self.paused_unnoticed_s += seconds - (self.clock.paused_s - counted_s)
            self.may_hang_up_s.append(self.now_s)
        self.disturbed_s = max(self.disturbed_s, self.now_s)
        self.loop.thaw(self.frozen)
        self.frozen = []
        self.world.queue.expect_intake()
        self.world.queue.notify()

    @property
    def is_leaving(self):
        return self.worker.ending.is_set() or self.supervisor.failure is not None

    @property
    def is_settled(self):
        if self.is_paused:
            return False
        if self.exit_s is not None or self.supervisor.state is State.REFUSING:
            return True
        is_well = self.engines and self.engines[-1].state != "dead"  # a hang shows only with the next job
        return self.supervisor.wants_jobs and is_well and not self.is_leaving

    def suffer(self, what, detail):
        if what == "pause":
            self.pause(*detail)
        elif what in ("silent poll", "odd reply"):
            self.api.suffer(what)
        else:
            self.loop.call_soon(self._suffer, what, detail, context=self.context.copy())

    def _suffer(self, what, detail):
        if self.exit_s is not None:
            return
        if what == "death" and self.engines:
            self.engines[-1].suffer(detail)
        elif what == "sigterm":
            self.told_to_stop_s = self.told_to_stop_s or self.loop.time()
            self.may_hang_up_s.append(self.now_s)
            self.worker.end()
        elif what == "sick":
            self.is_sick = True
        elif what == "no file descriptors":
            self.lacks_descriptors_until_s = self.loop.time() + detail
        elif what == "disk full":
            self.disk_is_full_until_s = self.loop.time() + detail
        elif what == "worker bug":
            self.bugs.add(detail)
        self.world.queue.notify()

    def meet_bug(self, place):
        if place in self.bugs:
            self.bugs.remove(place)
            self.met_bug_s = self.met_bug_s or self.loop.time()
            self.may_hang_up_s.append(self.now_s)
            raise ZeroDivisionError(place)

    def note_run(self, job_id):
        if job_id in self.api.held:
            self.api.held[job_id].runs_s.append(self.loop.time())

    def installation(self):
        return SimpleNamespace(home=Path(_SCRATCH.name, "none"), kernels=Path(_SCRATCH.name, "none"))

    def fork_server(self, features, cured):
        self.meet_bug("supervisor")
        if self.loop.time() < self.disk_is_full_until_s and self.chance.random() < 0.3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return ForkServer(self, cured)

    def close(self):
        for engine in self.engines:
            engine.server.close()


class World:
    def __init__(self, scenario):
        self.scenario = scenario
        self.chance = random.Random(scenario.seed)
        self.settings = Settings(**{"max_concurrency": 4, "request_timeout": HORIZON_S + 1000} | scenario.settings)
        self.hosts = []
        self.loop_errors = []
        self.is_over = False

    @property
    def jobs(self):
        return list(self.queue.jobs.values())

    def add_host(self, faults):
        if not self.is_over:
            self.hosts.append(Host(self, faults))

    async def play(self):
        loop = asyncio.get_running_loop()
        self.queue = Queue(self.chance, self.scenario, self.hosts)
        for faults in self.scenario.hosts:
            self.add_host(faults)
        for event in sorted(self.scenario.events, key=lambda event: event.at_s):
            await asyncio.sleep(event.at_s - loop.time())
            self._act(event)
        await self.queue.until(lambda: not any(host.is_paused for host in self.hosts), None)
        await self.queue.until(self._is_calm, HORIZON_S)

        self.unsettled = [host for host in self.hosts if not host.is_settled]
        self.unfinished = [job for job in self.jobs if not job.has_ended]
        self.unfinished += [self.queue.jobs[job_id] for host in self.hosts for job_id in host.api.held]
        self.is_over = True
        for host in self.hosts:
            host.suffer("sigterm", None)
        await asyncio.wait([host.main for host in self.hosts], timeout=100)
        await asyncio.sleep(2)
        self.stray_tasks = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]

    def _act(self, event):
        if event.what == "submit":
            self.queue.submit(event.detail)
        elif event.what == "cancel":
            self.queue.cancel(self.jobs[event.detail])
        elif event.what == "deliver again":
            self.queue.deliver_again(self.jobs[event.detail])
        else:
            self.hosts[event.host].suffer(event.what, event.detail)

    def _is_calm(self):
        hosts_are_idle = all(
            host.is_settled and not (host.api.held or host.api.has_jobs_on_their_way) for host in self.hosts
        )
        return hosts_are_idle and all(job.has_ended for job in self.jobs)


def _usage_of(pid):
    """Every engine computes, and a slow start also reads."""
    now_s = time.monotonic()
    return stall.Counters(cpu_s=now_s, read_bytes=int(10**8 * now_s) * current_host.get().is_reading)


def _diagnose_death(*arguments):
    current_host.get().meet_bug("autopsy")
    return diagnose_death(*arguments)


class AdapterStore:
    def __init__(self, deployment, *about_the_model):
        self.deployment = deployment

    def may_ask_the_hub(self, name):
        return False

    def find(self, name):
        return SimpleNamespace(commit="1", size_bytes=lambda name: 1)

    def check(self, name, source): ...

    def fetch(self, name, source, folder):
        asyncio.get_running_loop().spend(ADAPTER_S)
        return folder


def oom_kills():
    return 0


def play(scenario):
    """Gives the world as it is afterwards."""
    world, loop = World(scenario), Loop()

    def download(*arguments, **options):
        loop.spend(_DOWNLOAD_S)
        return prepared()

    edges = [
        (time, "monotonic", loop.real_time),
        (asyncio.Handle, "_run", run_unless_paused),
        (preflight, "prepare", download),
        (preparer, "read_deployment", lambda *arguments: prepared().deployment),
        (processes, "probe", lambda *arguments: prepared().case.hardware),
        (engine_process, "oom_kills", oom_kills),
        (log_reader, "pass_on", lambda line: None),
        (stall, "counters_of", _usage_of),
        (causes, "diagnose_death", _diagnose_death),
        (stall, "shared_segments", lambda pid: set()),
        (keeper, "AdapterStore", AdapterStore),
    ]
    loop.set_exception_handler(lambda loop, context: world.loop_errors.append(context))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=_SCRATCH.name))
        for edge in edges:
            stack.enter_context(mock.patch.object(*edge))
        runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: loop))
        runner.run(world.play())
    return world
