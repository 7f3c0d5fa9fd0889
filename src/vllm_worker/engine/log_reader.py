"""vLLM's output: passed on to the log, and read for the phase of a start and for its measurements."""

import re
import time
from collections import deque

from vllm_worker.engine.log_privacy import Censor
from vllm_worker.engine.protocol import FATAL_MESSAGES
from vllm_worker.logs import pass_on, progress, redact

# A list of routes that callers cannot reach, and a dump that holds parts of requests.
_DROPPED = re.compile(r"\] (Route: |Available routes are|Dumping scheduler output)")
# A start that hangs goes on printing these.
_NO_PROGRESS = re.compile(r"No available shared memory broadcast block|Waiting for|Still waiting")
_PHASE_STARTS = (
    ("weights", re.compile(r"Starting to load model|Loading model from scratch")),
    ("compile", re.compile(r"Model loading took|Loading weights took")),
    ("server", re.compile(r"init engine .* took")),
)
_MEASUREMENTS = (
    ("weights_gib", re.compile(r"Model loading took ([\d.]+) GiB")),
    ("kv_gib", re.compile(r"(?:Available KV cache memory: |(?:Explicitly|Auto) set \()(-?\d+\.?\d*)")),
    ("kv_gib", re.compile(r"Extended KV cache to \d+ blocks \(([\d.]+) GiB")),  # from 0.35 on, the above is a bound
)
_SHARDS_LOADED = re.compile(r"Loading \w+ checkpoint shards.*\| (\d+)/\d+ \[")
# vLLM repeats a record's prefix on each of its lines.
_FATAL_RECORD = re.compile(
    r"(?P<prefix>[^\]]{0,200}\bERROR\b[^\]]{0,60}\[[\w/.]*(?:core|executor|async_llm)\.py:\d+\]) "
    rf"(?:{'|'.join(FATAL_MESSAGES)})"
)
_MOST_FATAL_RECORDS = 32
_MOST_LINES_OF_A_RECORD = 1000


class LogReader:
    def __init__(self, first_phase: str, censor: Censor | None = None) -> None:
        self._censor = censor
        self.tail: deque[str] = deque(maxlen=300)
        self.fatal_records: deque[list[str]] = deque(maxlen=_MOST_FATAL_RECORDS)  # their lines, without the prefix
        self._open_records: dict[str, list[str]] = {}  # by their prefix
        self.measured: dict[str, float] = {}
        self.phase = first_phase
        self.phase_s: dict[str, float] = {}
        self.progress = 0
        self.shards_loaded = 0
        self._phase_began = time.monotonic()
        self._is_starting = True
        self.is_muted = False  # a rehearsal's errors must not be taken for those of the start

    def end_of_start(self) -> None:
        self.enter("ready")
        self._is_starting = False

    def enter(self, phase: str) -> None:
        if phase != self.phase and phase not in self.phase_s:
            now = time.monotonic()
            self.phase_s[self.phase] = now - self._phase_began
            self.phase = phase
            self._phase_began = now
            self.progress += 1
            if not self.is_muted:
                progress(phase=phase)

    def add(self, line: str) -> None:
        if _DROPPED.search(line):
            return
        line = redact(line)
        safe = self._censor.safe(line) if self._censor and not self._is_starting else line
        if safe is not None and not self.is_muted:
            pass_on(safe)
        self.tail.append(line[:4000])
        if "ERROR" in line:
            self._note_error(line[:4000].rstrip())
        if self._is_starting:
            self._note_progress(line)

    def _note_error(self, line: str) -> None:
        """Fatal records are kept apart, as the tracebacks of the requests that they fail soon fill the tail."""
        beginning = _FATAL_RECORD.match(line)
        if beginning:
            self.fatal_records.append([])
            still_open = list(self._open_records.items())[-_MOST_FATAL_RECORDS:]
            self._open_records = dict(still_open) | {beginning["prefix"]: self.fatal_records[-1]}
        for prefix, record in self._open_records.items():
            if line.startswith(prefix) and len(record) < _MOST_LINES_OF_A_RECORD:
                record.append(line[len(prefix) + 1 :])

    def _note_progress(self, line: str) -> None:
        if not _NO_PROGRESS.search(line):
            self.progress += 1
        for name, pattern in _MEASUREMENTS:
            for figure in pattern.findall(line):
                self.measured[name] = float(figure)
        for count in _SHARDS_LOADED.findall(line):
            self.shards_loaded = int(count)
        for phase, pattern in _PHASE_STARTS:
            if pattern.search(line):
                self.enter(phase)
