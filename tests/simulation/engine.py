"""A scripted vLLM, behind the fork server's interface. It speaks real HTTP, and dies in vLLM's own words."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

from tests.simulation.scenario import POISONS
from vllm_worker.engine import protocol

CONTEXT_BY_GPUS = {1: 40_816, 2: 131_072}
BROKEN_FEATURE = "pacing"
KV_BYTES = 2**34
_TRIAL_TOKEN_S = 0.01
_LATE_S = 45
_PHASE_LINES = ("Starting to load model", "Model loading took 7.5 GiB", "init engine (profile) took 1 s")
_ERRORS = {
    "bug": ("IndexError", "list index out of range"),
    "illegal access": ("RuntimeError", "CUDA error: an illegal memory access was encountered"),
    "ecc": ("RuntimeError", "CUDA error: uncorrectable ECC error encountered"),
    "oom": ("RuntimeError", "CUDA out of memory. Tried to allocate 896.00 MiB."),
    "feature raises": ("TypeError", "got an unexpected argument"),
    "two cards fail": ("AssertionError", "the ranks disagree"),
    "compile choice fails": ("KeyError", "no such graph"),
    "needs a cure": ("RuntimeError", "Assertion error (/deepgemm-src/csrc/apis/layout.hpp:60): Unknown"),
    "needs memory": ("RuntimeError", "CUDA out of memory. Tried to allocate 1.00 GiB."),
    "warm-up fails": ("RuntimeError", "[SymmDeviceMemory] Device does not support multicasting"),
    "bad setting": ("ValueError", "The moon is in the wrong phase"),
    "disk full": ("OSError", "[Errno 28] No space left on device"),
    "no gpu": ("RuntimeError", "No CUDA GPUs are available"),
}
_SIGNALS = {"killed": -9, "ended by the worker": -9, "feature segfaults": -11}
_FAULTS_OF_THE_SETUP = ("feature raises", "feature segfaults", "bad setting", "no gpu", "always hangs")


class ForkServer:
    schema = None
    imported = True
    pid = 0

    def __init__(self, host, cured):
        self.host = host
        self.environ = cured
        self.ended = False
        self.engine = None

    def listen(self): ...

    def drain_output(self): ...

    def fork(self, spec_path):
        self.engine = Engine(self, protocol.Spec.read(spec_path))
        self.host.engines.append(self.engine)

    def kill_engine(self, pid):
        self.engine.was_killed_while_well = self.engine.state == "serving" and not self.host.is_leaving
        if self.host.faults.clean_up_raises:
            raise OSError(24, "Too many open files")
        self.engine.die("ended by the worker")

    def close(self):
        self.ended = True
        if self.engine:
            self.engine.die("ended by the worker")


@dataclass
class Death:
    how: str
    culprit: str | None  # the id of the job that caused it
    victims: list[str]


class Engine:
    def __init__(self, server, spec):
        self.server = server
        self.host = server.host
        self.loop = asyncio.get_running_loop()
        self.features = tuple(spec.features)
        self.flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in spec.arguments)
        self.gpus = int(self.flags.get("tensor-parallel-size", 1))
        self.state = "starting"  # then "serving", perhaps "stuck" or "stopped", and "dead"
        self.ready_s = None
        self.death = None
        self.was_killed_while_well = False
        self.steps = 0
        self.connections = []
        server.on_message(protocol.Forked(1))
        self.loop.call_later(0.2, self._start, 0)

    def _start(self, phase):
        if self.state != "starting":
            return
        faults = [fault for fault in self.host.faults.start if self._is_open_to(fault)]
        due = [fault for fault in faults if phase == (0 if fault in _FAULTS_OF_THE_SETUP else 2) and fault != "slow"]
        if self.loop.time() < self.host.disk_is_full_until_s:
            return self.die("disk full")
        if due:
            return None if due[0] == "always hangs" else self.die(due[0])
        if phase < len(_PHASE_LINES):
            self.server.on_output(_PHASE_LINES[phase])
            self.host.is_reading = "slow" in faults and phase == 0 and len(self.host.engines) == 1
            self.loop.call_later(450 if self.host.is_reading else 0.2, self._start, phase + 1)
            return

        self.state = "serving"
        self.ready_s = self.loop.time()
        self.loop.listeners[self.flags["uds"]] = self._accept
        context = CONTEXT_BY_GPUS[self.gpus]
        facts = protocol.Facts(context, 256, 4 * context, True, ("generate",), KV_BYTES, self.features)
        self.server.on_message(facts)

    def _is_open_to(self, fault):
        return {
            "feature raises": BROKEN_FEATURE in self.features,
            "feature segfaults": BROKEN_FEATURE in self.features,
            "two cards fail": self.gpus == 2,
            "compile choice fails": "compilation-config" in self.flags,
            "needs a cure": "VLLM_USE_DEEP_GEMM" not in self.server.environ,
            "needs memory": "max-num-seqs" not in self.flags,
        }.get(fault, True)

    def _accept(self):
        if self.loop.time() < self.host.lacks_descriptors_until_s:
            raise OSError(24, "Too many open files")
        self.connections.append(Connection(self))
        return self.connections[-1]

    def suffer(self, how, culprit=None):
        if self.state == "starting" and how == "killed":
            self.die(how)
        elif self.state != "serving" or (how == "feature raises" and BROKEN_FEATURE not in self.features):
            return
        elif how in ("hang", "stuck", "stopped"):
            self.state = "stopped" if how == "stopped" else "stuck"
            self._note_death(how, culprit)
        else:
            self.die(how, culprit)

    def die(self, how, culprit=None):
        if self.state == "dead":
            return
        self.state = "dead"
        self._note_death(how, culprit)
        socket_end = self.host.faults.socket_end
        if socket_end != "never":  # otherwise another process holds them, and even new connections are accepted
            self.loop.call_later(_LATE_S if socket_end == "late" else 0, self._close_sockets, socket_end)
        self.loop.call_later(self.host.chance.choice((0, 0.001, 0.1)), self._report, how)

    def _note_death(self, how, culprit):
        if self.death is None and how != "ended by the worker":
            victims = [connection.job_id for connection in self.connections if connection.job_id]
            self.death = Death(how, culprit, victims)

    def _close_sockets(self, how):
        self.loop.listeners.pop(self.flags["uds"], None)
        for connection in self.connections:
            if connection.transport and how == "reset":
                connection.transport.abort()
            elif connection.transport:
                connection.transport.close()

    def _report(self, how):
        if how in _ERRORS:
            kind, message = _ERRORS[how]
            error = {"chain": [{"types": [kind], "message": message}], "functions": [], "package": "vllm"}
            if how in ("feature raises", "disk full"):
                error |= {"features": [BROKEN_FEATURE], "package": "vllm_worker"}
            self.server.on_message(protocol.Raised(error))
        self.server.on_message(protocol.Exited(_SIGNALS.get(how, 1)))
        self.server.on_message(protocol.Gone())


class Connection(asyncio.Protocol):
    def __init__(self, engine):
        self.engine = engine
        self.transport = None
        self.job_id = None
        self._unread = b""

    def connection_made(self, transport):
        self.transport = transport
        if self.engine.state == "dead" and self.engine.host.faults.socket_end in ("at once", "reset"):
            transport.abort()

    def connection_lost(self, error):
        self.transport = None
        self.job_id = None

    def data_received(self, data):
        self._unread += data
        head, is_whole, rest = self._unread.partition(b"\r\n\r\n")
        if not is_whole:
            return
        first, *lines = head.decode().lower().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        if len(rest) >= int(headers.get("content-length", 0)):
            self._unread = b""
            self._handle(first.split()[1], headers, rest)

    def _handle(self, route, headers, content):
        if self.engine.state in ("stopped", "dead"):
            return
        if route == "/metrics":
            return self._answer(f"vllm:generation_tokens_total {self.engine.steps}", "text/plain")
        if route != "/v1/completions":
            return self._answer("{}")

        envelope_bytes = int(headers.get(protocol.ENVELOPE_HEADER, 0))
        body = json.loads(content[envelope_bytes:])
        self._stream = body.get("stream")
        self._has_tape = envelope_bytes > 0
        self._token_ids = []
        self.job_id = headers.get("x-request-id")
        self._kind, self._tokens, self._token_s = "trial", 1, _TRIAL_TOKEN_S
        if self.job_id:
            self._kind, tokens, token_s, _ = body["prompt"].split("|")
            self._tokens, self._token_s = int(tokens), float(token_s)
            self.engine.host.note_run(self.job_id)
        if self._stream:
            self._write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        if self._has_tape:
            for _, _, (token_id,), *_ in json.loads(content[:envelope_bytes])[protocol.TAPE]:
                self._emit(token_id, is_new=False)
        self._go_on()

    def _go_on(self):
        if len(self._token_ids) < self._tokens:
            self.engine.loop.call_later(self._token_s, self._step)
            return
        self.job_id = None
        usage = {"prompt_tokens": 1, "completion_tokens": self._tokens, "total_tokens": self._tokens + 1}
        if self._stream:
            self._chunk("data: [DONE]\n\n")
            self._chunk("")
        else:
            choice = {"index": 0, "text": "".join(f"{each} " for each in self._token_ids), "finish_reason": "length"}
            self._answer(json.dumps({"id": "reply", "choices": [choice], "usage": usage}))

    def _step(self):
        """A token is its position and the engine's number, so a rerun would say something else."""
        engine = self.engine
        if self.transport is None or engine.state != "serving":
            return
        is_last = len(self._token_ids) == self._tokens - 1
        if engine.host.is_sick and self.job_id:
            return engine.suffer("illegal access")
        if is_last and self._kind in POISONS:
            return engine.suffer(self._kind, self.job_id)
        if is_last and self._kind == "large" and "max-num-seqs" not in engine.flags:
            return engine.suffer("oom", self.job_id)
        engine.steps += 1
        self._emit(1000 * len(self._token_ids) + len(engine.host.engines), is_new=True)
        self._go_on()

    def _emit(self, token_id, *, is_new):
        self._token_ids.append(token_id)
        if not self._stream:
            return
        text = ""
        if self._has_tape and is_new:
            news = {protocol.TAPE: [[0, 0, [token_id], None, None]], protocol.PROMPT_TOKENS: 1}
            text = f"event: {protocol.TAPE}\ndata: {json.dumps(news)}\n\n"
        finish_reason = "length" if len(self._token_ids) == self._tokens else None
        choice = {"index": 0, "text": f"{token_id} ", "finish_reason": finish_reason}
        event = {"id": f"reply-{len(self.engine.host.engines)}", "choices": [choice]}
        self._chunk(f"{text}data: {json.dumps(event)}\n\n")

    def _answer(self, text, content_type="application/json"):
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nContent-Length: {len(text)}\r\n\r\n"
        self._write((head + text).encode())

    def _chunk(self, text):
        self._write(f"{len(text):x}\r\n{text}\r\n".encode())

    def _write(self, content):
        if self.transport and not self.transport.is_closing():
            with contextlib.suppress(BrokenPipeError):
                self.transport.write(content)
