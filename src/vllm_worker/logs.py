"""The worker's log, on standard error: every logger's records and vLLM's own lines, with secrets blanked.

A thread does the writing, so a reader of the log that stalls costs lines and never holds up a job.
"""

import atexit
import json
import logging
import os
import queue
import re
import sys
import threading
import time
import traceback
from datetime import UTC, datetime

log = logging.getLogger("vllm_worker")

PROGRESS_VARIABLE = "WORKER_REPORTS_PROGRESS"  # for a terminal, which draws it
_SECRET_NAME = re.compile(r"(^|_)(?<!PER_)(?<!NO_API_)(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
_LOOKS_SECRET = re.compile(r"\b(hf_|rpa_)[A-Za-z0-9]{20,}|(?<=Bearer )[^\s'\"\\]+")
_ENGINE_LEVEL = re.compile(r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL)\b")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SHORTEST_SECRET = 8  # blanking a shorter value would blank ordinary words
_MOST_WAITING_LINES = 10_000
_FLUSH_S = 2
_REST_S = 0.02  # waking the thread for each line costs more than writing it

_secrets: set[str] = set()
_warned_of: set[str] = set()


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def looks_secret(text: str) -> bool:
    return bool(_LOOKS_SECRET.search(text))


def keep_secret(value: str) -> None:
    value = value.strip(" \"'\r\n")
    if len(value) >= _SHORTEST_SECRET:
        _secrets.add(value)


def redact(text: str) -> str:
    for secret in tuple(_secrets):
        text = text.replace(secret, "***")
    return _LOOKS_SECRET.sub("***", text)


class _Writer:
    def __init__(self) -> None:
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(_MOST_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._work, name="log", daemon=True).start()

    def write(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        written = threading.Event()
        try:
            self._lines.put(written, timeout=_FLUSH_S)
        except queue.Full:
            return
        written.wait(_FLUSH_S)

    def _work(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            _write_all(f"{line}\n".encode(errors="backslashreplace"))
            if self._dropped and self._lines.empty():
                dropped = self._dropped
                self._dropped = 0
                log.warning("%d lines were dropped, as the log was not being read.", dropped)
            if self._lines.empty():
                time.sleep(_REST_S)


def _write_all(content: bytes) -> None:
    """Bypasses sys.stderr, whose lock a stalled write would hold against a fork or an exit."""
    try:
        while content:
            content = content[os.write(2, content) :]
    except OSError:
        pass


_writer: _Writer | None = None


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        source = "worker" if record.name == log.name else record.name
        message = record.getMessage()
        if record.exc_info and record.exc_info[1]:  # not its text, which can quote a header or a body
            message += f" ({type(record.exc_info[1]).__name__})"
        if _as_json:
            _write(_json_line(record.levelname, source, redact(message), getattr(record, "fields", {})))
        else:
            _write(f"{time.strftime('%H:%M:%S')} {record.levelname} {source}: {redact(message)}")


_as_json = False


def use_json(on: bool) -> None:
    global _as_json
    _as_json = on


def pass_on(line: str) -> None:
    """Logs a line of the engine's, which is already redacted."""
    if not _as_json:
        _write(line)
    elif line.strip():
        level = _ENGINE_LEVEL.search(line, 0, 120)
        _write(_json_line(level[1] if level else "UNKNOWN", "vllm", _COLOUR.sub("", line), {}))


def _json_line(level: str, source: str, message: str, fields: dict[str, object]) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    safe = {name: redact(value) if isinstance(value, str) else value for name, value in fields.items()}
    return json.dumps({"time": now, "level": level, "source": source, "message": message} | safe)


def _write(line: str) -> None:
    if _writer:
        _writer.write(line)
    else:
        print(line, file=sys.stderr)


def flush() -> None:
    if _writer:
        _writer.flush()


def configure() -> None:
    for name, value in os.environ.items():
        if is_secret_name(name):
            keep_secret(value)
    use_json("json" in os.environ.get("LOG_FORMAT", "").lower())  # until all the settings are read
    logging.root.handlers[:] = [_Handler()]
    logging.captureWarnings(True)
    log.setLevel(logging.DEBUG if PROGRESS_VARIABLE in os.environ else logging.INFO)
    if _writer is None:
        _start_writer()
        if hasattr(os, "register_at_fork"):  # Windows has no forks
            os.register_at_fork(after_in_child=_start_writer)
        atexit.register(flush)


def _start_writer() -> None:
    global _writer
    _writer = _Writer()


def warn_once(key: str, message: str) -> None:
    if key not in _warned_of:
        _warned_of.add(key)
        log.warning("%s", message)


def progress(**fields: object) -> None:
    log.debug("progress", extra={"fields": fields})


def log_bug(error: BaseException) -> None:
    """Logs where it happened but not its text, which can hold a prompt."""
    log.error("Unexpected %s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
