"""Keeps an engine running, and acts on what the ladder, the search and `blame` decide.

docs/architecture.md has its states.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import TypeVar

from vllm_worker import clock
from vllm_worker.config.settings import Settings
from vllm_worker.engine.engine import Engine
from vllm_worker.failures import Code, Failure, of_a_full_disk, unexpected
from vllm_worker.logs import log, log_bug
from vllm_worker.startup import ladder, time_limit
from vllm_worker.startup.ladder import FailedStart
from vllm_worker.startup.launcher import Launcher
from vllm_worker.startup.precautions import Precautions
from vllm_worker.supervision import blame
from vllm_worker.supervision.blame import Death, RestartBudget, Whose
from vllm_worker.supervision.culprits import Culprits
from vllm_worker.supervision.gate import Gate, Ticket
from vllm_worker.supervision.search import Search, culprit_among
from vllm_worker.tasks import with_helper

LOOK_AGAIN_S = 60
STAND_BACK_S = 30
_FULL_DISK_PAUSES_S = (2, 4, 8, 16)

T = TypeVar("T")


class State(Enum):
    STARTING = "starting"  # also again
    READY = "ready"
    REFUSING = "refusing"  # a fault of the deployment: every job is answered with it
    STANDING_BACK = "standing back"  # perhaps only this host fails, so other workers get the queue first
    STOPPED = "stopped"  # another worker may do better


_AFTER_GIVING_UP = {
    Whose.DEPLOYMENT: (State.REFUSING, "Every job will be answered with this."),
    Whose.EITHER: (State.STANDING_BACK, "The queue is left to others for a while. The worker exits."),
    Whose.HOST: (State.STOPPED, "The worker exits."),
}


class Supervisor:
    def __init__(self, launcher: Launcher, settings: Settings, start_limit_s: float = math.inf) -> None:
        self.state = State.STARTING
        self.engine: Engine | None = None  # the latest, even while it is down
        self.failure: Failure | None = None  # why it refuses or has stopped
        self.word_for_one_job: Failure | None = None  # so that a fault of every host does not go unreported
        self.restarts: Counter[str] = Counter()
        self.on_change: Callable[[], None] = lambda: None
        self._launcher = launcher
        self._start_limit_s = start_limit_s
        self._deadline_s = math.inf  # of the start that is under way
        self._failed_starts: list[FailedStart] = []  # its attempts so far
        self._precautions = Precautions()
        self._precautions_at_first = Precautions()  # of the first engine that served
        self._last_oom_s = 0.0
        self._deaths: list[Failure] = []
        self._gate = Gate()
        self._leases: set[Ticket] = set()
        self._budget = RestartBudget(settings.max_engine_restarts)
        self._search = Search()
        self._culprits = Culprits()

    @property
    def wants_jobs(self) -> bool:
        if self.state is State.READY:
            return not self._gate.is_isolating
        return self.state is State.REFUSING

    async def run(self) -> None:
        """Returns in the state REFUSING or STOPPED, with no engine left."""
        while True:
            whose, failure = await self._run_engines()
            if whose is Whose.EITHER:
                await asyncio.sleep(min(STAND_BACK_S, self._time_left_s))
                self.word_for_one_job = failure
                self._enter(State.STOPPED)
            if whose is not Whose.DEPLOYMENT or not blame.can_pass(failure):
                return

            await asyncio.sleep(LOOK_AGAIN_S)
            self.failure = None
            self._precautions = Precautions()
            self._gate.refuse(None)
            self._enter(State.STARTING)

    @asynccontextmanager
    async def lease(self, ticket: Ticket) -> AsyncIterator[Engine]:
        """Waits for an engine that will have this job. Raises Failure if there will be none."""
        ticket.cause = asyncio.get_running_loop().create_future()
        self._leases.add(ticket)
        try:
            await self._culprits.refuse(ticket.request)
            await self._gate.enter(ticket)
            await self._culprits.refuse(ticket.request)  # the same request may have been accused meanwhile
            assert self.engine
            yield self.engine
            if ticket in self._gate.inside and ticket.request is not None:
                self._budget.note_served(clock.now_s())
                self._culprits.note_served()
        except BaseException:
            self._gate.note_early_leave(ticket)
            raise
        finally:
            self._leases.discard(ticket)
            self._gate.leave(ticket)
            self.on_change()

    async def _run_engines(self) -> tuple[Whose, Failure]:
        """Returns once it has given up."""
        try:
            engine = await with_helper(self._first_start(), self._report_a_late_start)
            while True:
                await self._serve(engine)
                engine = await self._restart()
        except Failure as failure:
            if self.engine:
                return self._give_up(Whose.HOST, blame.after_serving(failure))
            earlier = [start.failure for start in self._failed_starts if start.failure is not failure]
            return self._give_up(*blame.of_a_failed_start([*earlier, failure]))
        except Exception as error:
            log_bug(error)
            whose = Whose.HOST if self.engine else Whose.EITHER
            return self._give_up(whose, unexpected(error))
        finally:
            await self._launcher.close()

    async def _first_start(self) -> Engine:
        self._begin_a_start()
        await _outlasting_a_full_disk(self._launcher.preparer.prepare, is_foreseen=True)
        while True:
            try:
                engine = await self._launch()
            except Failure as failure:
                self._failed_starts.append(FailedStart(self._precautions, failure))
                has_time = self._time_left_s > 0
                following = ladder.after_failed_starts(self._failed_starts, self._launcher.choices, may_guess=has_time)
                if following is None:
                    raise
                log.warning("The start failed and is tried again. %s: %s", failure.code, failure.message)
                self._precautions = following
            else:
                self._precautions_at_first = self._precautions
                return engine

    async def _report_a_late_start(self) -> None:
        """RunPod may end the worker at its limit, and no caller would learn why. The start goes on all the same."""
        if math.isinf(self._start_limit_s):
            return
        await asyncio.sleep(self._time_left_s)
        last_failure = None
        if self._failed_starts:
            last_failure = self._failed_starts[-1].failure
        self.word_for_one_job = time_limit.late_start(self._start_limit_s, self._launcher.phase, last_failure)
        log.warning("%s", self.word_for_one_job)
        self.on_change()

    async def _restart(self) -> Engine:
        self._begin_a_start()
        while True:
            try:
                return await self._launch()
            except Failure as failure:
                if failure.cause.hardware or self._time_left_s <= 0:
                    raise
                log.warning("The restart failed. %s: %s", failure.code, failure.message)
                self._failed_starts.append(FailedStart(self._precautions, failure))
                self._precautions = ladder.after_failed_restarts(self._failed_starts, self._launcher.choices)
                self._spend_a_restart(Death(failure, clock.now_s()))

    async def _launch(self) -> Engine:
        return await _outlasting_a_full_disk(partial(self._launcher.launch, self._precautions))

    def _begin_a_start(self) -> None:
        self._failed_starts = []
        self._deadline_s = clock.now_s() + time_limit.usable_s(self._start_limit_s)

    @property
    def _time_left_s(self) -> float:
        return max(0, self._deadline_s - clock.now_s())

    async def _serve(self, engine: Engine) -> None:
        """Returns when the engine is gone, and its jobs know why. Raises Failure if there is to be no other."""
        self.engine = engine
        self.word_for_one_job = None
        head_start = self._search.head_start(self._gate.waiting)
        self._gate.open(head_start)
        self._enter(State.READY)
        watching = engine.watch(lambda: bool(self._gate.inside))
        await with_helper(watching, partial(self._try_the_suspects, engine, head_start))

        died_s = clock.now_s()
        victims = sorted(self._gate.close(), key=lambda ticket: ticket.number)
        self._enter(State.STARTING)
        failure = await engine.autopsy([ticket.request for ticket in victims])
        log.error("The engine is down, with %d jobs in flight. %s", len(victims), failure)

        death = self._plan_the_next_engine(failure, died_s)
        self._look_for_a_culprit(victims, death)
        self._deaths.append(failure)
        self._precautions = ladder.after_faults(self._precautions, self._deaths, self._launcher.choices)
        for ticket in victims:
            ticket.tell(failure)
        self._spend_a_restart(death)

    async def _try_the_suspects(self, engine: Engine, head_start: list[Ticket]) -> None:
        """Runs beside a new engine. It ends the head start, and then sees whether all is well without the accused."""
        if head_start:
            await self._run_for_a_turn(engine)
            if await engine.is_down():
                return
            self._search.clear(head_start)
            self._gate.open()
            self.on_change()

        if self._culprits.has_unsettled:
            engine_works = engine.passed_trial
            if self._gate.inside:  # other jobs are better evidence than a trial alone
                engine_works = await self._run_for_a_turn(engine)
            if not await engine.is_down():
                self._culprits.settle(engine_works=engine_works)

    async def _run_for_a_turn(self, engine: Engine) -> bool:
        """Returns whether the engine then answers a trial. Without that, one that has hung would seem to be well."""
        await asyncio.sleep(self._search.turn_s)
        return await engine.client.answers(*engine.trial)

    def _plan_the_next_engine(self, failure: Failure, died_s: float) -> Death:
        if self._budget.is_long_past(self._last_oom_s, died_s):
            self._precautions = self._precautions.with_memory_of(self._precautions_at_first)
        if failure.code in (Code.GPU_OUT_OF_MEMORY, Code.HOST_OUT_OF_MEMORY):
            self._last_oom_s = died_s

        before = self._precautions
        self._precautions = ladder.after_death(before, failure)
        return Death(failure, died_s, precautions=before, led_to_safer_plan=self._precautions != before)

    def _look_for_a_culprit(self, victims: list[Ticket], death: Death) -> None:
        """Raises Failure if the host looks sick."""
        for ticket in victims:
            ticket.deaths.append(death)
        with_work = [ticket for ticket in victims if ticket.request is not None]
        death.is_forgiven = self._search.note_death(with_work, death)

        culprit = culprit_among(with_work)
        if culprit is None:
            return
        self._culprits.accuse(culprit, death.failure)
        # What one job did must neither slow the others nor use up their replays.
        self._precautions = self._precautions.with_memory_of(culprit.deaths[0].precautions)
        for caused in culprit.deaths:
            caused.is_forgiven = True

    def _spend_a_restart(self, death: Death) -> None:
        failure = death.failure
        self._budget.note_death(death)
        if self._budget.is_spent:
            raise replace(failure, message=f"{failure.message} The worker has used up its restarts and is replaced.")
        self.restarts[failure.code] += 1

    def _give_up(self, whose: Whose, failure: Failure) -> tuple[Whose, Failure]:
        """Ends every wait of every job, wherever the supervisor was when it failed."""
        state, consequence = _AFTER_GIVING_UP[whose]
        log.error("%s %s", consequence, failure)
        self.failure = failure
        self.word_for_one_job = None
        self._gate.refuse(failure)
        self._culprits.settle(engine_works=False)
        for ticket in sorted(self._leases, key=lambda ticket: ticket.number):
            ticket.tell(failure)
        self._enter(state)
        return whose, failure

    def _enter(self, state: State) -> None:
        self.state = state
        self.on_change()


async def _outlasting_a_full_disk(attempt: Callable[[], Awaitable[T]], *, is_foreseen: bool = False) -> T:
    """It says nothing about what was tried, so the same is tried again. The checks foresee a model that has no room."""
    pauses_s = list(_FULL_DISK_PAUSES_S)
    while True:
        try:
            return await attempt()
        except Failure as failure:
            if failure.code != Code.DISK_FULL or is_foreseen or not pauses_s:
                raise
        except OSError as error:
            full = of_a_full_disk(error)
            if full is None or not pauses_s:
                raise full or error from None
        log.warning("The disk is full. The start is tried again in %d s.", pauses_s[0])
        await asyncio.sleep(pauses_s.pop(0))
