"""What the engine's processes tell the worker: events through a pipe, and errors through a file."""

import contextlib
import json
import logging
import os
import sys
import traceback
from typing import Any

ERRORS_FILE_VARIABLE = "WORKER_ERRORS_FILE"
# These log an exception only when the engine is going down. Other loggers also report those of single requests.
FATAL_MESSAGES = (
    "EngineCore encountered a fatal",
    "EngineCore failed to start",
    "WorkerProc ",
    "AsyncLLM output_handler",
)


def send(events_fd: int, event: str, **fields: Any) -> None:
    os.write(events_fd, json.dumps({"event": event, **fields}).encode() + b"\n")


def record(error: BaseException) -> None:
    """Appends an exception and its causes. One write, as several processes share the file."""
    chain: list[dict[str, Any]] = []
    link: BaseException | None = error
    while link is not None and len(chain) < 8:
        chain.append({"types": [kind.__name__ for kind in type(link).__mro__], "message": str(link)[:4000]})
        link = link.__cause__ or link.__context__
    functions = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    with contextlib.suppress(OSError, KeyError), open(os.environ[ERRORS_FILE_VARIABLE], "ab", buffering=0) as file:  # noqa: PTH123
        file.write(json.dumps({"chain": chain, "functions": functions}).encode() + b"\n")


def record_errors() -> None:
    """EngineDeadError carries no cause; only a log record does. A record factory survives any logging config."""
    make_record = logging.getLogRecordFactory()

    def make_and_note(*args: Any, **kwargs: Any) -> logging.LogRecord:
        entry = make_record(*args, **kwargs)
        is_fatal = entry.levelno >= logging.ERROR and str(entry.msg).startswith(FATAL_MESSAGES)
        if is_fatal and (error := sys.exception()):
            record(error)
        return entry

    logging.setLogRecordFactory(make_and_note)
