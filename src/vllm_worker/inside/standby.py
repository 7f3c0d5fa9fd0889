"""A copy of the engine process from before it can have touched CUDA, to stand in for a spawned EngineCore.

The code of some models, such as Qwen3.5, initialises CUDA as it is imported. vLLM then cannot fork, and spawns an
interpreter that imports everything again. The standby has those imports, and runs what that interpreter would.
"""

import contextlib
import fcntl
import json
import os
import socket
import sys
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing import util
from typing import Any, NoReturn
from unittest import mock

from vllm_worker import lifetime

_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_OF_A_SPAWN = "--multiprocessing-fork"
_MOST_FDS = 250  # that one message can carry


@contextlib.contextmanager
def standing_by() -> Iterator[None]:
    """Enter it before there are threads. The first process that is spawned inside is the standby."""
    if os.environ.get(_START_METHOD) == "spawn":  # on purpose
        yield
        return
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        ours.close()
        _stand_by(theirs)
    theirs.close()
    idle, parent, spawn = [pid], os.getpid(), util.spawnv_passfds

    def call_up(program: Any, arguments: Sequence[Any], fds: Sequence[int]) -> int:
        is_usual = _OF_A_SPAWN in arguments and os.fsdecode(program) == sys.executable
        if not (is_usual and idle and os.getpid() == parent):  # a forked EngineCore inherits this function
            return spawn(program, arguments, fds)
        with ours:
            socket.send_fds(ours, [b"."], fds)
            ours.sendall(json.dumps({"code": arguments[-2], "fds": fds, "env": dict(os.environ)}).encode())
            ours.shutdown(socket.SHUT_WR)  # other forks hold it open too
        return idle.pop()

    try:
        with ours, mock.patch.object(util, "spawnv_passfds", call_up):
            yield
    finally:
        lifetime.dismiss(idle)


def _stand_by(channel: socket.socket) -> NoReturn:
    exit_code = 1
    try:
        with channel, channel.makefile("rb") as rest:
            received = socket.recv_fds(channel, 1, _MOST_FDS)[1]
            order = json.loads(rest.read() or "null")
        if order:
            _renumber(received, order["fds"])
            os.environ.clear()
            os.environ.update(order["env"])
            os.environ.pop(_START_METHOD, None)  # CUDA is untouched here, so the model's workers can be forked
            sys.argv = ["-c", _OF_A_SPAWN]
            exec(order["code"], {})  # as `python -c` would
    except SystemExit as leaving:
        exit_code = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _renumber(received: list[int], numbers: list[int]) -> None:
    """The parent's numbers are in what it sends. The two sets overlap, so all are first moved out of the way."""
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(aside, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
