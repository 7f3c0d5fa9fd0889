"""Ties processes to their parents, so that even SIGKILL leaves nothing behind. Standard library only."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIGKILL = 9  # Windows, where the command line runs too, has no name for it
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def die_with_parent(by_signal: int = _SIGKILL) -> None:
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


def leave_an_init_behind() -> None:
    """Returns in a fork. The container's first process stays behind, passes signals on and reaps orphans.

    The kernel drops a signal to that process while it has no handler, and makes it the parent of every orphan.
    """
    passed_on = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
    awaited = passed_on | {signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    worker = os.fork()
    if worker == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        received = signal.sigwait(awaited)
        if received in passed_on:
            os.kill(worker, received)
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
            if ended.si_pid == worker:
                os._exit(ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status)
