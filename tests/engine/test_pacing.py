import asyncio

from vllm_worker.inside.features import pacing
from vllm_worker.inside.features.pacing import Batcher


async def test_the_first_parts_go_at_once_and_the_rest_in_batches_that_lose_nothing(monkeypatch):
    monkeypatch.setattr(pacing, "_SLOWEST_PACE_S", 3600)
    sent = asyncio.Queue()
    batcher = Batcher(3600, sent.put)
    for part in (b"a", b"b", b"c"):
        await batcher.add(part)
        assert await sent.get() == part
    for part in (b"d", b"e"):
        await batcher.add(part)
        await asyncio.sleep(0.01)
    assert await batcher.take_rest() == b"de"
    assert sent.empty()


async def test_what_is_held_is_sent_even_if_nothing_follows():
    sent = asyncio.Queue()
    batcher = Batcher(0.02, sent.put)
    for part in b"abcdef":
        await batcher.add(bytes([part]))
        assert await sent.get() == bytes([part])
    batcher.close()


async def test_a_slow_reader_holds_up_the_stream_and_keeps_its_order():
    sent, may_read = [], asyncio.Event()

    async def send(content):
        await may_read.wait()
        sent.append(content)

    batcher = Batcher(0, send)
    await batcher.add(b"a")
    await asyncio.sleep(0.01)
    adding = asyncio.create_task(batcher.add(b"b"))
    await asyncio.sleep(0.01)
    assert not adding.done()
    may_read.set()
    await adding
    rest = await batcher.take_rest()
    assert b"".join([*sent, rest]) == b"ab"
