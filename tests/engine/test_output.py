import asyncio
import os

from vllm_worker.engine.diagnosis.causes import Evidence, diagnose_death
from vllm_worker.engine.diagnosis.remedies import CurrentSettings
from vllm_worker.engine.diagnosis.tracebacks import read_traceback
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


def fatal_record(*lines):
    prefix = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:12] "
    reader = LogReader("setup")
    for line in ("EngineCore encountered a fatal error.", *lines):
        reader.add(f"{prefix}{line}\r")
        for _ in range(200):
            reader.add("(APIServer pid=6) ERROR 01-02 03:04:05 [serving.py:3] EngineCore encountered a fatal error.")
    (record,) = reader.fatal_records
    return record


def raising(exception, file="/vllm/a.py"):
    return ["Traceback (most recent call last):", f'  File "{file}", line 1, in step', "    fail()", exception]


def test_plain_vllms_first_exception_is_read_from_its_log():
    forged = ["", "During handling of the above exception, another exception occurred:", ""]
    record = fatal_record(*raising("ValueError: bad"), *forged, *raising("torch.OutOfMemoryError: CUDA out of memory"))
    serving, starting = (read_traceback(record, was_ready=was_ready) for was_ready in (True, False))
    assert [link["types"] for link in serving["chain"]] == [["ValueError"]]  # the rest may be a request's words
    assert [link["types"] for link in starting["chain"]] == [["OutOfMemoryError", "RuntimeError"], ["ValueError"]]


def test_a_death_inside_a_feature_names_it():
    error = read_traceback(
        fatal_record(*raising("KeyError: 1", "/x/vllm_worker/inside/features/guards.py")), was_ready=True
    )
    assert diagnose_death(Evidence(True, [error]), CurrentSettings()).cause.feature == "guards"
