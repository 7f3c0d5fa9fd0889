"""Plain HTTP, for load-balancing endpoints and Pods."""

import asyncio
import hmac
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from aiohttp import web

from vllm_worker.failures import Code, Failure
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import Call, Headers, Opened, printable, read_request
from vllm_worker.jobs.job import Job
from vllm_worker.jobs.limits import too_large
from vllm_worker.jobs.output import error_event
from vllm_worker.jobs.running import stopping
from vllm_worker.logs import log
from vllm_worker.serving.caller import Caller, cors_response, is_preflight, passing
from vllm_worker.serving.metrics import Metrics
from vllm_worker.serving.responses import broken_encoding, error_response, json_response, parse_body
from vllm_worker.serving.worker import Worker
from vllm_worker.supervision.supervisor import State

_SMALL_BODY_BYTES = 2**18  # always let in, so that a few large uploads cannot shut out the usual request
_UPLOADS_AT_ONCE = 4  # of the largest size
_BODIES_HELD = 16


@dataclass
class Place:
    body_bytes: int = 0
    is_uploading: bool = True


class Admission:
    def __init__(self, largest_body_bytes: int) -> None:
        self._largest_body_bytes = largest_body_bytes
        self._places: dict[int, Place] = {}

    @contextmanager
    def place(self) -> Iterator[Place]:
        place = Place()
        self._places[id(place)] = place
        try:
            yield place
        finally:
            del self._places[id(place)]

    def enqueue(self, place: Place, most_requests: int) -> None:
        if len([other for other in self._places.values() if not other.is_uploading]) >= most_requests:
            raise _busy(f"The worker holds {most_requests} requests.", "raise MAX_QUEUED_REQUESTS")
        place.is_uploading = False

    def grow(self, place: Place, more_bytes: int) -> None:
        place.body_bytes += more_bytes
        if place.body_bytes <= _SMALL_BODY_BYTES:
            return
        uploading_bytes = sum(other.body_bytes for other in self._places.values() if other.is_uploading)
        held_bytes = sum(other.body_bytes for other in self._places.values())
        if max(uploading_bytes / _UPLOADS_AT_ONCE, held_bytes / _BODIES_HELD) > self._largest_body_bytes:
            raise _busy("The worker holds too many large requests.", "raise MAX_REQUEST_BYTES")


def _busy(message: str, setting: str) -> Failure:
    return Failure(Code.WORKER_BUSY, message, f"Retry. If it recurs, add workers or {setting}.")


# A broken deployment counts as healthy: unrouted, its callers would never learn what is wrong.
_PING_STATUS = {State.STARTING: 204, State.READY: 200, State.REFUSING: 200}
_SEQUENCES_UNTIL_KNOWN = 256
_JOB = web.RequestKey("job", Job)
_ID = web.RequestKey("request_id", str)


