"""What the engine's processes tell the worker: messages through a pipe, and errors through a file.

vLLM's own processes may be spawned, and then have no pipe. They all share the engine's folder.
"""

import contextlib
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from types import CodeType
from typing import Any

from vllm_worker.engine.protocol import Message, encode

ERRORS_FILE_VARIABLE = "WORKER_ERRORS_FILE"
HOLD_FILE = "hold"
# These log an exception only when the engine is going down. Other loggers also report those of single requests.
FATAL_MESSAGES = (
    "EngineCore encountered a fatal",
    "EngineCore failed to start",
    "WorkerProc ",
    "AsyncLLM output_handler",
)
# But a model worker says the same when one of these calls fails, which the engine survives.
SURVIVED_CALLS = ("add_lora", "remove_lora", "pin_lora")


def send(messages_fd: int, message: Message) -> None:
    os.write(messages_fd, encode(message))


def kv_bytes_file() -> Path:
    return Path(os.environ[ERRORS_FILE_VARIABLE]).with_name("kv_bytes")


def hold_file() -> Path:
    """While it exists, the weights are not all there. It holds their headers, by folder, where those are known."""
    return Path(os.environ[ERRORS_FILE_VARIABLE]).with_name(HOLD_FILE)


def record(error: BaseException) -> None:
    """Appends an exception and its causes. One write, as several processes share the file."""
    chain: list[dict[str, Any]] = []
    link: BaseException | None = error
    while link is not None and len(chain) < 8:
        types = [kind.__name__ for kind in type(link).__mro__]
        chain.append({"types": types, "message": str(link)[:4000], "literals": _literals(link)})
        link = link.__cause__ or link.__context__
    line = json.dumps({"chain": chain, "functions": _functions(error)}).encode() + b"\n"
    with contextlib.suppress(OSError, KeyError), Path(os.environ[ERRORS_FILE_VARIABLE]).open("ab", buffering=0) as file:
        file.write(line)


def _functions(error: BaseException) -> list[str]:
    return [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]


def _literals(error: BaseException) -> str:
    """The text in the source of the function that raised it. A request can have written none of that."""
    codes: list[CodeType] = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return " ".join(text for code in codes[-1:] for text in code.co_consts if isinstance(text, str))[:8000]


def record_errors() -> None:
    """EngineDeadError carries no cause; only a log record does. A record factory survives any logging config."""
    make_record = logging.getLogRecordFactory()

    def make_and_note(*args: Any, **kwargs: Any) -> logging.LogRecord:
        entry = make_record(*args, **kwargs)
        is_fatal = entry.levelno >= logging.ERROR and str(entry.msg).startswith(FATAL_MESSAGES)
        error = sys.exception() if is_fatal else None
        if error and (_is_starting(entry) or not set(SURVIVED_CALLS).intersection(_functions(error))):
            record(error)
        return entry

    logging.setLogRecordFactory(make_and_note)


def _is_starting(entry: logging.LogRecord) -> bool:
    return "start" in str(entry.msg)
