"""The real supervisor, runner and dispatcher under any order of faults, cancels and jobs.

The engine and the job API are scripted, as real ones cannot be stepped a turn of the event loop at a time.
"""

import asyncio
import contextlib
import json
import random
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import aiohttp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.endpoint import events_in, text_in
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.config.settings import Settings
from vllm_worker.engine import protocol
from vllm_worker.engine.protocol import Facts
from vllm_worker.failures import Failure
from vllm_worker.jobs.sse import Event
from vllm_worker.serving import queue
from vllm_worker.serving.worker import Worker
from vllm_worker.supervision import blame, supervisor
from vllm_worker.supervision.supervisor import State, Supervisor

CONCURRENCY = 3


OOM = Failure("gpu_out_of_memory", "It ran out of memory.", "Retry.")
BUG = Failure("engine_dead", "It raised.", "Retry.", {"exception": "ValueError"})
KILLED = Failure("engine_dead", "It was killed.", "Retry.", {"signal": "SIGKILL"})
ECC = Failure("gpu_fault", "An ECC error.", "Retry.", {"hardware": True})
ILLEGAL_ACCESS = Failure("gpu_fault", "An illegal access.", "Retry.", {"exception": "AcceleratorError"})
STREAM_TOKENS = 3


class ScriptedEngine:
    facts = Facts(max_model_len=2048, max_num_seqs=8, kv_tokens=10**5, generates=True, features=("resume",))
    passed_trial, parses_reasoning, takes_tools = True, False, True
    gpu, adapter_store = "A40", None

    def __init__(self, world, precautions):
        self.deployment = read_deployment({"MODEL_NAME": "org/m"}, WITHOUT_ENGINE)
        self.world, self.client, self.precautions = world, self, precautions
        if precautions.is_plain:
            self.facts = replace(self.facts, features=())
        self.down, self.cause, self.running = asyncio.Event(), None, {}

    def die(self, failure):
        self.cause = self.cause or failure
        self.down.set()
        self.wake_all()

    def wake_all(self):
        for answered in self.running.values():
            answered.set()

    async def step(self, name):
        if self.world.sickness:
            self.die(self.world.sickness)
        elif name.startswith("poison"):
            self.die(self.world.poison)
        elif name.startswith("large") and self.precautions.rung < 2:
            self.die(OOM)
        while not self.down.is_set():
            await self.running[name].wait()
            self.running[name].clear()
            if not name.startswith("long") or self.world.long_jobs_end:
                break
        if self.down.is_set():
            raise aiohttp.ServerDisconnectedError

    @contextlib.asynccontextmanager
    async def request(self, route, body, headers=None, envelope=None):
        name = body["prompt"]
        self.world.attempts[name] += 1
        self.running[name] = asyncio.Event()
        try:
            if body["stream"]:
                tape = list(envelope[protocol.TAPE]) if envelope else []
                content = SimpleNamespace(readany=self.stream(name, tape).__anext__)
                yield SimpleNamespace(ok=True, content=content, read=lambda: asyncio.sleep(0))
            else:
                await self.step(name)
                yield SimpleNamespace(ok=True, read=lambda: asyncio.sleep(0, json.dumps({"echo": name})))
        finally:
            del self.running[name]

    async def stream(self, name, tape):
        """A token is its position and the engine's life, so a rerun would say something else."""
        for position in range(STREAM_TOKENS):
            new = []
            if position == len(tape):
                await self.step(name)
                tape += (new := [[0, 0, [1000 * position + len(self.world.all_precautions)], None, None]])
            choice = {"index": 0, "text": f"{tape[position][2][0]} "}
            news = Event({protocol.TAPE: new, protocol.PROMPT_TOKENS: 1}, protocol.TAPE)
            yield news.encode() + Event({"id": f"id-{len(self.world.all_precautions)}", "choices": [choice]}).encode()
        yield Event(None).encode()

    async def watch(self, has_work):
        await self.down.wait()

    async def is_down(self):
        return self.down.is_set()

    async def autopsy(self, requests):
        await asyncio.sleep(0)
        return self.cause


