from hypothesis import given
from hypothesis import strategies as st

from vllm_worker.serving.queue import Slots


def full(count):
    slots = Slots(lambda: count, lambda: None)
    for job in range(count):
        slots.add(job)
    return slots


def test_a_successor_is_fetched_early_but_runs_only_in_a_free_slot():
    slots = full(2)
    assert slots.room() == 0
    slots.expect_end(0)
    assert slots.room() == 1
    turn = slots.add("next")
    assert (slots.room(), turn.is_set()) == (0, False)
    slots.free(0)
    assert (slots.room(), turn.is_set()) == (0, True)


def test_no_job_is_fetched_for_an_end_that_a_crash_has_put_off():
    slots = full(2)
    slots.expect_end(0)
    slots.expect_no_ends()
    assert slots.room() == 0


def test_the_heartbeat_stays_short_enough():
    slots = full(128)
    for job in range(128):
        slots.expect_end(job)
    assert slots.room() == 64


@given(
    st.integers(1, 4), st.lists(st.tuples(st.sampled_from(["take", "notice", "answer", "leave"]), st.integers(0, 9)))
)
def test_fuzz_never_too_many_run_and_none_waits_without_a_slot_in_sight(count, steps):
    slots, turns, noticed, answered = Slots(lambda: count, lambda: None), {}, set(), set()
    running = []
    for number, (step, pick) in enumerate(steps):
        if step == "take" and slots.room() > 0:
            turns[number] = slots.add(number)
        elif step == "notice" and running:
            slots.expect_end(job := running[pick % len(running)])
            noticed.add(job)
        elif step == "answer" and running:
            slots.free(job := running[pick % len(running)])
            answered.add(job)
        elif step == "leave" and turns:
            slots.remove(job := list(turns)[pick % len(turns)])
            del turns[job]
        running = [job for job, turn in turns.items() if turn.is_set() and job not in answered]
        waiting = [job for job, turn in turns.items() if not turn.is_set()]
        assert len(running) <= count
        assert len(running) == count or not waiting
        assert len(waiting) <= len(noticed.intersection(running))
