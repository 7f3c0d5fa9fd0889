import asyncio

from hypothesis import given
from hypothesis import strategies as st

from vllm_worker.serving import queue
from vllm_worker.serving.queue import Slots


def full(count):
    slots = Slots(lambda: count, lambda: None)
    for job in range(count):
        slots.add(job)
    return slots


def test_a_job_that_is_fetched_ahead_runs_only_in_a_free_slot():
    slots = full(2)
    assert (slots.room(), slots.room(ahead=1)) == (0, 1)
    turn = slots.add("next")
    assert (slots.room(ahead=1), turn.is_set()) == (0, False)
    slots.free(0, now_s=0)
    assert (slots.room(), turn.is_set()) == (0, True)


def test_as_many_are_fetched_ahead_as_were_lately_answered_in_a_round_trip():
    slots = full(128)
    for job in range(100):
        slots.free(job, now_s=job / 100)
    assert slots.answers_per_round_trip(0.05, now_s=0.995) == 5
    assert slots.answers_per_round_trip(0.005, now_s=0.995) == 0  # its jobs are long
    assert slots.answers_per_round_trip(0.05, now_s=2) == 0


def test_the_heartbeat_stays_short_enough():
    assert full(128).room(ahead=128) == 64


@given(st.integers(1, 4), st.lists(st.tuples(st.sampled_from(["take", "answer", "leave"]), st.integers(0, 9))))
def test_fuzz_never_too_many_run_or_wait(count, steps):
    slots, turns, answered, running = Slots(lambda: count, lambda: None), {}, set(), []
    for number, (step, pick) in enumerate(steps):
        if step == "take" and slots.room(ahead=pick) > 0:
            turns[number] = slots.add(number)
        elif step == "answer" and running:
            slots.free(job := running[pick % len(running)], now_s=number)
            answered.add(job)
        elif step == "leave" and turns:
            slots.remove(job := list(turns)[pick % len(turns)])
            del turns[job]
        running = [job for job, turn in turns.items() if turn.is_set() and job not in answered]
        waiting = [job for job, turn in turns.items() if not turn.is_set()]
        assert len(running) <= count
        assert len(running) == count or not waiting
        assert len(waiting) <= count


async def test_jobs_that_wait_for_another_host_hold_no_slot_and_come_back_first(monkeypatch):
    monkeypatch.setattr(queue, "_BRIEF_WAIT_S", 0)
    slots, arrived, back = full(1), asyncio.Event(), []

    async def wait_aside(job):
        async with slots.aside(job):
            await arrived.wait()
        back.append(job)

    waiting = asyncio.create_task(wait_aside(0))
    await asyncio.sleep(0.01)
    assert (slots.room(), slots.add("other").is_set()) == (1, True)

    later = slots.add("later")
    arrived.set()
    await asyncio.sleep(0.01)
    assert back == []
    slots.free("other", now_s=0)
    await waiting
    assert not later.is_set()
