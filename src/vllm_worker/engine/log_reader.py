"""vLLM's output: passed on to the log, and read for the phase of a start and for its measurements."""

import re
import time
from collections import deque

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
)
_SHARDS_LOADED = re.compile(r"Loading \w+ checkpoint shards.*\| (\d+)/\d+ \[")


class LogReader:
    def __init__(self, first_phase: str) -> None:
        self.tail: deque[str] = deque(maxlen=300)
        self.measured: dict[str, float] = {}
        self.phase = first_phase
        self.phase_s: dict[str, float] = {}
        self.progress = 0
        self.shards_loaded = 0
        self._phase_began = time.monotonic()
        self._is_starting = True
        self._is_held = False

    def hold(self) -> None:
        """The download is what the start waits for, so that is what is shown and timed."""
        self._is_held = True

    def go_on(self) -> None:
        self._is_held = False
        self.phase_s, self._phase_began = dict.fromkeys(self.phase_s, 0.0), time.monotonic()
        progress(phase=self.phase)

    def end_of_start(self) -> None:
        self.enter("ready")
        self._is_starting = False

    def enter(self, phase: str) -> None:
        if phase != self.phase and phase not in self.phase_s:
            now = time.monotonic()
            self.phase_s[self.phase] = now - self._phase_began
            self.phase, self._phase_began = phase, now
            self.progress += 1
            if not self._is_held:
                progress(phase=phase)

    def add(self, line: str) -> None:
        if _DROPPED.search(line):
            return
        line = redact(line)
        pass_on(line)
        self.tail.append(line[:4000])
        if self._is_starting:
            if not _NO_PROGRESS.search(line):
                self.progress += 1
            self.measured |= {key: float(found[1]) for key, pattern in _MEASUREMENTS if (found := pattern.search(line))}
            if found := _SHARDS_LOADED.search(line):
                self.shards_loaded = int(found[1])
            for phase, pattern in _PHASE_STARTS:
                if pattern.search(line):
                    self.enter(phase)
