import asyncio
import os

from vllm_worker.engine.log_reader import LogReader
from vllm_worker.engine.spawner import _LineReader


async def test_no_part_of_a_long_dump_of_requests_reaches_the_log():
    reader, ended, (read_fd, write_fd) = LogReader("setup"), asyncio.Event(), os.pipe()
    _LineReader(read_fd, reader.add, ended.set)
    with open(write_fd, "wb") as pipe:  # noqa: PTH123
        await asyncio.to_thread(
            pipe.write, b"[dump.py:1] Dumping scheduler output: " + b"PRIVATE " * 50_000 + b"\nnext\n"
        )
    await ended.wait()
    os.close(read_fd)
    assert list(reader.tail) == ["next"]
