"""The feature `fork`: vLLM is imported once, and every process of every engine is a fork that has those imports.

vLLM decides some things as it imports a model, by variables that it sets only afterwards. It counts on EngineCore being
spawned, and so importing the model again. A standby, which was forked before any model was imported, runs what that
interpreter would. So EngineCore is never a fork of the engine process.

On one GPU the standby also imports FlashInfer, on a core of its own while the engine process loads the tokenizer.
"""

import argparse
import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import socket
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NoReturn
from unittest import mock

from vllm_worker import lifetime
from vllm_worker.engine import protocol
from vllm_worker.inside import features
from vllm_worker.inside.features import Feature, Hook

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_SPAWN = Hook("multiprocessing.util", "spawnv_passfds", ("path", "args", "passfds"))
_OF_A_SPAWN = "--multiprocessing-fork"
_MOST_FDS = 250  # that one message can carry
_CUDA_ERROR_NOT_INITIALIZED = 3
_OF_EVERY_ENGINE_CORE = ("vllm.v1.attention.backends.flashinfer",)  # vLLM imports each back end to choose one


class Fork(Feature):
    hooks = (_SPAWN,)

    _uses_the_first_gpu_alone = False

    def configure(self, args: argparse.Namespace) -> None:
        sizes = [value for name, value in vars(args).items() if name.endswith("_parallel_size")]
        is_placed = any(
            getattr(args, name, None) for name in ("device_ids", "numa_bind", "distributed_executor_backend")
        )
        self._uses_the_first_gpu_alone = set(sizes) <= {1, None} and not is_placed

    def while_starting(self) -> contextlib.AbstractContextManager[object]:
        if not features.is_cuda_build():
            return contextlib.nullcontext()
        is_ours_to_choose = START_METHOD not in os.environ
        return standby(_OF_EVERY_ENGINE_CORE if self._uses_the_first_gpu_alone and is_ours_to_choose else ())


def import_vllm(wanted: Collection[str]) -> bool:
    """Runs in the fork server. Returns whether engines can be forked from it."""
    if not features.find(["fork"]):
        return False
    gc.disable()  # imports make millions of objects that all stay, and the collector would walk them again and again
    try:
        with _ready_for_breakable_graphs():
            importlib.import_module("vllm_worker.inside.core")
            with contextlib.suppress(ImportError):
                importlib.import_module("vllm.v1.engine.async_llm")
            _preload(wanted)
        obstacle = "an import initialised CUDA" if _cuda_was_touched() else None
    except Exception as error:  # if it is vLLM's own, a spawned engine meets it again and shows it
        obstacle = f"the imports raised {type(error).__name__}"
    gc.freeze()  # later collections then leave the shared pages untouched
    gc.enable()
    protocol.send(protocol.SteppedAside("fork", obstacle) if obstacle else protocol.Imported())
    return obstacle is None


@contextlib.contextmanager
def _ready_for_breakable_graphs() -> Iterator[None]:
    """vLLM marks where such a graph breaks as it imports attention, and only if their variable is set by then.

    The plan or vLLM may set it later. Attention would then be captured with one batch's data, and answers be wrong.
    A mark does nothing while no such graph is captured.
    """
    is_unset = protocol.BREAKABLE_GRAPHS_VARIABLE not in os.environ
    os.environ.setdefault(protocol.BREAKABLE_GRAPHS_VARIABLE, "1")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[protocol.BREAKABLE_GRAPHS_VARIABLE]


def _preload(wanted: Collection[str]) -> None:
    """A feature that raises may have made half of its changes. So the worker starts a fork server without it."""
    for feature in features.find(wanted).values():
        try:
            feature.preload()
        except Exception as error:
            features.report_fatal(error)


def _cuda_was_touched() -> bool:
    """A fork cannot use a driver that its parent initialised. This call itself initialises nothing."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


@contextlib.contextmanager
def standby(early_imports: Sequence[str] = ()) -> Iterator[None]:
    """Enter it before there are threads. The first process that is spawned inside is the standby."""
    if os.environ.get(START_METHOD) == "spawn":  # on purpose
        yield
        return
    ours, theirs = socket.socketpair()
    pid = os.fork()
    if pid == 0:
        ours.close()
        _stand_by(theirs, early_imports)
    theirs.close()
    os.environ.setdefault(START_METHOD, "spawn")  # as vllm serve has it
    idle = [pid]
    parent = os.getpid()
    spawn = _SPAWN.get()

    def call_up(program: Any, arguments: Sequence[Any], fds: Sequence[int]) -> int:
        is_usual = _OF_A_SPAWN in arguments and os.fsdecode(program) == sys.executable
        if not (is_usual and idle and os.getpid() == parent):  # a forked EngineCore inherits this function
            return int(spawn(program, arguments, fds))
        with ours:
            socket.send_fds(ours, [b"."], fds)
            ours.sendall(json.dumps({"code": arguments[-2], "fds": fds, "env": dict(os.environ)}).encode())
            ours.shutdown(socket.SHUT_WR)  # other forks hold it open too
        return idle.pop()

    try:
        with ours, mock.patch(f"{_SPAWN.owners[0]}.{_SPAWN.name}", call_up):
            yield
    finally:
        lifetime.dismiss(idle)


def _stand_by(channel: socket.socket, early_imports: Sequence[str]) -> NoReturn:
    exit_code = 1
    try:
        for name in early_imports:
            with contextlib.suppress(Exception):  # vLLM meets the same error if it needs the module
                importlib.import_module(name)
        with channel, channel.makefile("rb") as rest:
            received = socket.recv_fds(channel, 1, _MOST_FDS)[1]
            order = json.loads(rest.read() or "null")
        if order:
            _renumber(received, order["fds"])
            _take_over(order["env"])
            if not early_imports:
                os.environ.pop(START_METHOD, None)  # CUDA is untouched here, so the model's workers can be forked
            sys.argv = ["-c", _OF_A_SPAWN]
            exec(order["code"], {})  # as `python -c` would
    except SystemExit as leaving:
        exit_code = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _take_over(env: dict[str, str]) -> None:
    """Changes only what differs, as setproctitle finds the process's title by way of its first variables."""
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - os.environ.items())


def _renumber(received: list[int], numbers: list[int]) -> None:
    """The parent's numbers are in what it sends. The two sets overlap, so all are first moved out of the way."""
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(aside, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)


FEATURE = Fork()
