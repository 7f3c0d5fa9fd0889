"""Ties a process to its parent, so that even SIGKILL leaves nothing behind. Standard library only."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def die_with_parent(by_signal: int = signal.SIGKILL) -> None:
    if _libc:
        _libc.prctl(_PR_SET_PDEATHSIG, int(by_signal))


def adopt_orphans() -> None:
    if _libc:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def tie_forks_to_parent() -> None:
    """The kernel sends the signal when the forking thread ends, so only forks of the main thread are tied."""
    from_main_thread = [False]

    def before() -> None:
        from_main_thread[0] = threading.current_thread() is threading.main_thread()

    os.register_at_fork(before=before, after_in_child=lambda: die_with_parent() if from_main_thread[0] else None)


def dismiss(children: Iterable[int]) -> None:
    for pid in children:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
