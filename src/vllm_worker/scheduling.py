"""How the processes that only relay requests share the cores with EngineCore. Standard library only."""

import contextlib
import os
import sys


def work_in_batches() -> None:
    """A wake-up then takes no core from EngineCore, and finds more to do. The share of the CPU stays the same."""
    if sys.platform == "linux":
        _set_policy(os.SCHED_BATCH)


def work_at_once() -> None:
    """For a child, which inherits the policy."""
    if sys.platform == "linux":
        _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, policy, os.sched_param(0))
