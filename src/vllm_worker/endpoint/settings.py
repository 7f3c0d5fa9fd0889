"""A RunPod endpoint's settings, and their spelling in RunPod's REST API v2."""

import re
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.config.values import unquote
from vllm_worker.endpoint.variables import Variables, masked
from vllm_worker.failures import invalid_request, quoted

Json = dict[str, Any]

FLASHBOOT = {"on": "FLASHBOOT", "off": "OFF", "priority": "PRIORITY_FLASHBOOT"}
LONGEST_IDLE_TIMEOUT_S = 3600


@dataclass(frozen=True)
class Endpoint:
    """The names are also the keys of an endpoint's file. Times are in seconds."""

    name: str = ""
    image: str = ""
    registry: str = ""
    is_queue: bool = True
    pools: tuple[str, ...] = ()  # in order of preference
    excluded_cards: tuple[str, ...] = ()
    gpus: int = 1
    min_cuda: str = ""
    cuda_versions: tuple[str, ...] = ()  # in place of min_cuda
    min_workers: int = 0
    max_workers: int = 1
    idle_timeout: int = 5
    queue_delay: float = 4
    request_count: int = 0  # if it is set, the endpoint scales by it, and not by the queue's delay
    flashboot: str = "on"
    execution_timeout: float = 0
    disk_gb: int = 0
    ports: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    data_centers: tuple[str, ...] = ()
    env: Variables = field(default_factory=dict)

    @property
    def has_idle_timeout(self) -> bool:
        """RunPod refuses one for a queue that scales by its count of requests."""
        return not (self.is_queue and self.request_count)


def from_api(found: Json) -> Endpoint:
    gpu = found.get("gpu") or {}
    workers = found.get("workers") or {}
    scaling = found.get("scaling") or {}
    usual = Endpoint()
    return Endpoint(
        name=found["name"].removesuffix(" -fb"),  # the console marks FlashBoot so
        image=found.get("image") or "",
        registry=found.get("registry") or "",
        is_queue=found.get("type", "QUEUE") == "QUEUE",
        pools=tuple(gpu.get("pools") or ()),
        excluded_cards=tuple(gpu.get("excludedTypes") or ()),
        gpus=gpu.get("count") or 1,
        min_cuda=gpu.get("minCudaVersion") or "",
        cuda_versions=tuple(gpu.get("allowedCudaVersions") or ()),
        min_workers=workers.get("min", usual.min_workers),
        max_workers=workers.get("max", usual.max_workers),
        idle_timeout=workers.get("idleTimeout") or usual.idle_timeout,
        queue_delay=scaling.get("queueDelay") or usual.queue_delay,
        request_count=scaling.get("requestCount") or 0,
        flashboot=next((word for word, value in FLASHBOOT.items() if value == found.get("flashboot")), "off"),
        execution_timeout=(found.get("timeout") or 0) / 1000,
        disk_gb=found.get("disk") or 0,
        ports=tuple(found.get("ports") or ()),
        volumes=tuple(found.get("networkVolumes") or ()),
        data_centers=tuple(found.get("dataCenterIds") or ()),
        env=found.get("env") or {},
    )


def to_create(endpoint: Endpoint) -> Json:
    body = _changeable(endpoint)
    body["gpu"] = {key: value for key, value in body["gpu"].items() if value}
    fixed = {"name": endpoint.name, "type": "QUEUE" if endpoint.is_queue else "LOAD_BALANCER"}
    return fixed | {key: value for key, value in body.items() if value}


def to_update(old: Endpoint, new: Endpoint) -> Json:
    """RunPod leaves alone what a request does not name, and takes an empty value to clear a setting."""
    before = _changeable(old)
    return {key: value for key, value in _changeable(new).items() if value != before[key]}


def _changeable(endpoint: Endpoint) -> Json:
    gpu = {
        "pools": list(endpoint.pools),
        "excludedTypes": list(endpoint.excluded_cards),
        "count": endpoint.gpus,
        "minCudaVersion": endpoint.min_cuda,
        "allowedCudaVersions": list(endpoint.cuda_versions),
    }
    workers = {"min": endpoint.min_workers, "max": endpoint.max_workers}
    if endpoint.has_idle_timeout:
        workers["idleTimeout"] = endpoint.idle_timeout
    by_count = {"type": "REQUEST_COUNT", "requestCount": endpoint.request_count}
    by_delay = {"type": "QUEUE_DELAY", "queueDelay": endpoint.queue_delay}
    return {
        "image": endpoint.image,
        "registry": endpoint.registry or None,
        "gpu": gpu,
        "disk": endpoint.disk_gb,
        "workers": workers,
        "scaling": by_count if endpoint.request_count else by_delay,
        "timeout": round(1000 * endpoint.execution_timeout),
        "flashboot": FLASHBOOT[endpoint.flashboot],
        "ports": list(endpoint.ports),
        "networkVolumes": list(endpoint.volumes),
        "dataCenterIds": list(endpoint.data_centers),
        "env": endpoint.env,
    }


def without_secrets(body: Json) -> Json:
    if "env" not in body:
        return body
    return body | {"env": {name: masked(name, text) for name, text in body["env"].items()}}


def image_reference(typed: str) -> str:
    image = unquote(typed).removeprefix("https://")
    if not re.fullmatch(r"[\w.:/@-]+", image):
        raise invalid_request(f"{quoted(image)} is not an image.", "Write it as REGISTRY/NAME:TAG.")
    return image


def endpoint_name(typed: str | None, model: str) -> str:
    last_part = model.rstrip("/").rpartition("/")[2]
    return unquote(typed or "") or re.sub(r"[^a-z0-9]+", "-", f"vllm-{last_part.lower()}")


def in_the_consoles_words(endpoint: Endpoint) -> dict[str, str]:
    """Returns every setting but the name and the variables. One that is not set has an empty text."""
    by_count = f"a worker for every {endpoint.request_count} requests"
    by_delay = f"a further worker after {endpoint.queue_delay:g} s in the queue"
    return {
        "Image": endpoint.image,
        "Registry credential": endpoint.registry,
        "Endpoint type": "Queue" if endpoint.is_queue else "Load balancer",
        "GPUs per worker": f"{endpoint.gpus} of {', '.join(endpoint.pools)}",
        "GPU types to untick": ", ".join(endpoint.excluded_cards),
        "CUDA versions": f"{endpoint.min_cuda} and later" if endpoint.min_cuda else ", ".join(endpoint.cuda_versions),
        "Workers": f"{endpoint.min_workers} active, {endpoint.max_workers} at most",
        "Idle timeout": f"{endpoint.idle_timeout} s" if endpoint.has_idle_timeout else "",
        "Scaling": by_count if endpoint.request_count else by_delay,
        "Execution timeout": f"{endpoint.execution_timeout:g} s" if endpoint.execution_timeout else "",
        "FlashBoot": endpoint.flashboot,
        "Container disk": f"{endpoint.disk_gb} GB" if endpoint.disk_gb else "",
        "HTTP ports": ", ".join(endpoint.ports),
        "Network volume": ", ".join(endpoint.volumes),
        "Data centres": ", ".join(endpoint.data_centers),
    }
