"""The worker's end of inside/forkserver.py. All that it imports is light, so vLLM's imports can begin first."""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vllm_worker.config.features import FEATURES, parse_features
from vllm_worker.config.schema import Schema
from vllm_worker.config.values import tidy
from vllm_worker.engine import protocol
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.failures import Failure
from vllm_worker.logs import log
from vllm_worker.tasks import cleaning_up

_LONGEST_LINE_BYTES = 2**17
_EXIT_TIMEOUT_S = 5


class Spawner:
    """Keeps a fork server for the installed vLLM. It starts the first at once, beside the worker's own imports."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.began_s = time.monotonic()
        self.schema: Schema | None = None
        self.environ = dict(environ)
        self._server: ForkServer | None = None
        # These are raised again later, when they can be reported to callers.
        with contextlib.suppress(Failure, ValueError, OSError):
            _read_ahead(self.installation())
            self.schema = self.installation().stored_schema()
            if self.schema:
                self.fork_server(parse_features(tidy(environ).get("ENGINE_FEATURES", "all")))

    def installation(self) -> Installation:
        return Installation.find(self.environ)

    def describe(self) -> Schema:
        log.info(
            "Reading what the installed vLLM offers, as its packages are new. "
            "To do this when an image is built, end it with: vllm-worker install-engine --existing"
        )
        self.schema = self.installation().describe()
        return self.schema

    @property
    def has_imported(self) -> bool:
        return self._server is not None and not self._server.ended and self._server.has_spoken

    def fork_server(self, features: Sequence[str] = FEATURES, cured: Mapping[str, str] | None = None) -> "ForkServer":
        """Returns the running one if it suits. vLLM reads some of the variables that cures set as it is imported."""
        environ = {**self.environ, **(cured or {})}
        server = self._server
        if server is None or server.ended or server.features != tuple(features) or server.environ != environ:
            self.close()
            server = self._server = ForkServer(self.installation(), self.schema, environ, features)
        return server

    def close(self) -> None:
        if self._server:
            self._server.close()


def _read_ahead(installation: Installation) -> None:
    """It takes a process of its own, as threads here would wait for the lock that the worker's imports hold."""
    if installation.files_of_a_start.exists():
        command = installation.command("read_ahead", str(installation.files_of_a_start))
        threading.Thread(target=subprocess.run, args=(command,), daemon=True).start()


class ForkServer:
    """Its process, its messages and its output. It needs no event loop until `listen`."""

    def __init__(
        self,
        installation: Installation,
        schema: Schema | None,
        environ: Mapping[str, str],
        features: Sequence[str] = FEATURES,
    ) -> None:
        self.features = tuple(features)
        self.environ = environ
        self.schema = schema
        self.on_message: Callable[[protocol.Message], None] = lambda message: None
        self.on_output: Callable[[str], None] = lambda line: None
        self.imported = False
        self.ended = False
        self._is_closed = False
        self._readers: list[_LineReader] = []
        self._pipe = Path(tempfile.gettempdir(), f"vllm-worker-{os.urandom(8).hex()}.pipe")
        os.mkfifo(self._pipe, 0o600)
        self._messages_fd = os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK)
        lifeline = os.open(self._pipe, os.O_WRONLY)  # the process only holds it, so the pipe ends when it does
        self._process = subprocess.Popen(
            installation.command("forkserver", *features),
            env=engine_environment(environ, schema) | {protocol.PIPE_VARIABLE: str(self._pipe)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[lifeline],
            start_new_session=True,  # Ctrl-C is for the worker, which first finishes its jobs
        )
        os.close(lifeline)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_spoken(self) -> bool:
        """Its first message ends its imports. This reads nothing, which is left to the first engine."""
        return self.imported or bool(select.select([self._messages_fd], [], [], 0)[0])

    def listen(self) -> None:
        if not self._readers:
            assert self._process.stdout
            self._readers = [
                _LineReader(self._process.stdout.fileno(), lambda line: self.on_output(line), lambda: None),
                _LineReader(self._messages_fd, self._handle_message, self._handle_end),
            ]

    def drain_output(self) -> None:
        """Reads the lines and messages that are waiting. A diagnosis needs the last words."""
        for reader in self._readers:
            while reader.read():
                pass

    def fork(self, spec_path: Path) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # its end is reported as a message
            os.write(self._process.stdin.fileno(), bytes(spec_path) + b"\n")

    def kill_engine(self, pid: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        self.resume()  # a fork server that was stopped would not report the end

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        """The engine's processes die with it. It raises no error."""
        if self._is_closed:
            return
        self._is_closed = True
        assert self._process.stdin and self._process.stdout
        steps: tuple[Callable[[], object], ...] = (
            self._kill,
            *(reader.stop for reader in self._readers),
            self._process.stdin.close,
            self._process.stdout.close,
            lambda: os.close(self._messages_fd),
            lambda: self._pipe.unlink(missing_ok=True),
        )
        for step in steps:
            with cleaning_up():
                step()

    def _kill(self) -> int:
        """Returns the exit code."""
        self.ended = True
        self._process.kill()
        try:
            return self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:  # it is stuck in the kernel, as on a volume that hangs
            return -signal.SIGKILL

    def _handle_message(self, line: str) -> None:
        message = protocol.decode(line)
        if isinstance(message, protocol.Imported):
            self.imported = "fork" in self.features
        if message:
            self.on_message(message)

    def _handle_end(self) -> None:
        self.on_message(protocol.Exited(self._kill()))
        self.on_message(protocol.Gone())


class _LineReader:
    def __init__(self, fd: int, on_line: Callable[[str], None], on_end: Callable[[], None]) -> None:
        self._fd = fd
        self._on_line = on_line
        self._on_end = on_end
        self._partial = b""
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self.read)

    def read(self) -> bool:
        try:
            chunk = os.read(self._fd, 2**16) if self._loop else None
        except BlockingIOError:
            return False
        if chunk == b"":
            self.stop()
            self._on_end()
        elif chunk:
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            if self._partial.count(b"\r") > 1 and len(self._partial) < _LONGEST_LINE_BYTES:  # a progress bar, redrawn
                lines.append(self._partial.rsplit(b"\r", 1)[-1])
                self._partial = b""
            # A long line is cut, never split: only its beginning says whether it quotes a request.
            self._partial = self._partial[:_LONGEST_LINE_BYTES]
            for line in lines:
                self._on_line(line[:_LONGEST_LINE_BYTES].decode(errors="replace"))
        return bool(chunk)

    def stop(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._fd)
            self._loop = None
