"""When an engine that says nothing counts as hung, by what its processes are seen to do."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_worker.units import MIB

IDLE_FORK_TIMEOUT_S = 45  # a fork that deadlocked neither prints nor computes
PATIENCE_FACTOR = 10
COMPUTING_S = 300  # vLLM's own limit on a step. CuTe, NVRTC and the driver compile inside the engine's process.
# The cache's usage also moves in a long prefill, before any token is counted.
_STEP_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc")


@dataclass(frozen=True)
class Counters:
    """What all of an engine's processes have used so far."""

    cpu_s: float = 0
    helper_cpu_s: float = 0  # of compilers and other programs that the engine has started
    read_bytes: int = 0
    resident_bytes: int = 0  # a mapped file is read by touching it, which shows only here
    is_stopped: bool = False
    waits_for_disk: bool = False


@dataclass(frozen=True)
class Activity:
    computes: bool = False
    compiles: bool = False
    reads: bool = False
    waits_for_disk: bool = False

    @classmethod
    def between(cls, before: Counters, after: Counters, seconds: float) -> "Activity":
        gained_bytes = max(after.read_bytes - before.read_bytes, after.resident_bytes - before.resident_bytes)
        return cls(
            computes=abs(after.cpu_s - before.cpu_s) > seconds / 10,
            compiles=abs(after.helper_cpu_s - before.helper_cpu_s) > seconds / 10,
            reads=gained_bytes > MIB * seconds,
            waits_for_disk=after.waits_for_disk,
        )


@dataclass(frozen=True)
class Limits:
    idle_s: float
    computing_s: float  # ranks that wait for each other spin, so computing cannot count as progress

    @classmethod
    def of(cls, timeout_s: float, *, is_stated: bool) -> "Limits":
        return cls(timeout_s, timeout_s if is_stated else max(timeout_s, COMPUTING_S))


@dataclass(frozen=True)
class Silence:
    silent_s: float = 0
    idle_s: float = 0


def while_starting(silence: Silence, seconds: float, activity: Activity) -> Silence:
    """Reading and a helper's compiling are progress."""
    if activity.reads or activity.compiles:
        return Silence()
    is_busy = activity.computes or activity.waits_for_disk
    return Silence(silence.silent_s + seconds, 0 if is_busy else silence.idle_s + seconds)


def start_is_out_of_time(silence: Silence, limits: Limits) -> bool:
    return silence.silent_s >= limits.computing_s or silence.idle_s >= limits.idle_s


def start_has_stalled(silence: Silence, limits: Limits, *, forked: bool) -> bool:
    return start_is_out_of_time(silence, limits) or (forked and silence.idle_s >= IDLE_FORK_TIMEOUT_S)


def while_serving(silent_s: float, seconds: float, activity: Activity, limits: Limits, *, on_cpu: bool) -> float:
    """One step can rightly take minutes: a long prefill on a CPU, or a kernel that is compiled. It counts for less."""
    if activity.compiles or (on_cpu and activity.computes):
        return silent_s + seconds / PATIENCE_FACTOR
    return silent_s + seconds * (limits.idle_s / limits.computing_s if activity.computes else 1)


def step_counters(metrics: str) -> list[str]:
    """Returns the lines of vLLM's metrics that change whenever it takes a step."""
    return [line for line in metrics.splitlines() if line.startswith(_STEP_COUNTERS)]


class Meter:
    """Measures what a process and its descendants do from one look to the next."""

    def __init__(self, root_pid: int) -> None:
        self._root_pid = root_pid
        self._last: Counters | None = None

    @property
    def saw_a_stopped_process(self) -> bool:
        return self._last is not None and self._last.is_stopped

    def activity_in(self, seconds: float) -> Activity:
        """`seconds` have passed since the last look. The first look shows no activity."""
        before = self._last
        self._last = counters_of(self._root_pid)
        if before is None:
            return Activity()
        return Activity.between(before, self._last, seconds)

    def forget(self) -> None:
        self._last = None


def counters_of(root_pid: int) -> Counters:
    cpu_s = helper_cpu_s = 0.0
    read_bytes = resident_bytes = 0
    states = set()
    for process in _family(root_pid):
        with contextlib.suppress(psutil.Error), process.oneshot():
            times = process.cpu_times()
            cpu_s += times.user + times.system
            helper_cpu_s += times.children_user + times.children_system  # of those that have ended
            if _is_helper(process):
                helper_cpu_s += times.user + times.system
            resident_bytes += process.memory_info().rss
            states.add(process.status())
            with contextlib.suppress(AttributeError):  # a kernel without I/O accounting
                read_bytes += process.io_counters().read_chars
    is_stopped = psutil.STATUS_STOPPED in states
    waits_for_disk = psutil.STATUS_DISK_SLEEP in states
    return Counters(cpu_s, helper_cpu_s, read_bytes, resident_bytes, is_stopped, waits_for_disk)


def shared_segments(root_pid: int) -> set[Path]:
    """Returns the files of Python's shared memory that these processes use. A process that is killed leaves its own."""
    names = set()
    for process in _family(root_pid):
        with contextlib.suppress(OSError):
            names.update(re.findall(r"/dev/shm/psm_\w+$", Path(f"/proc/{process.pid}/maps").read_text(), re.MULTILINE))
    return set(map(Path, names))


def _family(root_pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(root_pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _is_helper(process: psutil.Process) -> bool:
    command = " ".join(process.cmdline())
    return not any(mark in command for mark in ("inside/launch.py", "VLLM::", "multiprocessing"))
