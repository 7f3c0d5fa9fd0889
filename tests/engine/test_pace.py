import asyncio

from vllm_worker.inside import pace
from vllm_worker.inside.pace import Gatherer


async def test_the_first_parts_go_at_once_and_the_rest_in_batches_that_lose_nothing(monkeypatch):
    monkeypatch.setattr(pace, "_SLOWEST_PACE_S", 3600)
    sent = asyncio.Queue()
    gatherer = Gatherer(3600, sent.put)
    for part in (b"a", b"b", b"c"):
        await gatherer.add(part)
        assert await sent.get() == part
    for part in (b"d", b"e"):
        await gatherer.add(part)
        await asyncio.sleep(0.01)
    assert await gatherer.take_rest() == b"de"
    assert sent.empty()


async def test_what_is_held_is_sent_even_if_nothing_follows():
    sent = asyncio.Queue()
    gatherer = Gatherer(0.02, sent.put)
    for part in b"abcdef":
        await gatherer.add(bytes([part]))
        assert await sent.get() == bytes([part])
    gatherer.close()


async def test_a_slow_reader_holds_up_the_stream_and_keeps_its_order():
    sent, may_read = [], asyncio.Event()

    async def send(content):
        await may_read.wait()
        sent.append(content)

    gatherer = Gatherer(0, send)
    await gatherer.add(b"a")
    await asyncio.sleep(0.01)
    adding = asyncio.create_task(gatherer.add(b"b"))
    await asyncio.sleep(0.01)
    assert not adding.done()
    may_read.set()
    await adding
    rest = await gatherer.take_rest()
    assert b"".join([*sent, rest]) == b"ab"
