"""Imports vLLM once, then forks an engine for each line on standard input. A restart so skips the imports."""

import contextlib
import ctypes
import gc
import importlib.metadata
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from vllm_worker import lifetime
from vllm_worker.engine import protocol
from vllm_worker.inside import ahead, evidence

_CUDA_ERROR_NOT_INITIALIZED = 3


def main(messages_fd: str) -> None:
    pipe = int(messages_fd)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    lifetime.die_with_parent(signal.SIGTERM)
    lifetime.adopt_orphans()
    lifetime.tie_forks_to_parent()
    evidence.record_errors()
    _import_vllm()
    can_fork = not _cuda_was_touched()
    evidence.send(pipe, protocol.Imported(can_fork))
    for line in sys.stdin:
        spec_path = line.strip()
        spec = json.loads(Path(spec_path).read_text())
        if (pid := os.fork()) == 0:
            _become_engine(pipe, spec_path, spec, spawn=spec["spawn"] or not can_fork)
        with contextlib.suppress(OSError):  # the child does the same; whichever is first closes the race
            os.setpgid(pid, pid)
        _watch(pipe, pid)


def _import_vllm() -> None:
    gc.disable()  # imports make millions of objects that all stay, and the collector would walk them again and again
    installed = ahead.begin(importlib.metadata.packages_distributions)  # transformers asks, once torch is imported
    with mock.patch.object(importlib.metadata, "packages_distributions", installed):
        importlib.import_module("vllm_worker.inside.server").preload()
    installed()
    gc.freeze()  # later collections then leave the shared pages untouched
    gc.enable()


def _cuda_was_touched() -> bool:
    """A fork cannot use a driver that its parent initialised. This call itself initialises nothing."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _become_engine(pipe: int, spec_path: str, spec: dict[str, Any], *, spawn: bool) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ.update(spec["env"])
        if spawn:
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
            os.execv(sys.executable, [sys.executable, "-P", sys.argv[0], "server", str(pipe), spec_path])
        sys.modules["vllm_worker.inside.server"].serve(pipe, spec["arguments"])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _watch(pipe: int, pid: int) -> None:
    def kill_group() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    def leave(*_: object) -> None:
        kill_group()
        os._exit(0)

    previous = signal.signal(signal.SIGTERM, leave)
    evidence.send(pipe, protocol.Forked(pid))
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    evidence.send(pipe, protocol.Exited(exit_code))
    kill_group()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    signal.signal(signal.SIGTERM, previous)
    evidence.send(pipe, protocol.Gone())
