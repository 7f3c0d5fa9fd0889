"""RunPod's platform on loopback, for local runs, tests and benchmarks."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from vllm_worker.failures import Code, Failure, invalid_request
from vllm_worker.serving.request_bodies import read_object
from vllm_worker.serving.responses import error_response, event_stream, json_response

WORKER_ID = "local-worker"
_RETENTION_S = 1800
_UNCLAIMED_S = 40  # as RunPod: a job that no heartbeat names is sent out once more


class Signal:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._event.wait()


@dataclass(eq=False)
class QueuedJob:
    input: Any
    timeout_s: float
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: str = "IN_QUEUE"
    outcome: dict[str, Any] = field(default_factory=dict)  # output or error
    unread: list[Any] = field(default_factory=list)
    retries: int = 0
    queued_s: float = field(default_factory=time.monotonic)
    taken_s: float = 0
    seen_s: float = 0  # last heard of
    changed: Signal = field(default_factory=Signal)

    @property
    def ended(self) -> bool:
        return self.status not in ("IN_QUEUE", "IN_PROGRESS")

    def read(self) -> list[Any]:
        chunks = self.unread
        self.unread = []
        return chunks

    def describe(self) -> dict[str, Any]:
        times = {"delayTime": self.taken_s - self.queued_s, "executionTime": self.seen_s - self.taken_s}
        milliseconds = {name: round(1000 * seconds) for name, seconds in times.items() if self.taken_s}
        worker = {"workerId": WORKER_ID} if self.taken_s else {}
        return {"id": self.id, "status": self.status} | milliseconds | worker | self.outcome


class Board:
    def __init__(self) -> None:
        self.jobs: dict[str, QueuedJob] = {}
        self.queue: deque[QueuedJob] = deque()
        self.to_stop: list[str] = []
        self.queued = Signal()
        self.stopped = Signal()
        self.retried = 0
        self.worker_seen = False

    def submit(self, job_input: Any, timeout_s: float = 600) -> QueuedJob:
        try:
            orjson.dumps([{"input": job_input}])  # or it would take a whole batch down with it
        except TypeError:
            raise invalid_request("The input is nested too deeply.", "Flatten it.") from None
        job = QueuedJob(job_input, timeout_s)
        self.jobs[job.id] = job
        self.enqueue(job)
        return job

    def enqueue(self, job: QueuedJob) -> None:
        job.status = "IN_QUEUE"
        job.outcome = {}
        job.unread = []
        job.taken_s = 0
        self.queue.append(job)
        self.queued.notify()

    def take(self, count: int) -> list[QueuedJob]:
        jobs = [self.queue.popleft() for _ in range(min(count, len(self.queue)))]
        for job in jobs:
            job.status = "IN_PROGRESS"
            job.taken_s = job.seen_s = time.monotonic()
        return jobs

    def end(self, job: QueuedJob, status: str, outcome: dict[str, Any] | None = None) -> None:
        if job.ended:
            return
        if job.status == "IN_QUEUE":
            self.queue.remove(job)
        elif status in ("CANCELLED", "TIMED_OUT"):
            self.to_stop.append(job.id)
            self.stopped.notify()
        job.status = status
        job.outcome = outcome or {}
        job.seen_s = time.monotonic()
        job.changed.notify()

    def sweep(self) -> None:
        now = time.monotonic()
        for job in list(self.jobs.values()):
            if job.ended and now - job.seen_s > _RETENTION_S:
                del self.jobs[job.id]
            elif job.status == "IN_PROGRESS" and now - job.taken_s > job.timeout_s:
                self.end(job, "TIMED_OUT", {"error": "executionTimeout exceeded"})
            elif job.status == "IN_PROGRESS" and now - job.seen_s > _UNCLAIMED_S:
                job.retries += 1
                if job.retries > 1:
                    self.end(job, "FAILED", {"error": "job timed out after 1 retries"})
                else:
                    self.enqueue(job)

    def health(self) -> dict[str, Any]:
        counts = Counter(job.status for job in self.jobs.values())
        names = {"completed": "COMPLETED", "failed": "FAILED", "inProgress": "IN_PROGRESS", "inQueue": "IN_QUEUE"}
        running = int(counts["IN_PROGRESS"] > 0)
        return {
            "jobs": {name: counts[status] for name, status in names.items()} | {"retried": self.retried},
            "workers": {
                "initializing": int(not self.worker_seen),
                "idle": self.worker_seen - running,
                "running": running,
            },
        }


_RUNSYNC_WAIT_MS = 90_000
_STREAM_WAIT_S = 1


class ClientApi:
    def __init__(self, board: Board) -> None:
        self._board = board

    def routes(self) -> list[web.RouteDef]:
        """Each is served at the root, and under /v2/ENDPOINT as RunPod's own client builds them."""
        handlers = (
            ("POST", "/run", self._run),
            ("POST", "/runsync", self._runsync),
            ("*", "/status/{job}", self._status),
            ("*", "/status-sync/{job}", self._status),
            ("*", "/stream/{job}", self._stream),
            ("POST", "/cancel/{job}", self._cancel),
            ("POST", "/retry/{job}", self._retry),
            ("POST", "/purge-queue", self._purge),
            ("GET", "/health", self._health),
            ("*", "/openai/{route:.+}", self._gateway),
            ("*", "/{route:v1/.+}", self._gateway),
        )
        return [
            web.route(verb, prefix + path, call) for prefix in ("", "/v2/{endpoint}") for verb, path, call in handlers
        ]

    async def _submit(self, request: web.Request) -> QueuedJob:
        body = await read_object(request)
        if "input" not in body:
            raise invalid_request("The body has no input.", 'Send {"input": {...}}.')
        policy = body.get("policy")
        timeout_ms = policy.get("executionTimeout") if isinstance(policy, dict) else None
        return self._board.submit(body["input"], timeout_ms / 1000 if isinstance(timeout_ms, int | float) else 600)

    def _job(self, request: web.Request) -> QueuedJob:
        job = self._board.jobs.get(request.match_info["job"])
        if job:
            return job
        raise Failure(Code.INVALID_REQUEST, "There is no such job.", "Check the job's id.", http_status=404)

    async def _run(self, request: web.Request) -> web.Response:
        return json_response((await self._submit(request)).describe())

    async def _runsync(self, request: web.Request) -> web.Response:
        job = await self._submit(request)
        wait = request.query.get("wait", "")
        await job.changed.until(lambda: job.ended, (int(wait) if wait.isdecimal() else _RUNSYNC_WAIT_MS) / 1000)
        return json_response(job.describe())

    async def _status(self, request: web.Request) -> web.Response:
        return json_response(self._job(request).describe())

    async def _stream(self, request: web.Request) -> web.Response:
        job = self._job(request)
        await job.changed.until(lambda: job.unread or job.ended, _STREAM_WAIT_S)
        return json_response({"status": job.status, "stream": [{"output": chunk} for chunk in job.read()]})

    async def _cancel(self, request: web.Request) -> web.Response:
        job = self._job(request)
        self._board.end(job, "CANCELLED")
        return json_response({"id": job.id, "status": job.status})

    async def _retry(self, request: web.Request) -> web.Response:
        job = self._job(request)
        if job.status not in ("FAILED", "TIMED_OUT"):
            raise invalid_request(f"The job is {job.status}.", "Only a job that failed or timed out can be retried.")
        self._board.retried += 1
        self._board.enqueue(job)
        return json_response(job.describe())

    async def _purge(self, request: web.Request) -> web.Response:
        queued = list(self._board.queue)
        for job in queued:
            self._board.end(job, "CANCELLED")
        return json_response({"removed": len(queued), "status": "completed"})

    async def _health(self, request: web.Request) -> web.Response:
        return json_response(self._board.health())

    async def _gateway(self, request: web.Request) -> web.StreamResponse:
        body = await read_object(request) if request.method == "POST" else {}
        job = self._board.submit({"openai_route": "/" + request.match_info["route"], "openai_input": body})
        try:
            return await _relay(job, request)
        finally:
            self._board.end(job, "CANCELLED")  # if the caller has hung up


