"""How many cores a container may keep busy. It sees all of its host's, and a quota may allow it far fewer."""

import contextlib
import os
from pathlib import Path

# Each has the quota and then its period: cgroup v2 in one file, and v1 in two.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota_us, period_us = map(int, " ".join((cgroup / file).read_text() for file in files).split())
            if quota_us > 0:
                return max(1, min(cores, quota_us // period_us))
    return cores
