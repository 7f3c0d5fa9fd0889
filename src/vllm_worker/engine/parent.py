"""The worker's end of the process that starts engines (inside/parent.py)."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from vllm_worker.config.schema import Schema
from vllm_worker.engine import protocol
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.failures import Failure
from vllm_worker.logs import log

_LONGEST_LINE_BYTES = 2**16


class ForkServer:
    """Starts at once, with no event loop, so that vLLM's imports run beside everything else."""

    def __init__(self, installation: Installation, schema: Schema | None, environ: Mapping[str, str]) -> None:
        self._messages_fd, messages_write_fd = os.pipe()
        self._process = subprocess.Popen(
            installation.command("forkserver", str(messages_write_fd)),
            env=engine_environment(environ, schema),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[messages_write_fd],
            start_new_session=True,  # Ctrl-C is for the worker, which first finishes its jobs
        )
        os.close(messages_write_fd)
        self.on_message: Callable[[protocol.Message], None] = lambda message: None
        self.on_output: Callable[[str], None] = lambda line: None
        self.imported = False
        self.ended = False
        self._readers: list[_LineReader] = []

    @property
    def pid(self) -> int:
        return self._process.pid

    def listen(self) -> None:
        if not self._readers:
            assert self._process.stdout
            self._readers = [
                _LineReader(self._process.stdout.fileno(), lambda line: self.on_output(line), lambda: None),
                _LineReader(self._messages_fd, self._handle_message, self._handle_end),
            ]

    def drain_output(self) -> None:
        """Output and messages come through two pipes, and a diagnosis needs the last words."""
        while self._readers and self._readers[0].read():
            pass

    def fork(self, spec_path: Path) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # its end is reported as a message
            os.write(self._process.stdin.fileno(), bytes(spec_path) + b"\n")

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        """The engine's processes die with it."""
        if self._process.stdin is None or self._process.stdin.closed:
            return
        self.ended = True
        self._process.kill()
        self._process.wait()
        for reader in self._readers:
            reader.stop()
        assert self._process.stdout
        self._process.stdin.close()
        self._process.stdout.close()
        os.close(self._messages_fd)

    def _handle_message(self, line: str) -> None:
        message = protocol.decode(line)
        if isinstance(message, protocol.Imported):
            self.imported = True
        self.on_message(message)

    def _handle_end(self) -> None:
        self.ended = True
        self._process.kill()
        self.on_message(protocol.Exited(self._process.wait()))
        self.on_message(protocol.Gone())


class _LineReader:
    def __init__(self, fd: int, on_line: Callable[[str], None], on_end: Callable[[], None]) -> None:
        self._fd, self._on_line, self._on_end = fd, on_line, on_end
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


class HeadStart:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.began_s = time.monotonic()
        self._environ = environ
        self._server: ForkServer | None = None
        self.schema: Schema | None = None
        with contextlib.suppress(Failure):  # raised again later, when it can be reported to callers
            self.schema = self.installation().stored_schema()
            if self.schema:
                self.fork_server()

    def installation(self) -> Installation:
        return Installation.find(self._environ)

    def describe(self) -> Schema:
        log.info("Reading the flags of the installed vLLM, once. vllm-worker install-engine does this ahead of time.")
        self.schema = self.installation().describe()
        return self.schema

    def fork_server(self) -> ForkServer:
        """The running one, or a new one if that has died."""
        if self._server is None or self._server.ended:
            self.close()
            self._server = ForkServer(self.installation(), self.schema, self._environ)
        return self._server

    def close(self) -> None:
        if self._server:
            self._server.close()
