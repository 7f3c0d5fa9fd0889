"""A stand-in for RunPod's REST API v2, which misbehaves on request."""

import asyncio
import contextlib
import copy
import json
import uuid

from aiohttp import web

from tests.support.endpoint import deployed, in_thread, serving

KEY = "a-key-for-the-stand-in"
_JOB_PATHS = {"run": "run", "runSync": "runsync", "status": "status", "stream": "stream", "cancel": "cancel"}
_JOB_PATHS |= {"retry": "retry", "purgeQueue": "purge-queue", "health": "health"}
_STATES = ("running", "idle", "initializing", "throttled", "unhealthy")


def worker(worker_id, status="IDLE", *, is_stale=False):
    return {"id": worker_id, "status": status, "gpuCount": 1, "isStale": is_stale}


def job_urls(url):
    return {name: f"{url}/{path}" for name, path in _JOB_PATHS.items()}


class StandIn:
    def __init__(self, stack):
        self._stack = stack
        self.endpoints, self.workers, self.logs, self.exchanges = [], [], {}, []
        self.troubles = {"GET": [], "POST": [], "PATCH": []}  # first answers: a status, a refusal's text, or "lost"
        self.real = None
        self.on_update = lambda: None

    @property
    def changes(self):
        return [body for method, _, body, _ in self.exchanges if method != "GET"]

    async def handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return problem(401)
        trouble = (self.troubles[request.method] or [None]).pop(0)
        if isinstance(trouble, int):
            return problem(trouble)
        if trouble not in (None, "lost"):
            return problem(400, trouble)
        if request.path.endswith("/logs"):
            return await self._stream_log(request)
        body = await request.json() if request.can_read_body else None
        reply = await self._reply(request.method, request.path.split("/")[2:], request.query, body)
        self.exchanges.append((request.method, request.path, body, copy.deepcopy(reply)))
        if trouble == "lost":
            request.transport.abort()
        return web.json_response(reply, status=201 if request.method == "POST" else 200) if reply else problem(404)

    async def _reply(self, method, path, query, body):
        match method, path:
            case "GET", ["serverless"]:
                start = int(query.get("cursor", 0))
                more = {"pagination": {"nextCursor": str(start + 1)}} if self.endpoints[start + 1 :] else {}
                return {"endpoints": self.endpoints[start : start + 1]} | more
            case "POST", ["serverless"]:
                if not body["workers"]["max"]:
                    return self.add(body, job_urls("http://127.0.0.1:1"))
                self.real = self.real or await asyncio.to_thread(self._stack.enter_context, deployed(body["env"]))
                return self.add(body, job_urls(self.real.url))
            case "PATCH", ["serverless", endpoint_id]:
                endpoint = next(each for each in self.endpoints if each["id"] == endpoint_id)
                endpoint |= body | {key: endpoint[key] | body[key] for key in ("gpu", "workers") if key in body}
                self.on_update()
                return endpoint
            case "GET", ["serverless", endpoint_id, "workers"] if endpoint_id != "unknown":
                counts = {state: sum(each["status"] == state.upper() for each in self.workers) for state in _STATES}
                return {"workers": self.workers, "summary": counts | {"total": len(self.workers)}}
            case "GET", ["network-volumes", "volume" | "small" as name]:
                size_gb = 200 if name == "volume" else 10
                return {"id": name, "name": "models", "size": size_gb, "dataCenter": "EU-RO-1", "type": "STANDARD"}
            case "GET", ["registries"]:
                return {"registries": [{"id": "6n2k", "name": "GitHub"}]}
            case "GET", ["catalog", "gpus"]:
                gpu = {"id": "NVIDIA L4", "name": "L4", "pool": "AMPERE_24", "manufacturer": "NVIDIA", "memory": 24}
                gpu |= {"secure": True, "community": False, "maxCount": {"secure": 8, "community": 0}}
                return {"gpus": [gpu | {"price": {"secure": 0.4, "community": 0.3, "serverless": 0.77}}]}

    def add(self, body, urls):
        defaults = {"dataCenterIds": [], "networkVolumes": [], "createdAt": "2026-01-01T00:00:00Z"}
        made = {"id": uuid.uuid4().hex[:14], "requestUrls": urls, "gpu": {"allowedCudaVersions": []} | body["gpu"]}
        self.endpoints.append(copy.deepcopy(defaults | body | made))
        return self.endpoints[-1]

    async def _stream_log(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for line in self.logs.get(request.path.split("/")[-2], "").splitlines():
            await response.write(f"data: {json.dumps({'source': 'container', 'line': line})}\n\n".encode())
        await asyncio.Event().wait()


def problem(status, detail="Something about the request."):
    body = {"title": "Problem", "status": status, "detail": detail}
    return web.json_response(body, status=status, headers={"Retry-After": "0"})


@contextlib.contextmanager
def stand_in():
    """The first endpoint that is created with room for a worker gets a real one, with the variables of the request."""
    with contextlib.ExitStack() as stack:
        api = StandIn(stack)
        api.env = {"RUNPOD_API_BASE_URL": stack.enter_context(in_thread(serving(api.handle))), "RUNPOD_API_KEY": KEY}
        yield api
