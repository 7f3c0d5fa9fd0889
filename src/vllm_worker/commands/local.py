"""`vllm-worker local`."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from argparse import Namespace
from typing import Any

import httpx2
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TransferSpeedColumn,
)

from vllm_worker import lifetime
from vllm_worker.endpoint.samples import SAMPLES, TEXT, Sample, how_to_call
from vllm_worker.failures import Code, Failure
from vllm_worker.jobs import sse
from vllm_worker.local.endpoint import local_endpoint, worker_environment
from vllm_worker.logs import PROGRESS_VARIABLE

_NO_LIMIT_ON_A_START = {"RUNPOD_INIT_TIMEOUT": "86400"}
_PHASES = {
    "setup": "Setting vLLM up",
    "weights": "Loading the weights",
    "compile": "Compiling and warming up",
    "server": "Starting the server",
}
_STYLES = {"WARNING": "yellow", "ERROR": "red"}
_SPEAKERS = ("worker", "runpod")


class Terminal:
    """Reads the lines of LOG_FORMAT=json."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._progress: Progress | None = None
        self._is_downloading = False
        self._has_served = False
        self._show_phase("Checking the model and importing vLLM")

    def show(self, line: bytes) -> None:
        try:
            entry: dict[str, Any] = json.loads(line)
            level = entry["level"]
            message = entry["message"]
        except (ValueError, KeyError, TypeError):
            entry = {"source": "worker"}
            level = "ERROR"
            message = line.decode(errors="replace").rstrip()
        if "total_bytes" in entry:
            self._show_download(entry["repo"], entry["done_bytes"], entry["total_bytes"])
        elif "phase" in entry:
            self._show_phase(_PHASES.get(entry["phase"]))
        elif entry["source"] in _SPEAKERS and (self._has_served or "job" not in entry):
            if level == "ERROR":
                self.close()
            self._console.print(message, style=_STYLES.get(level))

    def now_serving(self) -> None:
        """The jobs before this were the command's own."""
        self._has_served = True

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
        self._progress = None
        self._is_downloading = False

    def _show_phase(self, text: str | None) -> None:
        self.close()
        if text:
            self._begin(text, SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn())

    def _show_download(self, repo: str, done_bytes: int, total_bytes: int) -> None:
        if not self._is_downloading:
            self.close()
            self._begin(repo, TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn())
            self._is_downloading = True
        assert self._progress
        self._progress.update(self._progress.task_ids[0], description=repo, completed=done_bytes, total=total_bytes)

    def _begin(self, text: str, *columns: Any) -> None:
        self._progress = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._progress.add_task(text, total=None)
        self._progress.start()


_QUESTION = "In one sentence, what is a serverless GPU?"
_LOG_CATCHES_UP_S = 0.1


def run(args: Namespace) -> int:
    try:
        return asyncio.run(
            _serve(args.port, demo=args.demo, is_brief=sys.stderr.isatty() and not vars(args).get("verbose"))
        )
    except OSError as error:
        message = f"Cannot listen on port {args.port}: {os.strerror(error.errno or 0)}."
        raise Failure(Code.INVALID_CONFIG, message, "Pass another --port (with make: make run PORT=8001).") from None


async def _serve(port: int, *, demo: bool, is_brief: bool) -> int:
    async with local_endpoint(port) as endpoint:
        print(f"Local endpoint at {endpoint.url}; starting the worker.", flush=True)
        brief = Terminal() if is_brief else None
        for_terminal = {"LOG_FORMAT": "json", PROGRESS_VARIABLE: "1"} if brief else {}
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "vllm_worker", "serve"),
            env=_NO_LIMIT_ON_A_START
            | os.environ
            | worker_environment(endpoint.url)
            | {"WORKER_MODE": "queue"}
            | for_terminal,
            limit=2**20,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lifetime.die_with_parent,
        )
        signals = iter([signal.SIGTERM])  # a second Ctrl-C does not wait for the jobs in hand
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: worker.send_signal(next(signals, signal.SIGKILL))
            )
        terminal = asyncio.Lock()  # so that no log line lands in the middle of the answer
        greeting = asyncio.create_task(_greet(endpoint.url, terminal, demo=demo))
        if brief:
            greeting.add_done_callback(lambda _: brief.now_serving())
        assert worker.stdout
        async for line in worker.stdout:
            async with terminal:
                if brief:
                    brief.show(line)
                else:
                    sys.stderr.buffer.write(line)
                    sys.stderr.flush()
        if brief:
            brief.close()
        exit_code = await worker.wait()
        greeting.cancel()
        return max(0, exit_code) if next(signals, None) is None else abs(exit_code)


async def _greet(url: str, terminal: asyncio.Lock, *, demo: bool) -> None:
    async with httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
        reply = (await client.get("/openai/v1/models")).json()
        error = reply.get("error")
        if error:
            print(f"\nEvery job will fail with {error['code']}: {error['message']}\nFix: {error['fix']}", flush=True)
            return
        sample, answer = await _first_served(client)
        await asyncio.sleep(_LOG_CATCHES_UP_S)
        async with terminal:
            if demo and sample is TEXT:
                with contextlib.suppress(TimeoutError):  # the worker may have died, and its log says why
                    await asyncio.wait_for(_stream_one_answer(client), 120)
            elif demo:
                print(f"\n{sample.route} answers with {answer}.")
            model = reply["data"][0]["id"]
            print(f"\nServing {model} at {url} until Ctrl-C. Try:\n\n{how_to_call(sample, url, model)}", flush=True)
        await asyncio.sleep(_LOG_CATCHES_UP_S)


async def _first_served(client: httpx2.AsyncClient) -> tuple[Sample, str]:
    for sample in SAMPLES:
        body = sample.body | ({"max_tokens": 1} if sample is TEXT else {})
        response = await client.post(f"/openai{sample.route}", json=body)
        if response.is_success:
            return sample, sample.answer(response.json())
    return TEXT, ""


async def _stream_one_answer(client: httpx2.AsyncClient) -> None:
    body = {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 80, "temperature": 0, "stream": True}
    print(f"\n> {_QUESTION}", flush=True)
    async with client.stream("POST", "/openai/v1/chat/completions", json=body) as response:
        if not response.is_success:
            print(json.loads(await response.aread())["error"]["message"])
            return
        parser = sse.Parser()
        async for chunk in response.aiter_bytes():
            pieces = (choice["delta"].get("content") or "" for event in parser.feed(chunk) for choice in event.choices)
            print(*pieces, sep="", end="", flush=True)
    print()
