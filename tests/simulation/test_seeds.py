"""The four rules hold for the jobs and faults that seeds draw. And the seeds find a fix that is taken out."""

import contextlib
import logging

import pytest

from tests.simulation.rules import breaches
from tests.simulation.scenario import draw
from tests.simulation.world import play
from vllm_worker import clock, tasks
from vllm_worker.engine import client, engine_process
from vllm_worker.serving import polls, queue, slots
from vllm_worker.startup import ladder
from vllm_worker.supervision import supervisor

SEEDS = 500


@pytest.fixture(autouse=True)
def no_log():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("first", range(0, SEEDS, 250))
def test_no_seed_breaks_a_rule(first):
    found = {seed: breaches(play(draw(seed))) for seed in range(first, first + 250)}
    assert {seed: each for seed, each in found.items() if each} == {}


def test_a_seed_always_plays_the_same():
    def history(seed):
        deliveries = [each for job in play(draw(seed)).jobs for each in job.deliveries]
        return [(each.at_s, each.runs_s, each.released_s, each.chunks) for each in deliveries]

    assert [history(seed) for seed in range(40)] == [history(seed) for seed in range(40)]


def wake_only_those_who_are_reading(response):
    if response.content._waiter:
        response.content.set_exception(client.EngineGoneError())


def forget_the_task(self, task):
    self._running.remove(task)
    if not task.cancelled():
        task.exception()


def without_the_features_name(precautions, failure):
    return precautions.without("engine_features") if failure.cause.feature else precautions


def hang_up_at_once(self, free_slots, size_of_the_next=polls.Polls.size_of_the_next):
    for task in () if self._worker.supervisor.wants_jobs else self._tasks:
        task.cancel()
    return size_of_the_next(self, free_slots)


def wake_but_let_the_time_count(self, seconds, note_pause=clock.Clock.note_pause):
    note_pause(self, 0)


async def try_once(attempt, **_):
    return await attempt()


BREAKAGES = {
    "a poll from before a pause is trusted": (clock.Clock, "wakings", property(lambda self: 0), "a worker is idle"),
    "one poll is all that an idle worker has": (polls, "_POLLS_WHEN_IDLE", 1, "a worker is idle"),
    "the engine's death hangs up": (polls.Polls, "size_of_the_next", hang_up_at_once, "is dropped"),
    "SIGTERM waits for no reply": (polls, "LAST_WORD_S", 0, "is dropped"),
    "a pause counts as time": (clock.Clock, "note_pause", wake_but_let_the_time_count, "for no good reason"),
    "a full disk is not waited out": (supervisor, "_outlasting_a_full_disk", try_once, "blames the deployment"),
    "the engine's end wakes no reader": (client, "_break_off", lambda response: None, "never ends"),
    "a stream whose uploads are behind is not told": (
        client,
        "_break_off",
        wake_only_those_who_are_reading,
        "unexpected RuntimeError",
    ),
    "the worker's own error counts as a death": (client, "_SHORTAGES", (), "kills an engine that is well"),
    "a clean-up raises": (engine_process, "cleaning_up", contextlib.nullcontext, "unexpected OSError"),
    "nobody watches a task": (tasks.Tasks, "_on_done", forget_the_task, "does not exit with 1 soon after a bug"),
    "one feature takes all with it": (ladder, "after_death", without_the_features_name, "drops the features"),
    "a choice is never given back": (ladder, "is_same_failure", lambda *failures: False, "drops the features"),
    "a start does not know the time": (
        supervisor.Supervisor,
        "_time_left_s",
        property(lambda self: 10**4),
        "is silent beyond RunPod's limit",
    ),
    "jobs are taken ahead": (slots.Slots, "room", lambda self: 3 * self._count() - len(self._in_hand), "before it can"),
    "a job that comes twice runs twice": (
        queue.Dispatcher,
        "_cancellable",
        property(lambda self: {}, lambda self, value: None),
        "runs twice",
    ),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_the_seeds_find_it_when(name, monkeypatch):
    owner, attribute, broken, words = BREAKAGES[name]
    monkeypatch.setattr(owner, attribute, broken, raising=attribute != "_cancellable")
    assert any(words in breach for seed in range(SEEDS) for breach in breaches(play(draw(seed))))
