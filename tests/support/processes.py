"""The product as a process, with its log and everything that it starts."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import ROOT

_PIDFD_GETFD = 438
HANDLER = [sys.executable, str(ROOT / "handler.py")]
CLI = [sys.executable, "-m", "vllm_worker"]
WITH_FAULTS = {"PYTHONPATH": str(ROOT / "tests/support/in_engine"), "LOGITS_PROCESSORS": "faults:Faults"}


def wait_until(condition, timeout_s=120):
    began_s = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, "the condition never came true"
        time.sleep(0.03 if waited_s < 2 else 0.2)  # asking often takes a core from the engine that is waited for
    return result


def cli(*arguments, env=None, stdin=None):
    return subprocess.run([*CLI, *arguments], env=os.environ | (env or {}), input=stdin, capture_output=True, text=True)


def run(*command, env=None, cwd=None):
    """With this environment's tools on the path. It must succeed; gives all that it printed."""
    tools = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if "PIP_INDEX_URL" in os.environ:
        tools["UV_DEFAULT_INDEX"] = os.environ["PIP_INDEX_URL"]
    done = subprocess.run(command, env=os.environ | tools | (env or {}), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def copies_of_sockets(process):
    """While they are open, the process's peers see no end, even after its death."""
    with contextlib.ExitStack() as stack:
        pidfd = os.pidfd_open(process.pid)
        stack.callback(os.close, pidfd)
        held_any = False
        for connection in process.net_connections("unix"):
            copy = ctypes.CDLL(None).syscall(_PIDFD_GETFD, pidfd, connection.fd, 0)
            if copy >= 0:  # it may have been closed meanwhile
                stack.callback(os.close, copy)
                held_any = True
        assert held_any
        yield


class Product:
    def __init__(self, command, env, cwd=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(command, env=os.environ | env, cwd=cwd, stdout=self._log, stderr=self._log)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        family = self.family()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        print(self.log[-6000:])  # pytest shows it on a failure
        self._log.close()

    @property
    def log(self):
        with open(self._log.name, errors="replace") as file:  # noqa: PTH123
            return file.read()

    def wait_for_log(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count or self.process.poll() is not None)
        assert self.log.count(text) >= count

    def family(self):
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def engine_core(self):
        (core,) = [p for p in self.family() if is_running(p) and "EngineCore" in " ".join(p.cmdline())]
        return core

    def engine_process(self):
        return self.engine_core().parent()

    def fork_server(self):
        return self.engine_process().parent()