class HttpServer:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._settings = worker.settings
        self._front_end = worker.front_end
        self._keys = [key.encode(errors="replace") for key in worker.settings.api_keys]
        self._requests: set[asyncio.Task[Any]] = set()
        self._metrics = Metrics(worker, lambda: len(self._requests))
        self._admission = Admission(self._settings.max_request_bytes)
        if self._settings.max_concurrency:  # unset, vLLM's own queue does better
            worker.runner.slots = asyncio.Semaphore(self._settings.max_concurrency)

    async def run(self, host: str, port: int) -> int | None:
        health_port = self._settings.port_health
        try:
            await self._listen(host, port, only_health=False)
            if health_port not in (None, port):
                await self._listen(host, health_port or port, only_health=True)
        except OSError as error:
            log.error("Cannot listen on %s: %s. Set PORT or PORT_HEALTH to a free port.", host, error.strerror)
            return 1
        log.info("Listening on http://%s:%d%s.", host, port, "" if self._keys else ", with no API_KEY")
        await self._worker.ending.wait()
        await self._worker.drain(self._requests)
        return None

    async def _listen(self, host: str, port: int, *, only_health: bool) -> None:
        app = web.Application(client_max_size=self._settings.max_request_bytes)
        app.on_response_prepare.append(self._add_headers)
        # RunPod has polled /ping whatever it was told.
        for path in {"/ping", f"{self._front_end.root_path}/ping", self._settings.health_check_path}:
            app.add_routes([web.get(path, self._ping), web.post(path, self._ping)])
        if not only_health:
            app.router.add_route("*", "/{route:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)  # a disconnect then aborts the work
        await runner.setup()
        await web.TCPSite(runner, host, port, backlog=1024).start()

    async def _ping(self, request: web.Request) -> web.Response:
        status = _PING_STATUS.get(self._worker.supervisor.state, 503)
        return web.Response(status=503 if self._worker.ending.is_set() else status)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        request_id = request[_ID] = printable(request.headers.get("X-Request-Id") or uuid.uuid4().hex)
        path = self._front_end.without_root(request.path)
        try:
            if is_preflight(request):  # a browser sends no key with it
                return await self._preflight(request_id, path, request)
            self._check_key(request)
            opened = routes.opened_route(path, self._front_end, over_http=True)
            if not opened and routes.allowed_route(path, request.method) == routes.METRICS:
                text = await self._metrics.with_vllms()
                return web.Response(body=text.encode(), headers={"Content-Type": "text/plain; version=0.0.4"})
            with self._admission.place() as place:
                call = await self._read_call(request, opened or path, place, is_opened=bool(opened))
                self._admission.enqueue(place, self._most_requests())
                # A task of its own: aiohttp's lasts as long as the connection, which a drain must not wait for.
                answering = asyncio.create_task(self._answer(request_id, call, request))
                self._requests.add(answering)
                answering.add_done_callback(self._requests.discard)
                return await answering
        except Failure as refusal:
            self._worker.runner.record(request_id, refusal.code, refusal.loggable_reason)
            return error_response(refusal.to_dict())

    async def _preflight(self, request_id: str, path: str, request: web.Request) -> web.StreamResponse:
        route = routes.usual_route(path) or routes.opened_route(path, self._front_end, over_http=True)
        if not (route and self._front_end.has_middleware and self._worker.supervisor.state is State.READY):
            return await cors_response(request, self._front_end)
        call = Call(route, None, headers=self._passing_headers(request), opened=Opened("OPTIONS"))
        return await self._answer(request_id, call, request)

    def _most_requests(self) -> int:
        engine = self._worker.supervisor.engine
        running = self._settings.max_concurrency or (engine.facts.max_num_seqs if engine else _SEQUENCES_UNTIL_KNOWN)
        return running + self._settings.max_queued_requests

    def _check_key(self, request: web.Request) -> None:
        if self._keys and not self._headers_with_the_key(request):
            fix = "Send the endpoint's API_KEY as a bearer token or as x-api-key."
            raise Failure(Code.INVALID_REQUEST, "The API key is missing or wrong.", fix, http_status=401)

    def _headers_with_the_key(self, request: web.Request) -> list[str]:
        offered = {"x-api-key": request.headers.get("x-api-key", "")}
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            offered["authorization"] = bearer.strip()
        return [
            name
            for name, text in offered.items()
            if any(hmac.compare_digest(text.encode(errors="replace"), key) for key in self._keys)
        ]

    def _passing_headers(self, request: web.Request) -> Headers:
        return passing(request.headers.items(), withheld=self._headers_with_the_key(request))

    async def _read_call(self, request: web.Request, path: str, place: Place, *, is_opened: bool) -> Call:
        if self._worker.ending.is_set():
            raise self._worker.supervisor.failure or stopping()
        content = await self._read_body(request, place)
        headers = self._passing_headers(request)
        if not is_opened:
            body = parse_body(content, request, self._settings.max_request_bytes) if request.method == "POST" else None
            return replace(read_request(path, body), headers=headers)

        is_object = content.lstrip().startswith(b"{")
        body = parse_body(content, request, self._settings.max_request_bytes) if is_object else None
        opened = Opened(request.method, request.rel_url.raw_query_string, None if is_object else content)
        return Call(path, body, headers=headers, opened=opened)

    async def _read_body(self, request: web.Request, place: Place) -> bytes:
        stall_s = self._settings.client_stall_timeout
        chunks: list[bytes] = []
        try:
            while max(request.content_length or 0, place.body_bytes) <= self._settings.max_request_bytes:
                async with asyncio.timeout(stall_s):  # wait_for would lose a disconnect that comes with the last byte
                    chunk = await request.content.readany()
                if not chunk:
                    return b"".join(chunks)
                self._admission.grow(place, len(chunk))
                chunks.append(chunk)
        except TimeoutError:
            message = f"The request's body stood still for {stall_s:g} s."
            raise Failure(Code.REQUEST_TIMEOUT, message, "Retry.", http_status=408) from None
        except web.RequestPayloadError:
            raise broken_encoding() from None
        raise too_large(self._settings)

    async def _answer(self, request_id: str, call: Call, request: web.Request) -> web.StreamResponse:
        """Sends all of the answer itself, so that a drain covers it."""
        caller = Caller(request, self._settings.client_stall_timeout)
        job = request[_JOB] = Job(id=request_id, call=call, send=caller.send_events, pass_on=caller.pass_on)
        try:
            with caller.kept_alive(self._front_end.keep_alive_s if call.stream else 0):
                reply = await self._worker.runner.answer(job)
            if caller.response is None:
                await caller.send_whole(web.Response(text=reply) if isinstance(reply, str) else json_response(reply))
        except Failure as failure:
            if caller.response is None:
                await caller.send_whole(error_response(failure.to_dict()))
            elif caller.response.content_type == "text/event-stream":
                await caller.send_events([error_event(call.route, failure)])
            else:
                caller.hang_up()
        return await caller.end()

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """vLLM's come first. Where it gave none, as for the worker's own errors, those of CORS are added."""
        theirs = passing(request[_JOB].reply_headers, withheld=["content-type"]) if _JOB in request else []
        if not theirs and "Origin" in request.headers and not is_preflight(request):
            theirs = passing((await cors_response(request, self._front_end)).headers.items())
        for name, _ in theirs:
            response.headers.popall(name, None)
        response.headers.extend(theirs)
        if _ID in request:
            response.headers.setdefault("X-Request-Id", request[_ID])