class World:
    """Plays the launcher and the job API."""

    choices = ()

    def __init__(self, poison=OOM, sickness=None, **fields):
        self.settings = Settings(**{"max_concurrency": CONCURRENCY, "shutdown_grace_period": 0} | fields)
        self.poison, self.sickness, self.chunks, self.rounds = poison, sickness, defaultdict(list), 0
        self.engine, self.start_faults, self.all_precautions = None, [], []
        self.queued, self.stops = asyncio.Queue(), asyncio.Queue()
        self.names, self.taken, self.held, self.cancelled = [], set(), set(), set()
        self.attempts, self.ends = Counter(), defaultdict(list)
        self.long_jobs_end = False
        self.worker = Worker(Supervisor(self, self.settings), self.settings)

    async def prepare(self, precautions): ...

    async def close(self): ...

    async def keep_heartbeat(self): ...

    async def post_chunk(self, job_id, body):
        self.chunks[job_id].append(json.loads(body)["output"])

    async def launch(self, precautions):
        assert self.engine is None or self.engine.down.is_set()
        self.all_precautions.append(precautions)
        await turns(5)
        if self.start_faults:
            raise self.start_faults.pop(0)
        self.engine = ScriptedEngine(self, precautions)
        return self.engine

    async def take(self, count):
        names = [await self.queued.get()]
        names += [self.queued.get_nowait() for _ in range(min(count - 1, self.queued.qsize()))]
        self.taken.update(names)
        bodies = {name: {"prompt": name, "stream": "stream" in name} for name in names}
        return [{"id": name, "input": {"route": "/v1/completions", "body": body}} for name, body in bodies.items()]

    async def stopped_ids(self):
        return [await self.stops.get()]

    async def post_result(self, job_id, body):
        await turns(1)
        self.ends[job_id].append(json.loads(body))

    def hold(self, job_id):
        self.held.add(job_id)

    def release(self, job_id):
        self.held.discard(job_id)

    def act(self, action):
        match action:
            case "good" | "stream" | "long" | "large" | "poison" | "poison stream":
                self.names.append(f"{action}-{len(self.names)}")
                self.queued.put_nowait(self.names[-1])
            case "answer" if self.engine and self.engine.running:
                next(iter(self.engine.running.values())).set()
            case "cancel" if self.held:
                self.cancelled.add(min(self.held))
                self.stops.put_nowait(min(self.held))
            case "sigterm":
                self.worker.end()
            case "answer all" if self.engine and self.engine.running:
                self.rounds += 1
                self.engine.wake_all()
            case ("die", failure) if self.engine:
                self.engine.die(failure)
            case ("fail to start", failure):
                self.start_faults.append(failure)
            case ("fall sick", failure):
                self.sickness = failure

    async def play(self, steps):
        supervising = asyncio.create_task(self.worker.supervisor.run())
        dispatching = asyncio.create_task(queue.Dispatcher(self.worker, self).run())
        for action, pause in steps:
            self.act(action)
            await turns(pause)
            assert len(self.engine.running if self.engine else ()) <= self.settings.max_concurrency
            assert len(self.held) <= 3 * self.settings.max_concurrency  # waiting, running and uploading
        async with asyncio.timeout(10):
            while not dispatching.done() and (self.held or self.taken != set(self.names) or self.is_unsettled):
                self.act("answer all")
                await turns(20)
            self.worker.end()
            await dispatching
        supervising.cancel()

    @property
    def is_unsettled(self):
        return self.worker.supervisor.state not in (State.READY, State.REFUSING)

    def assert_answered(self, name):
        if "stream" not in name:
            assert self.ends[name] == [{"output": [{"echo": name}]}]
            return
        for events in (events_in(self.chunks[name]), events_in(self.ends[name][0]["output"])):
            assert [int(token) // 1000 for token in text_in(events).split()] == list(range(STREAM_TOKENS))
            assert len({event["id"] for event in events[:-1]}) == 1

    def failure(self, name):
        (end,) = self.ends[name]
        return json.loads(end["error"]) if "error" in end else None


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def played(steps, **fields):
    world = World(**fields)
    asyncio.run(world.play(steps))
    return world


def scripts(*actions):
    steps = st.tuples(st.sampled_from(actions), st.sampled_from([0, 1, 2, 3, 5, 8, 13, 40]))
    return st.integers(0, 40).flatmap(lambda length: st.lists(steps, min_size=length, max_size=length))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(queue, "_YOUNG_POLL_S", 0)
    monkeypatch.setattr(queue, "_LAST_POLL_S", 0.01)
    monkeypatch.setattr(supervisor, "STAND_BACK_S", 0)
    monkeypatch.setattr(supervisor, "LOOK_AGAIN_S", 0.05)


MORE = settings(max_examples=settings().max_examples * 2)
DEATHS = [("die", failure) for failure in (OOM, BUG, KILLED, Failure("engine_hung", "", ""))]
BAD_STARTS = [("fail to start", failure) for failure in (OOM, KILLED, Failure("context_does_not_fit", "", ""))]
SICKNESSES = [("fall sick", failure) for failure in (ECC, KILLED, ILLEGAL_ACCESS)]
JOBS = ["good", "stream"] * 3


@MORE
@given(
    scripts(
        *JOBS,
        *["answer"] * 4,
        "poison",
        "poison stream",
        "cancel",
        "sigterm",
        *DEATHS,
        *BAD_STARTS,
        *SICKNESSES,
    ),
    st.integers(0, 3),
    st.integers(0, 6),
)
def test_fuzz_every_job_taken_ends_exactly_once_or_is_cancelled(steps, replays, restarts):
    world = played(steps, max_job_replays=replays, max_engine_restarts=restarts)
    assert not world.held
    for name in world.taken:
        assert replays or world.attempts[name] <= 1
        if name in world.cancelled and not world.ends[name]:
            continue
        if failure := world.failure(name):
            assert failure["code"] != "internal_error"
        else:
            world.assert_answered(name)


@MORE
@given(
    st.lists(scripts(*JOBS, "answer"), min_size=2, max_size=3),
    st.sampled_from(["poison", "poison stream"]),
    st.sampled_from([OOM, BUG]),
    st.sampled_from([1, 3, 32]),
)
def test_fuzz_poison_jobs_fail_alone_and_the_rest_are_served(parts, kind, poison, concurrency):
    steps = [step for part in parts for step in [(kind, 0), *part]][1:]
    world = played(steps, poison=poison, max_concurrency=concurrency)
    assert world.worker.supervisor.state is State.READY
    for name in world.names:
        if name.startswith("poison"):
            assert world.failure(name)["retryable"] is False
        else:
            world.assert_answered(name)


@MORE
@given(scripts(*JOBS, "answer"), st.sampled_from(DEATHS), scripts(*JOBS, "answer"))
def test_fuzz_one_death_costs_no_job(before, death, after):
    world = played([*before, (death, 0), *after])
    for name in world.names:
        world.assert_answered(name)


@given(scripts(*JOBS, "answer"), st.sampled_from(SICKNESSES), st.sampled_from([1, 3, 32]))
def test_fuzz_a_sick_host_soon_exits(before, sickness, concurrency):
    world = played([*before, (sickness, 0), *[("good", 0)] * 200], max_concurrency=concurrency)
    blamed = [name for name in world.taken if (failure := world.failure(name)) and not failure["retryable"]]
    assert world.worker.supervisor.state is State.STOPPED
    assert len(world.all_precautions) < 30
    # If its trial passes, and no other job is at hand, a sick host does look like a poison job, once.
    assert len(blamed) <= (1 if sickness[1] is ILLEGAL_ACCESS else 0)


def test_no_job_is_blamed_while_the_others_die_too():
    world = played([(("fall sick", ILLEGAL_ACCESS), 0), *[("good", 0)] * 32], max_concurrency=32)
    assert [world.failure(name)["retryable"] for name in world.names] == [True] * 32


def test_an_oom_is_blamed_only_once_the_ladder_is_spent_and_leaves_no_slower_plan():
    assert [precautions.rung for precautions in played([("poison", 0)]).all_precautions] == [0, 1, 2, 3, 0]


def test_lone_jobs_that_only_the_second_rung_cures_are_cured():
    world = played([("large", 0)] * 3, max_concurrency=1)
    assert [precautions.rung for precautions in world.all_precautions] == [0, 1, 2]
    assert [world.failure(name) for name in world.names] == [None] * 3


def test_two_unrelated_deaths_halve_the_suspects():
    world = played([*[("good", 0)] * 32, ("wait", 99), (("die", BUG), 99), (("die", BUG), 99)], max_concurrency=32)
    assert [world.failure(name) for name in world.names] == [None] * 32
    assert world.rounds == 2


def test_a_poison_job_among_32_takes_few_restarts_and_other_jobs_go_on():
    world = played([*[("good", 0)] * 31, ("poison", 0)], poison=BUG, max_concurrency=32)
    assert [name for name in world.names if world.failure(name)] == ["poison-31"]
    assert len(world.all_precautions) <= 1 + 2 + 5


def test_when_the_budget_is_spent_held_jobs_fail_as_retryable_and_the_worker_ends():
    world = played([("good", 0), ("good", 40), (("die", ECC), 40), (("die", ECC), 40)], max_engine_restarts=1)
    assert world.worker.supervisor.state is State.STOPPED
    assert [world.failure(name)["retryable"] for name in world.names] == [True, True]


def test_a_kill_during_a_restart_does_not_lose_the_fork():
    world = played([("good", 40), (("fail to start", KILLED), 0), (("die", KILLED), 0)])
    assert [precautions.spawn for precautions in world.all_precautions] == [False] * 3
    world.assert_answered("good-0")


def test_an_oom_at_every_start_climbs_the_ladder_and_is_then_final():
    world = played([(BAD_STARTS[0], 0)] * 10 + [("good", 0)])
    assert [precautions.rung for precautions in world.all_precautions] == [0, 1, 2, 3]
    assert (world.failure("good-0")["code"], world.failure("good-0")["retryable"]) == ("gpu_out_of_memory", False)


def test_a_signal_at_every_start_costs_one_job_of_forty_and_that_is_retryable():
    bus_error = Failure("engine_dead", "", "", {"signal": "SIGBUS"})
    world = played([(("fail to start", bus_error), 0)] * 10 + [("good", 0)] * 40)
    assert world.worker.supervisor.state is State.STOPPED
    assert [world.failure(name)["retryable"] for name in world.taken] == [True]


async def test_a_fault_that_can_pass_is_looked_at_again():
    world, states = World(), []
    world.start_faults.append(Failure("disk_full", "", ""))
    keeper = world.worker.supervisor
    keeper.on_change = lambda: states.append(keeper.state)
    task = asyncio.create_task(keeper.run())
    async with asyncio.timeout(10):
        while keeper.state is not State.READY:
            await asyncio.sleep(0.01)
    task.cancel()
    assert (states, keeper.failure) == ([State.REFUSING, State.STARTING, State.READY], None)


def test_a_death_inside_a_feature_drops_them_all_and_costs_only_streams_under_way():
    in_resume = replace(BUG, details=BUG.details | {"feature": "resume"})
    steps = [("stream", 0), ("good", 99), ("answer", 99), ("stream", 99), (("die", in_resume), 0)]
    world = played(steps)
    assert [each.is_plain for each in world.all_precautions] == [False, True]
    assert world.failure("stream-0")["retryable"] is True
    world.assert_answered("good-1")
    world.assert_answered("stream-2")


def test_restarts_that_keep_failing_are_tried_on_plain_vllm():
    world = played([("good", 40), *[(("fail to start", BUG), 0)] * 2, (("die", KILLED), 0)])
    assert [each.is_plain for each in world.all_precautions] == [False, False, False, True]
    world.assert_answered("good-0")


@contextlib.asynccontextmanager
async def running(world):
    tasks = [
        asyncio.create_task(each)
        for each in (world.worker.supervisor.run(), queue.Dispatcher(world.worker, world).run())
    ]
    try:
        yield
    finally:
        world.worker.end()
        await tasks[1]
        tasks[0].cancel()


async def seconds_until(world, is_done):
    """The gate's clock is turned by hand, and short jobs are answered at once."""
    for second in range(300):
        for _ in range(30):
            world.act("answer all")
            await turns(10)
        if is_done():
            return second
        world.worker.supervisor.pass_time(1)
    raise AssertionError("It never happened.")


@pytest.mark.parametrize("seed", range(12))
async def test_long_jobs_beside_poison_jobs_hold_nobody_up_for_long_and_are_not_lost(seed):
    world = World(poison=BUG, max_concurrency=32, max_engine_restarts=10)
    kinds = ["long"] * [1, 3, 12][seed % 3] + ["good"] * 8 + ["poison"]
    async with running(world):
        for kind in random.Random(seed).sample(kinds, len(kinds)):
            world.act(kind)
        for _ in range(3):
            short = [name for name in world.names if not name.startswith("long")]
            assert await seconds_until(world, lambda short=short: all(world.ends[name] for name in short)) <= 30
            world.act("poison")
            world.act("good")
        world.long_jobs_end = True
        await seconds_until(world, lambda: all(world.ends[name] for name in world.names))
    failures = {name: world.failure(name) for name in world.names if world.failure(name)}
    assert list(failures) == [name for name in world.names if name.startswith("poison")]
    assert not any(failure["retryable"] for failure in failures.values())


async def test_a_host_that_fails_under_some_jobs_blames_one_and_leaves():
    world = World(poison=ILLEGAL_ACCESS)
    async with running(world):
        for kind in ["poison", *["good"] * 4, "poison"]:
            world.act(kind)
            await seconds_until(world, lambda: world.ends[world.names[-1]])
        assert world.worker.supervisor.state is State.STOPPED
    assert [world.failure(name)["retryable"] for name in ("poison-0", "poison-5")] == [False, True]


@pytest.mark.parametrize(("window_s", "rungs"), [(600, [0, 1, 2, 3]), (0, [0, 1, 1, 1])])
def test_safer_plans_expire_as_deaths_do(monkeypatch, window_s, rungs):
    monkeypatch.setattr(blame, "_WINDOW_S", window_s)
    world = played([("good", 99), ("answer", 99), (("die", OOM), 99)] * 3)
    assert [precautions.rung for precautions in world.all_precautions] == rungs
