"""Plain HTTP, for load-balancing endpoints and Pods."""

import asyncio
import uuid
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from aiohttp import web

from vllm_worker import clock
from vllm_worker.failures import Code, Failure
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import Call, Headers, Opened, printable, read_request
from vllm_worker.jobs.job import Job, Slot
from vllm_worker.jobs.limits import too_large
from vllm_worker.jobs.memory import Share
from vllm_worker.jobs.output import error_event
from vllm_worker.jobs.running import as_failure, stopping
from vllm_worker.logs import log
from vllm_worker.serving.caller import Caller, cors_response, is_preflight, passing
from vllm_worker.serving.connection import Connection, note_headers
from vllm_worker.serving.keys import check_key, headers_with_a_key, tenant_of
from vllm_worker.serving.metrics import Metrics
from vllm_worker.serving.request_bodies import broken_encoding, parse_body
from vllm_worker.serving.responses import error_response, json_response
from vllm_worker.serving.worker import Worker
from vllm_worker.supervision.supervisor import State
from vllm_worker.tasks import with_helper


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
        self._keys = worker.settings.api_keys
        self._servers: list[asyncio.Server] = []
        self._metrics = Metrics(worker, lambda: len(worker.jobs))
        self._slot: Slot = nullcontext  # with MAX_CONCURRENCY unset, vLLM's own queue does better
        if self._settings.max_concurrency:
            slots = asyncio.Semaphore(self._settings.max_concurrency)
            self._slot = lambda: slots

    async def run(self, port: int) -> int | None:
        host = self._settings.http_host
        health_port = self._settings.port_health
        try:
            await self._listen(host, port, only_health=False)
            if health_port not in (None, port):
                await self._listen(host, health_port or port, only_health=True)
        except OSError as error:
            log.error("Cannot listen on %s: %s. Set PORT or PORT_HEALTH to a free port.", host, error.strerror)
            return 1
        log.info(
            "Listening on http://%s:%d%s.",
            host,
            self._servers[0].sockets[0].getsockname()[1],
            "" if self._keys else ", with no API_KEY",
        )
        await self._worker.ending.wait()
        await self._worker.drain(self._worker.jobs)
        return None

    async def _listen(self, host: str, port: int, *, only_health: bool) -> None:
        app = web.Application(client_max_size=self._settings.max_request_bytes, middlewares=[note_headers])
        app.on_response_prepare.append(self._add_headers)
        # RunPod has polled /ping whatever it was told.
        for path in {"/ping", f"{self._front_end.root_path}/ping", self._settings.health_check_path}:
            app.add_routes([web.get(path, self._ping), web.post(path, self._ping)])
        if not only_health:
            app.router.add_route("*", "/{route:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True)  # a disconnect then aborts the work
        await runner.setup()
        assert runner.server
        connection = partial(Connection, runner.server, self._settings.client_stall_timeout)
        self._servers.append(await asyncio.get_running_loop().create_server(connection, host, port, backlog=1024))

    async def _ping(self, request: web.Request) -> web.Response:
        status = _PING_STATUS.get(self._worker.supervisor.state, 503)
        return web.Response(status=503 if self._worker.ending.is_set() else status)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        request_id = request[_ID] = printable(request.headers.get("X-Request-Id") or uuid.uuid4().hex)
        path = self._front_end.without_root(request.path)
        try:
            if is_preflight(request):  # a browser sends no key with it
                return await self._preflight(request_id, path, request)
            if self._worker.closed:
                raise replace(self._worker.closed)
            check_key(request.headers, self._keys)
            opened = routes.opened_route(path, self._front_end, over_http=True)
            if not opened and routes.allowed_route(path, request.method) == routes.METRICS:
                text = await self._metrics.with_vllms()
                return web.Response(body=text.encode(), headers={"Content-Type": "text/plain; version=0.0.4"})
            with self._worker.memory.share() as memory:
                call = await self._read_call(request, opened or path, memory, is_opened=bool(opened))
                if len(self._worker.jobs) >= self._max_requests():
                    raise _busy(f"The worker holds {self._max_requests()} requests.", "raise MAX_QUEUED_REQUESTS")
                # A task of its own: aiohttp's lasts as long as the connection, which a drain must not wait for.
                return await self._worker.begin_job(self._answer(request_id, call, request, memory))
        except Failure as refusal:
            self._worker.runner.record(request_id, refusal.code, refusal.loggable_reason)
            return error_response(refusal.to_dict())

    async def _preflight(self, request_id: str, path: str, request: web.Request) -> web.StreamResponse:
        route = routes.usual_route(path) or routes.opened_route(path, self._front_end, over_http=True)
        if not (route and self._front_end.has_middleware and self._worker.supervisor.state is State.READY):
            return await cors_response(request, self._front_end)
        call = Call(route, None, headers=self._passing_headers(request), opened=Opened("OPTIONS"))
        return await self._answer(request_id, call, request, Share())

    def _max_requests(self) -> int:
        engine = self._worker.supervisor.engine
        running = self._settings.max_concurrency or (engine.facts.max_num_seqs if engine else _SEQUENCES_UNTIL_KNOWN)
        return running + self._settings.max_queued_requests

    def _passing_headers(self, request: web.Request) -> Headers:
        return passing(request.headers.items(), withheld=headers_with_a_key(request.headers, self._keys))

    async def _read_call(self, request: web.Request, path: str, memory: Share, *, is_opened: bool) -> Call:
        if self._worker.ending.is_set():
            raise self._worker.supervisor.failure or stopping()
        content = await self._read_body(request, memory)
        headers = self._passing_headers(request)
        tenant = tenant_of(request.headers, self._keys)
        if not is_opened:
            body = parse_body(content, request, self._settings.max_request_bytes) if request.method == "POST" else None
            return replace(read_request(path, body), headers=headers, tenant=tenant)

        is_object = content.lstrip().startswith(b"{")
        body = parse_body(content, request, self._settings.max_request_bytes) if is_object else None
        opened = Opened(request.method, request.rel_url.raw_query_string, None if is_object else content)
        return Call(path, body, headers=headers, opened=opened, tenant=tenant)

    async def _read_body(self, request: web.Request, memory: Share) -> bytes:
        stall_s = self._settings.client_stall_timeout
        until_s = clock.now_s() + self._settings.request_timeout
        chunks: list[bytes] = []
        try:
            while max(request.content_length or 0, memory.size_bytes) <= self._settings.max_request_bytes:
                # wait_for would lose a disconnect that comes with the last byte.
                async with asyncio.timeout(min(stall_s, until_s - clock.now_s())):
                    chunk = await request.content.readany()
                if not chunk:
                    return b"".join(chunks)
                if not memory.has_room(len(chunk)):
                    raise _busy("The worker holds too many large requests.", "raise MAX_REQUEST_BYTES")
                memory.add(len(chunk))
                chunks.append(chunk)
        except TimeoutError:
            message = f"The request's body stood still for {stall_s:g} s, or took longer than REQUEST_TIMEOUT."
            raise Failure(Code.REQUEST_TIMEOUT, message, "Retry.", http_status=408) from None
        except web.RequestPayloadError:
            raise broken_encoding() from None
        raise too_large(self._settings)

    async def _answer(self, request_id: str, call: Call, request: web.Request, memory: Share) -> web.StreamResponse:
        """Sends all of the answer itself, so that a drain covers it."""
        caller = Caller(request, self._settings.client_stall_timeout)
        job = Job(
            id=request_id, call=call, send=caller.send_events, pass_on=caller.pass_on, slot=self._slot, memory=memory
        )
        request[_JOB] = job
        try:
            answering = self._worker.runner.answer(job)
            if call.stream and self._front_end.keep_alive_s:
                reply = await with_helper(answering, partial(caller.keep_alive, self._front_end.keep_alive_s))
            else:
                reply = await answering
            if caller.response is None:
                await caller.send_whole(web.Response(text=reply) if isinstance(reply, str) else json_response(reply))
        except Exception as error:
            failure = as_failure(error)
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
