"""Starts an engine for each line on standard input, and sees to it that none of its processes is left behind.

With the feature `fork` it imports vLLM once, and each engine is a fork of it. Otherwise each is a new interpreter.
"""

import contextlib
import importlib
import os
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from vllm_worker import lifetime
from vllm_worker.engine import protocol
from vllm_worker.inside.features import fork


def main(*features: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    lifetime.die_with_parent(signal.SIGTERM)
    lifetime.adopt_orphans()
    lifetime.tie_forks_to_parent()
    can_fork = "fork" in features and fork.import_vllm(features)
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            _become_engine(Path(line.strip()), can_fork)
        with contextlib.suppress(OSError):  # the child does the same; whichever is first closes the race
            os.setpgid(pid, pid)
        _watch(pid)


def _become_engine(spec_path: Path, can_fork: bool) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        spec = protocol.Spec.read(spec_path)
        os.environ.update(spec.env)
        if can_fork and "fork" in spec.features:
            importlib.import_module("vllm_worker.inside.core").serve(spec)
        replace(spec, features=[name for name in spec.features if name != "fork"]).write(spec_path)
        os.environ.setdefault(fork.START_METHOD, "spawn")  # as vllm serve does
        os.execv(sys.executable, [sys.executable, "-P", sys.argv[0], "core", str(spec_path)])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _watch(pid: int) -> None:
    def kill_group() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    def leave(*_: object) -> None:
        kill_group()
        os._exit(0)

    previous = signal.signal(signal.SIGTERM, leave)
    protocol.send(protocol.Forked(pid))
    _, status = os.waitpid(pid, 0)
    protocol.send(protocol.Exited(os.waitstatus_to_exitcode(status)))
    kill_group()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    signal.signal(signal.SIGTERM, previous)
    protocol.send(protocol.Gone())
