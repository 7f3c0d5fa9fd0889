"""Keeps an engine running, and acts on what `blame` and `ladder` decide. docs/architecture.md has its states."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import Enum

from vllm_worker.config.settings import Settings
from vllm_worker.engine.engine import Engine
from vllm_worker.failures import Code, Failure, unexpected
from vllm_worker.logs import log, log_bug
from vllm_worker.startup import ladder
from vllm_worker.startup.ladder import Precautions
from vllm_worker.startup.launcher import Launcher
from vllm_worker.supervision import blame
from vllm_worker.supervision.blame import Accusations, RestartBudget, Whose, deaths_on_account
from vllm_worker.supervision.gate import Gate, Ticket

LOOK_AGAIN_S = 60
STAND_BACK_S = 30
_TICK_S = 0.5


class State(Enum):
    STARTING = "starting"  # also again
    READY = "ready"
    REFUSING = "refusing"  # a fault of the deployment: every job is answered with it
    STANDING_BACK = "standing back"  # perhaps only this host fails, so other workers get the queue first
    STOPPED = "stopped"  # another worker may do better


class Supervisor:
    def __init__(self, launcher: Launcher, settings: Settings) -> None:
        self.state = State.STARTING
        self.engine: Engine | None = None  # the latest, even while it is down
        self.failure: Failure | None = None  # why it refuses or has stopped
        self.should_tell_one_job = False  # before it exits, so that a fault of every host does not go unreported
        self.restarts: Counter[str] = Counter()
        self.on_change: Callable[[], None] = lambda: None
        self._launcher = launcher
        self._gate = Gate()
        self._budget = RestartBudget(settings.max_engine_restarts)
        self._precautions = Precautions()
        self._precautions_at_first = Precautions()  # of the first engine that served
        self._last_oom_s = 0.0
        self._accusations = Accusations()
        self._precautions_before: dict[Ticket, Precautions] = {}  # a suspect's first death
        self._accused: dict[Ticket, Failure] = {}  # waiting for the engine to show that it works without them
        self._failed_starts: list[Failure] = []
        self._life = 0

    @property
    def wants_jobs(self) -> bool:
        return self.state is State.REFUSING or (self.state is State.READY and not self._gate.is_isolating)

    async def run(self) -> None:
        """Returns in the state REFUSING or STOPPED, with no engine left."""
        while True:
            whose, failure = await self._until_it_gives_up()
            self._give_up(whose, failure)
            if whose is Whose.EITHER:
                await asyncio.sleep(STAND_BACK_S)
                self.should_tell_one_job = True
                self._enter(State.STOPPED)
            if whose is not Whose.DEPLOYMENT or not blame.can_pass(failure):
                return
            await asyncio.sleep(LOOK_AGAIN_S)
            self.failure = None
            self._precautions = Precautions()
            self._failed_starts = []
            self._gate.refuse(None)
            self._enter(State.STARTING)

    @asynccontextmanager
    async def lease(self, ticket: Ticket) -> AsyncIterator[Engine]:
        """Waits for an engine that will have this job. Raises Failure if there will be none."""
        ticket.cause = asyncio.get_running_loop().create_future()
        try:
            await self._gate.enter(ticket)
            assert self.engine
            yield self.engine
            if ticket in self._gate.inside and ticket.request is not None:
                self._budget.note_served(time.monotonic())
                self._settle(engine_works=True)
        finally:
            self._gate.leave(ticket)
            self._settle_if_idle()
            self.on_change()

    async def _until_it_gives_up(self) -> tuple[Whose, Failure]:
        try:
            await self._launcher.prepare(self._precautions)
            engine = await self._first_start()
            self._precautions_at_first = self._precautions
            while True:
                await self._serve(engine)
                engine = await self._restart()
        except Failure as failure:
            if not self._life:
                return blame.of_a_failed_start([*self._failed_starts, failure])
            # This deployment has served, so the next worker probably will. Its callers should try again.
            return Whose.HOST, failure if failure.retryable else replace(failure, code=Code.ENGINE_DEAD, fix="Retry.")
        except Exception as error:
            log_bug(error)
            return Whose.EITHER, unexpected(error)
        finally:
            await self._launcher.close()

    async def _first_start(self) -> Engine:
        while True:
            try:
                return await self._launcher.launch(self._precautions)
            except Failure as failure:
                following = ladder.after_failed_start(self._precautions, failure, self._launcher.choices)
                if following is None:
                    raise
                how = _what_is_dropped(self._precautions, following)
                log.warning("The start failed and is tried again%s. %s: %s", how, failure.code, failure.message)
                self._failed_starts.append(failure)
                self._precautions = following

    async def _restart(self) -> Engine:
        failures_in_a_row = 0
        while True:
            try:
                return await self._launcher.launch(self._precautions)
            except Failure as failure:
                if failure.cause.hardware:
                    raise
                log.warning("The restart failed. %s: %s", failure.code, failure.message)
                self._life += 1
                failures_in_a_row += 1
                self._restart_with(ladder.after_failed_restart(self._precautions, failure, failures_in_a_row))
                self._spend_a_restart(failure, [])

    def _restart_with(self, precautions: Precautions) -> None:
        how = _what_is_dropped(self._precautions, precautions)
        if how:
            log.warning("The engine is started again%s.", how)
        self._precautions = precautions

    async def _serve(self, engine: Engine) -> None:
        self.engine = engine
        self._life += 1
        self._gate.open()
        self._enter(State.READY)
        self._settle_if_idle()
        ticking = asyncio.create_task(self._keep_the_gates_time())
        try:
            await engine.watch(lambda: bool(self._gate.inside))
        finally:
            ticking.cancel()
        victims = sorted(self._gate.close(), key=lambda ticket: ticket.number)
        self._enter(State.STARTING)
        failure = await engine.autopsy([ticket.request for ticket in victims])
        log.error("The engine is down, with %d jobs in flight. %s", len(victims), failure)
        self._let_old_precautions_expire(failure)
        self._judge(victims, failure)
        self._spend_a_restart(failure, victims)

    async def _keep_the_gates_time(self) -> None:
        """It counts ticks and not the clock, which runs on while a container is paused."""
        while True:
            await asyncio.sleep(_TICK_S)
            self.pass_time(_TICK_S)

    def pass_time(self, seconds: float) -> None:
        was_isolating = self._gate.is_isolating
        self._gate.pass_time(seconds)
        # Long jobs need not end to show that the engine works without the accused.
        if any(other.ran_s >= ticket.turn_s for ticket in self._accused for other in self._gate.inside):
            self._settle(engine_works=True)
        if self._gate.is_isolating != was_isolating:
            self.on_change()

    def _let_old_precautions_expire(self, failure: Failure) -> None:
        now_s = time.monotonic()
        if self._budget.is_long_past(self._last_oom_s, now_s):
            self._precautions = ladder.once_expired(self._precautions, self._precautions_at_first)
        if failure.code in (Code.GPU_OUT_OF_MEMORY, Code.HOST_OUT_OF_MEMORY):
            self._last_oom_s = now_s

    def _judge(self, victims: list[Ticket], failure: Failure) -> None:
        before = self._precautions
        self._restart_with(ladder.after_death(before, failure))
        earlier = [ticket.suspicion for ticket in victims]
        suspicions = blame.after_a_death(earlier, failure, life=self._life, has_safer_plan=self._precautions != before)
        still_here = (*victims, *self._gate.waiting)
        self._precautions_before = {ticket: self._precautions_before.get(ticket, before) for ticket in still_here}
        for ticket, suspicion in zip(victims, suspicions, strict=True):
            ticket.deaths.append(self._life)
            ticket.suspicion = suspicion
            ticket.alone = suspicion.alone
            if suspicion.accused and self._accusations.fall_on_the_host(failure, ticket.request):
                sick = replace(failure, message=f"{failure.message} It is the second job to meet that on this host.")
                _tell(ticket, sick)
                raise replace(sick)
            if suspicion.accused:
                self._accused[ticket] = failure
                self._precautions = self._precautions_before[ticket]  # what one job did must not slow the others
            else:
                _tell(ticket, replace(failure))

    def _spend_a_restart(self, failure: Failure, victims: list[Ticket]) -> None:
        self._budget.note_death(self._life, time.monotonic())
        suspects = (*victims, *self._gate.waiting, *self._accused)
        searches = [ticket.deaths[ticket.suspicion.replays :] for ticket in suspects]
        if self._budget.is_spent(on_account=deaths_on_account(searches)):
            raise replace(failure, message=f"{failure.message} The worker has used up its restarts and is replaced.")
        self.restarts[failure.code] += 1

    def _settle_if_idle(self) -> None:
        """Another job is better evidence than the trial, so it is waited for if there is one."""
        if self._accused and self.state is State.READY and not (self._gate.inside or self._gate.waiting):
            assert self.engine
            self._settle(engine_works=self.engine.passed_trial)

    def _settle(self, *, engine_works: bool) -> None:
        accused = self._accused
        self._accused = {}
        for ticket, failure in accused.items():
            is_guilty = engine_works and self._budget.charge_to_a_job(ticket.deaths)
            _tell(ticket, blame.blamed(failure, len(ticket.deaths)) if is_guilty else replace(failure))
            if is_guilty:
                self._give_back_replays(ticket)

    def _give_back_replays(self, culprit: Ticket) -> None:
        """Deaths that were traced to one job cost the others nothing, or no long job would outlive a few culprits."""
        for ticket in (*self._gate.inside, *self._gate.waiting):
            if ticket is not culprit:
                ticket.deaths = [life for life in ticket.deaths if life not in culprit.deaths]
                ticket.suspicion = replace(ticket.suspicion, replays=min(ticket.suspicion.replays, len(ticket.deaths)))

    def _give_up(self, whose: Whose, failure: Failure) -> None:
        state, consequence = {
            Whose.DEPLOYMENT: (State.REFUSING, "Every job will be answered with this."),
            Whose.EITHER: (State.STANDING_BACK, f"The queue is left to others for {STAND_BACK_S} s. The worker exits."),
            Whose.HOST: (State.STOPPED, "The worker exits."),
        }[whose]
        log.error("%s %s", consequence, failure)
        self.failure = failure
        self._settle(engine_works=False)
        self._gate.refuse(failure)
        self._enter(state)

    def _enter(self, state: State) -> None:
        self.state = state
        self.on_change()


def _what_is_dropped(before: Precautions, after: Precautions) -> str:
    if after.is_plain and not before.is_plain:
        return " on plain vLLM, with no features (ENGINE_FEATURES=none)"
    return " with spawn" if after.spawn and not before.spawn else ""


def _tell(ticket: Ticket, failure: Failure) -> None:
    if ticket.cause and not ticket.cause.done():
        ticket.cause.set_result(failure)
