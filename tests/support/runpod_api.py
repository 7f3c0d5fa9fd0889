"""A stand-in for RunPod's REST API v2 and two calls of its GraphQL API, which misbehaves on request."""

import asyncio
import contextlib
import copy
import json
import uuid

from aiohttp import web

from tests.support import runpod_rules
from tests.support.endpoint import deployed, in_thread, serving
from vllm_worker.fit.hardware import POOLS

KEY = "a-key-for-the-stand-in"
_JOB_PATHS = {"run": "run", "runSync": "runsync", "status": "status", "stream": "stream", "cancel": "cancel"}
_JOB_PATHS |= {"retry": "retry", "purgeQueue": "purge-queue", "health": "health"}
_STATES = ("running", "idle", "initializing", "throttled", "unhealthy")
_WHEN = "2026-01-01T00:00:00Z"
_RESET_BY_A_SAVE = {"workersMax": ("workers", "max", 3), "idleTimeout": ("workers", "idleTimeout", 10)}


def catalogue_entry(card_id, pool, usd_per_hour, availability="HIGH"):
    gpu = {"id": card_id, "name": card_id, "pool": pool, "manufacturer": "NVIDIA", "memory": 24}
    gpu |= {"secure": True, "community": False, "maxCount": {"secure": 8, "community": 0}}
    return gpu | {"price": {"secure": 0.4, "community": 0.3, "serverless": usd_per_hour}, "availability": availability}


def _as_a_release_has_it(endpoint):
    gpu = endpoint["gpu"]
    return {
        "template.imageName": endpoint.get("image"),
        "template.env": [{"key": name, "value": text} for name, text in endpoint.get("env", {}).items()],
        "template.containerDiskInGb": endpoint.get("disk"),
        "template.dockerArgs": endpoint.get("args"),
        "gpuIds": ",".join([*gpu.get("pools", ()), *(f"-{card}" for card in gpu.get("excludedTypes", ()))]),
        "gpuCount": gpu.get("count"),
        "minCudaVersion": gpu.get("minCudaVersion"),
        "allowedCudaVersions": ",".join(gpu.get("allowedCudaVersions", ())),
        "locations": ",".join(endpoint["dataCenterIds"]),
        "networkVolumeIds": list(endpoint["networkVolumes"]),
    }


def worker(worker_id, status="IDLE", *, is_stale=False):
    return {"id": worker_id, "status": status, "gpuCount": 1, "isStale": is_stale}


def job_urls(url):
    return {name: f"{url}/{path}" for name, path in _JOB_PATHS.items()}


def as_made_by(maker, model):
    """An endpoint as RunPod's own ways leave it."""
    endpoint = {
        "name": "prod",
        "type": "QUEUE",
        "image": "example/worker:v0.5.0",
        "disk": 50,
        "timeout": 600_000,
        "flashboot": "FLASHBOOT",
        "env": {"MODEL_NAME": model},
        "gpu": {"pools": ["ADA_24", "AMPERE_48"], "count": 1, "minCudaVersion": "12.0"},
        "workers": {"min": 0, "max": 3, "idleTimeout": 5},
        "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4},
    }
    if maker == "hub":  # it sends every field of the form, and both limits of CUDA
        endpoint["env"] |= {"QUANTIZATION": "", "TOKENIZER_MODE": "auto", "RUNPOD_INIT_TIMEOUT": "800"}
        endpoint["gpu"] |= {"minCudaVersion": "13.0", "allowedCudaVersions": ["13.0", "13.1", "13.2"]}
    if maker == "console":
        endpoint["name"] += " -fb"
        endpoint["gpu"] |= {"pools": ["AMPERE_24", "AMPERE_48"], "excludedTypes": ["NVIDIA L4"]}
    if maker == "github":
        endpoint["image"] = "registry.runpod.net/owner-worker-main-dockerfile:0a1b2c3d4"
        endpoint["gpu"] |= {"allowedCudaVersions": ["13.0"], "minCudaVersion": ""}
    return endpoint