async def _relay(job: QueuedJob, request: web.Request) -> web.StreamResponse:
    await job.changed.until(lambda: job.unread or job.ended, None)
    if not job.unread or not _opens_a_stream(job.unread[0]):
        await job.changed.until(lambda: job.ended, None)
        if job.status != "COMPLETED":
            return error_response(_error(job))
        reply = job.outcome["output"][0]
        return web.Response(text=reply) if isinstance(reply, str) else json_response(reply)
    response = event_stream()
    await response.prepare(request)
    while job.unread or not job.ended:
        await job.changed.until(lambda: job.unread or job.ended, None)
        await response.write(b"".join(map(_as_events, job.read())))
    return response


def _opens_a_stream(chunk: Any) -> bool:
    """A stream that fails before its first token gets a status code instead."""
    return isinstance(chunk, str | list) and not _as_events(chunk).startswith((b'data: {"error"', b"event: error"))


def _as_events(chunk: str | list[Any]) -> bytes:
    return (
        chunk.encode() if isinstance(chunk, str) else b"".join(b"data: %s\n\n" % orjson.dumps(item) for item in chunk)
    )


def _error(job: QueuedJob) -> dict[str, Any]:
    text = job.outcome.get("error", job.status)
    try:
        return dict(orjson.loads(text))
    except (ValueError, TypeError):  # the platform's own, not the worker's
        code = Code.REQUEST_TIMEOUT if job.status == "TIMED_OUT" else Code.INTERNAL_ERROR
        return Failure(code, f"The job ended: {text}.", "Retry.").to_dict()


