import asyncio

import pytest

from vllm_worker.serving import slots as slots_module
from vllm_worker.serving.slots import Slots


def full(count):
    slots = Slots(lambda: count, lambda: None)
    for job in range(count):
        slots.add(job)
    return slots


def test_a_job_that_only_uploads_makes_room():
    slots = full(2)
    assert slots.room() == 0
    slots.free(0)
    assert slots.room() == 1


@pytest.mark.parametrize(("count", "most_held"), [(1, 2), (4, 8), (128, 192)])
def test_at_most_twice_the_slots_are_held_and_the_heartbeat_stays_short(count, most_held):
    slots, held = Slots(lambda: count, lambda: None), 0
    while slots.room() > 0:
        slots.add(held)
        slots.free(held)
        held += 1
    assert held == most_held


async def test_a_job_that_waits_for_another_host_gives_up_its_slot_and_comes_back_first(monkeypatch):
    monkeypatch.setattr(slots_module, "_BRIEF_WAIT_S", 0)
    slots, arrived, order = full(1), asyncio.Event(), []

    async def wait_aside():
        async with slots.aside(0):
            await arrived.wait()
        async with slots.slot(0):
            order.append("back")

    waiting = asyncio.create_task(wait_aside())
    await asyncio.sleep(0.01)
    assert slots.room() == 1

    slots.add("other")
    async with slots.slot("other"):
        arrived.set()
        await asyncio.sleep(0.01)
        order.append("other")
    assert slots.room() == 0
    await waiting
    assert order == ["other", "back"]
