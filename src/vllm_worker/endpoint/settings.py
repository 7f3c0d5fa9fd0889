"""A RunPod endpoint's settings, and their spelling in RunPod's REST API v2."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from vllm_worker.config import start_command
from vllm_worker.config.deployment import all_variables
from vllm_worker.config.values import unquote
from vllm_worker.endpoint.shown import EXTRA_ARGS, masked
from vllm_worker.endpoint.variables import Variables, for_planning
from vllm_worker.failures import invalid_request, quoted

Json = dict[str, Any]

FLASHBOOT = {"on": "FLASHBOOT", "off": "OFF", "priority": "PRIORITY_FLASHBOOT"}
LONGEST_IDLE_TIMEOUT_S = 3600
ITS_OWN_MODEL = "true"  # as a cached model, until the URL of MODEL_NAME takes its place
# Pools without their exclusions would clear those. Setting one limit of CUDA does not clear the other.
_TOGETHER_IN_GPU = (("pools", "excludedTypes"), ("minCudaVersion", "allowedCudaVersions"))
_KEYS_OF_SCALING = {"workers", "scaling", "timeout", "flashboot"}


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
    global_volume: str = ""
    cached_model: str = ""  # a URL with a revision
    start_command: str = ""
    env: Variables = field(default_factory=dict)

    @property
    def has_idle_timeout(self) -> bool:
        """RunPod refuses one for a queue that scales by its count of requests."""
        return not (self.is_queue and self.request_count)

    @property
    def has_volume(self) -> bool:
        return bool(self.volumes or self.global_volume)

    @property
    def limits_cuda(self) -> bool:
        return bool(self.min_cuda or self.cuda_versions)

    @property
    def start_arguments(self) -> str:
        """RunPod keeps a start command as a shell's text or as JSON. Another entry point is not the worker's."""
        try:
            parts = json.loads(self.start_command)
            return "" if parts.get("entrypoint") else shlex.join(parts.get("cmd") or ())
        except (ValueError, AttributeError, TypeError):
            return self.start_command

    @property
    def readable_variables(self) -> Variables:
        """What its workers are started with, as far as that can be read from this machine."""
        return for_planning(self.env | {start_command.VARIABLE: self.start_arguments})

    @property
    def settings(self) -> Variables:
        """Those of all its sources, under today's names."""
        return all_variables(self.readable_variables)


def from_api(found: Json) -> Endpoint:
    gpu = found.get("gpu") or {}
    workers = found.get("workers") or {}
    scaling = found.get("scaling") or {}
    mounts = found.get("mounts") or {}
    usual = Endpoint()
    min_cuda, cuda_versions = as_one_limit(gpu.get("minCudaVersion") or "", gpu.get("allowedCudaVersions") or ())
    return Endpoint(
        name=found["name"].removesuffix(" -fb"),  # the console marks FlashBoot so
        image=found.get("image") or "",
        registry=found.get("registry") or "",
        is_queue=found.get("type", "QUEUE") == "QUEUE",
        pools=tuple(gpu.get("pools") or ()),
        excluded_cards=tuple(gpu.get("excludedTypes") or ()),
        gpus=gpu.get("count") or 1,
        min_cuda=min_cuda,
        cuda_versions=cuda_versions,
        min_workers=workers.get("min", usual.min_workers),
        max_workers=workers.get("max", usual.max_workers),
        idle_timeout=workers.get("idleTimeout") or usual.idle_timeout,
        queue_delay=scaling.get("queueDelay") or usual.queue_delay,
        request_count=scaling.get("requestCount") or 0,
        flashboot=next((word for word, value in FLASHBOOT.items() if value == found.get("flashboot")), "off"),
        execution_timeout=(found.get("timeout") or 0) / 1000,
        disk_gb=found.get("disk") or 0,
        ports=tuple(found.get("ports") or ()),
        volumes=_mounted(mounts, "network") if mounts else tuple(found.get("networkVolumes") or ()),
        data_centers=tuple(found.get("dataCenterIds") or ()),
        global_volume="".join(_mounted(mounts, "global")),  # there is one at most
        cached_model=",".join(found.get("modelReferences") or ()),
        start_command=found.get("args") or "",
        env=found.get("env") or {},
    )


def as_one_limit(min_cuda: str, versions: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """RunPod's Hub makes endpoints with both, which a request may not have."""
    allowed = tuple(version for version in versions if Version(version) >= Version(min_cuda or "0"))
    return ("", allowed) if allowed else (min_cuda, ())


def _mounted(mounts: Json, kind: str) -> tuple[str, ...]:
    return tuple(mount["volumeId"] for mount in mounts.get(kind) or ())


def to_create(endpoint: Endpoint) -> Json:
    body = {key: value for key, value in _changeable(endpoint).items() if value}
    body["gpu"] = {key: value for key, value in body["gpu"].items() if value}
    if not endpoint.global_volume:
        del body["mounts"]
    fixed = {"name": endpoint.name, "type": "QUEUE" if endpoint.is_queue else "LOAD_BALANCER"}
    return fixed | _with_volumes_in_one_place(body)


def to_update(old: Endpoint, new: Endpoint) -> Json:
    """RunPod leaves alone what a request does not name, and takes an empty value to clear a setting."""
    before = _changeable(old)
    after = _changeable(new)
    body = _changed(before, after)
    for key in body.keys() & {"gpu", "workers"}:
        body[key] = _changed(before[key], after[key])
    for together in _TOGETHER_IN_GPU:
        if body.get("gpu", {}).keys() & together:
            body["gpu"] |= {key: after["gpu"][key] for key in together}
    return _with_volumes_in_one_place(body)


def _changed(before: Json, after: Json) -> Json:
    return {key: value for key, value in after.items() if value != before.get(key)}


def differs(old: Endpoint, new: Endpoint) -> bool:
    return bool(to_update(old, new)) or old.cached_model != new.cached_model


def differs_only_in_scaling(old: Endpoint, new: Endpoint) -> bool:
    """Such a change replaces no worker."""
    return differs(old, new) and old.cached_model == new.cached_model and to_update(old, new).keys() <= _KEYS_OF_SCALING


def _with_volumes_in_one_place(body: Json) -> Json:
    """Every version of the API takes networkVolumes. `mounts` came with global volumes, so it is sent only for them."""
    if "mounts" in body and "networkVolumes" in body:
        body["mounts"]["network"] = [{"volumeId": volume} for volume in body.pop("networkVolumes")]
    return body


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
        "mounts": {"global": [{"volumeId": endpoint.global_volume}] if endpoint.global_volume else []},
        "dataCenterIds": list(endpoint.data_centers),
        "args": endpoint.start_command,
        "env": endpoint.env,
    }


def without_secrets(body: Json) -> Json:
    shown = dict(body)
    if "env" in body:
        shown["env"] = {name: masked(name, text) for name, text in body["env"].items()}
    if "args" in body:
        shown["args"] = masked(EXTRA_ARGS, body["args"])
    return shown


def image_reference(typed: str) -> str:
    image = unquote(typed).removeprefix("https://")
    if not re.fullmatch(r"[\w.:/@-]+", image):
        raise invalid_request(f"{quoted(image)} is not an image.", "Write it as REGISTRY/NAME:TAG.")
    return image


def endpoint_name(typed: str | None, model: str) -> str:
    last_part = model.rstrip("/").rpartition("/")[2]
    return unquote(typed or "") or re.sub(r"[^a-z0-9]+", "-", f"vllm-{last_part.lower()}")