_LONG_POLL_S = 30
_MAX_CHUNK_BYTES = 1_000_000
_MAX_RESULT_BYTES = 20_000_000


def worker_environment(base_url: str) -> dict[str, str]:
    """What RunPod injects into a worker."""
    return {
        "RUNPOD_POD_ID": WORKER_ID,
        "RUNPOD_ENDPOINT_ID": "local",
        "RUNPOD_AI_API_KEY": "local-worker-key",
        "RUNPOD_WEBHOOK_GET_JOB": f"{base_url}/worker/job-take/$ID?gpu=local",
        "RUNPOD_WEBHOOK_POST_STREAM": f"{base_url}/worker/job-stream/$RUNPOD_POD_ID/$ID?gpu=local",
        "RUNPOD_WEBHOOK_POST_OUTPUT": f"{base_url}/worker/job-done/$RUNPOD_POD_ID/$ID?gpu=local",
        "RUNPOD_WEBHOOK_PING": f"{base_url}/worker/ping/$RUNPOD_POD_ID?gpu=local",
        "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
        "RUNPOD_SKIP_GPU_CHECK": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


class WorkerApi:
    def __init__(self, board: Board) -> None:
        self._board = board

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/worker/job-take/{worker}", self._take),
            web.get("/worker/job-take-batch/{worker}", self._take),
            web.get("/worker/job-stop/{worker}", self._stop),
            web.get("/worker/ping/{worker}", self._ping),
            web.post("/worker/job-stream/{worker}/{job}", self._stream),
            web.post("/worker/job-done/{worker}/{job}", self._done),
        ]

    async def _take(self, request: web.Request) -> web.Response:
        board = self._board
        batch_size = request.query.get("batch_size")
        board.worker_seen = True
        await board.queued.until(lambda: board.queue, _LONG_POLL_S)
        jobs = [{"id": job.id, "input": job.input} for job in board.take(int(batch_size or 1))]
        if not jobs:
            return web.Response(status=204)
        return json_response(jobs if batch_size else jobs[0])

    async def _stop(self, request: web.Request) -> web.Response:
        board = self._board
        await board.stopped.until(lambda: board.to_stop, _LONG_POLL_S)
        job_ids = board.to_stop
        board.to_stop = []
        return json_response({"jobsToStop": job_ids}) if job_ids else web.Response(status=204)

    async def _ping(self, request: web.Request) -> web.Response:
        for job_id in request.query.get("job_id", "").split(","):
            self._running(job_id)
        return json_response({})

    async def _stream(self, request: web.Request) -> web.Response:
        content = await request.read()
        if len(content) > _MAX_CHUNK_BYTES:
            raise web.HTTPBadRequest
        job = self._running(request.match_info["job"])
        if job:
            job.unread.append(orjson.loads(content)["output"])
            job.changed.notify()
        return json_response({})

    async def _done(self, request: web.Request) -> web.Response:
        content = await request.read()
        if len(content) > _MAX_RESULT_BYTES:
            raise web.HTTPBadRequest
        body = orjson.loads(content)
        job = self._running(request.match_info["job"])
        if job:
            outcome = {key: body[key] for key in ("output", "error") if key in body}
            self._board.end(job, "FAILED" if "error" in body else "COMPLETED", outcome)
        return json_response({})

    def _running(self, job_id: str) -> QueuedJob | None:
        job = self._board.jobs.get(job_id)
        if job is None or job.status != "IN_PROGRESS":
            return None
        job.seen_s = time.monotonic()
        return job


_MAX_BODY_BYTES = 21_000_000


@dataclass(frozen=True)
class LocalEndpoint:
    url: str
    board: Board


@asynccontextmanager
async def local_endpoint(port: int = 0, middlewares: Iterable[Middleware] = ()) -> AsyncIterator[LocalEndpoint]:
    """Binds loopback only, as it checks no key. Tests and benchmarks add delays and faults through `middlewares`."""
    board = Board()
    app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[*middlewares, _report_failures])
    app.add_routes([*WorkerApi(board).routes(), *ClientApi(board).routes()])
    # A heartbeat names every job in its URL.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2, max_line_size=2**17)
    await runner.setup()
    sweeping = asyncio.create_task(_sweep(board))
    try:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
        yield LocalEndpoint(f"http://127.0.0.1:{runner.addresses[0][1]}", board)
    finally:
        sweeping.cancel()
        await runner.cleanup()


@web.middleware
async def _report_failures(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Failure as failure:
        return error_response(failure.to_dict())


async def _sweep(board: Board) -> None:
    while True:
        await asyncio.sleep(0.5)
        board.sweep()