class StandIn:
    def __init__(self, stack):
        self._stack = stack
        self.endpoints, self.workers, self.logs, self.exchanges = [], [], {}, []
        self.troubles = {"GET": [], "POST": [], "PATCH": []}  # first answers: a status, a refusal's text, or "lost"
        self.releases, self.cached_models, self.daily_usd = [], {}, []
        self.gpus = [
            catalogue_entry(card.runpod_id, pool.id, pool.usd_per_hour(1)) for pool in POOLS for card in pool.cards
        ]
        self.has_graphql = True  # False refuses the key, and None is the API gone
        self.asked = []  # the path of each request
        self.secrets = {}
        self.builds = None  # only an endpoint from GitHub has any
        self.metrics = {"requests": [], "cold-starts": []}
        self.gated_models = set()  # RunPod caches one only with the endpoint's token
        self.first_log_byte_s = 0
        self.real = None
        self.on_update = lambda: None

    @property
    def changes(self):
        return [body for method, path, body, _ in self.exchanges if method != "GET" and not path.endswith("/secrets")]

    async def handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return problem(401)
        self.asked.append(request.path)
        if request.path == "/graphql":
            return problem(404) if self.has_graphql is None else web.json_response(self._graphql(await request.json()))
        trouble = (self.troubles[request.method] or [None]).pop(0)
        if isinstance(trouble, int):
            return problem(trouble)
        if trouble not in (None, "lost"):
            return problem(400, trouble)
        if request.path.endswith("/logs"):
            return await self._stream_log(request)
        body = await request.json() if request.can_read_body else None
        flaws = list(self._flaws(request.method, request.path, body))
        if flaws:
            return problem(400, "; ".join(flaws))
        if request.path.endswith("/secrets") and body["name"] in self.secrets:
            return problem(409)
        reply = await self._reply(request.method, request.path.split("/")[2:], request.query, body)
        self.exchanges.append((request.method, request.path_qs, body, copy.deepcopy(reply)))
        if trouble == "lost":
            request.transport.abort()
        return web.json_response(reply, status=201 if request.method == "POST" else 200) if reply else problem(404)

    def _flaws(self, method, path, body):
        if method == "PATCH":
            endpoint = next(each for each in self.endpoints if path.endswith(each["id"]))
            return runpod_rules.flaws_of_an_update(body, endpoint)
        if method == "POST":
            return (runpod_rules.flaws_of_a_secret if path.endswith("/secrets") else runpod_rules.flaws_of_a_create)(
                body
            )
        return ()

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
                self._update(endpoint, body)
                return endpoint
            case "GET", ["serverless", _, "releases"]:
                rollout = {"inProgress": False, "workersOnLatest": 0, "workersTotal": 0, "percentOnLatest": 0}
                return {"releases": self.releases[::-1], "rollout": rollout}
            case "POST", ["account", "secrets"]:
                self.secrets[body["name"]] = body["value"]
                return {"id": uuid.uuid4().hex, "name": body["name"]}
            case "GET", ["serverless", _, "builds"]:
                return self.builds and {"builds": self.builds}
            case "GET", ["serverless", _, "metrics", series]:
                return {"records": self.metrics[series], "pagination": {"nextCursor": None, "hasNextPage": False}}
            case "GET", ["billing", "serverless"]:
                return self._bill(query["serverlessId"], self.daily_usd[-int(query["lastN"]) :])
            case "GET", ["global-volumes", "global"]:
                return {"id": "global", "name": "everywhere"}
            case "GET", ["serverless", _, "workers"]:
                counts = {state: sum(each["status"] == state.upper() for each in self.workers) for state in _STATES}
                return {"workers": self.workers, "summary": counts | {"total": len(self.workers)}}
            case "GET", ["network-volumes", "volume" | "small" as name]:
                size_gb = 200 if name == "volume" else 10
                return {"id": name, "name": "models", "size": size_gb, "dataCenter": "EU-RO-1", "type": "STANDARD"}
            case "GET", ["registries"]:
                return {"registries": [{"id": "6n2k", "name": "GitHub"}]}
            case "GET", ["catalog", "gpus"]:
                return {"gpus": self.gpus}

    def _update(self, endpoint, body):
        before = _as_a_release_has_it(endpoint)
        if "pools" in body.get("gpu", {}):
            endpoint["gpu"].pop("excludedTypes", None)
        endpoint |= body | {
            key: endpoint.get(key, {}) | body[key] for key in ("gpu", "workers", "mounts") if key in body
        }
        if "network" in body.get("mounts", {}):
            endpoint["networkVolumes"] = [mount["volumeId"] for mount in body["mounts"]["network"]]
        if "mounts" in endpoint:
            endpoint["mounts"]["network"] = [{"volumeId": volume} for volume in endpoint["networkVolumes"]]
        after = _as_a_release_has_it(endpoint)
        self.release(
            [{"field": key, "old": before[key], "new": after[key]} for key in after if before[key] != after[key]]
        )
        self.on_update()

    def release(self, diff):
        if diff:
            version = len(self.releases) + 2
            release = {"id": f"r{version}", "version": version, "source": "MANUAL", "workerCount": 0}
            self.releases.append(release | {"createdAt": _WHEN, "diff": diff})

    def _bill(self, endpoint_id, daily_usd):
        def amounts(usd):
            return {"totalAmount": usd, "gpuAmount": usd, "cpuAmount": 0, "diskAmount": 0, "feeAmount": 0}

        period = {"startTime": _WHEN, "endTime": _WHEN}
        records = [period | amounts(usd) | {"serverlessId": endpoint_id} for usd in daily_usd]
        counts = {"recordCount": len(records), "uniqueServerlessCount": 1, "totals": amounts(sum(daily_usd))}
        return {"records": records, "metadata": counts | {"query": period | {"bucketSize": "day"}}}

    def _graphql(self, body):
        """As on RunPod, a save resets the scaling that it is not given."""
        if not self.has_graphql:
            return {"errors": [{"message": "Unauthorized"}]}
        saved = body["variables"].get("input")
        if saved:
            endpoint = next(each for each in self.endpoints if each["id"] == saved["id"])
            is_gated = any(model in url for model in self.gated_models for url in saved["modelReferences"])
            if is_gated and "HF_TOKEN" not in endpoint["env"]:
                return {"errors": [{"message": "The model is gated, and the endpoint has no token."}]}
            for name, (outer, inner, default) in _RESET_BY_A_SAVE.items():
                endpoint[outer][inner] = saved.get(name, default)
            old = self.cached_models.get(saved["id"], [])
            self.release([{"field": "modelReferences", "old": old, "new": saved["modelReferences"]}])
            self.cached_models[saved["id"]] = saved["modelReferences"]
            return {"data": {"saveEndpoint": {"id": saved["id"]}}}
        listed = []
        for endpoint in self.endpoints:
            fields = {name: endpoint.get(outer, {}).get(inner) for name, (outer, inner, _) in _RESET_BY_A_SAVE.items()}
            fields |= {"id": endpoint["id"], "modelReferences": self.cached_models.get(endpoint["id"])}
            listed.append({name: value for name, value in fields.items() if name in body["query"]})
        return {"data": {"myself": {"endpoints": listed}}}

    def add(self, body, urls):
        defaults = {"dataCenterIds": [], "networkVolumes": [], "createdAt": _WHEN}
        made = {"id": uuid.uuid4().hex[:14], "requestUrls": urls, "gpu": {"allowedCudaVersions": []} | body["gpu"]}
        self.endpoints.append(copy.deepcopy(defaults | body | made))
        return self.endpoints[-1]

    async def _stream_log(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await asyncio.sleep(self.first_log_byte_s)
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
