"""What RunPod's REST API v2 refuses in a request: the rules of its schemas, and those that only its prose has."""

import re

from vllm_worker.fit.hardware import POOLS

CARDS_OF = {pool.id: {card.runpod_id for card in pool.cards} for pool in POOLS}
MOST_GPUS = {"ADA_32_PRO": 2}


def _text(pattern=r"(?s).*"):
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _whole(least, most=2**31):
    return lambda value: type(value) is int and least <= value <= most


def _list_of(is_valid, fewest=0):
    return lambda value: isinstance(value, list) and len(value) >= fewest and all(map(is_valid, value))


_CUDA = r"\d+\.\d+"
_MOUNTS = _list_of(lambda mount: mount.keys() == {"volumeId"})
_ENDPOINT = {
    "name": _text(".+"),
    "image": _text(".+"),
    "args": _text(),
    "registry": lambda value: value is None or _text()(value),
    "disk": _whole(1),
    "env": lambda value: isinstance(value, dict) and all(map(_text(), value.values())),
    "ports": _list_of(_text(r"\d+/(http|tcp)")),
    "timeout": _whole(0),
    "flashboot": _text("OFF|FLASHBOOT|PRIORITY_FLASHBOOT"),
    "dataCenterIds": _list_of(_text()),
    "networkVolumes": _list_of(_text()),
    "mounts": {"network": _MOUNTS, "global": _MOUNTS},
    "workers": {"min": _whole(0), "max": _whole(0), "idleTimeout": _whole(1, 3600)},
    "scaling": {
        "type": _text("QUEUE_DELAY|REQUEST_COUNT"),
        "queueDelay": lambda value: type(value) in (int, float) and value >= 0.5,
        "requestCount": _whole(1),
    },
    "gpu": {
        "pools": _list_of(_text(".+"), fewest=1),
        "excludedTypes": _list_of(_text(r"\s*[^-\s].*")),
        "count": _whole(1),
        "minCudaVersion": _text(f"({_CUDA})?"),
        "allowedCudaVersions": _list_of(_text(_CUDA)),
    },
}


def _against(schema, body, path=""):
    for key, value in body.items():
        rule = schema.get(key)
        if rule is None:
            yield f"{path}{key} is not a known field"
        elif isinstance(rule, dict):
            yield from _against(rule, value, f"{key}.")
        elif not rule(value):
            yield f"{path}{key} is not valid"


def flaws_of_a_create(body):
    yield from _against(_ENDPOINT | {"type": _text("QUEUE|LOAD_BALANCER")}, body)
    yield from (f"{key} is required" for key in ("name", "type", "scaling", "image", "gpu") if key not in body)
    if "pools" not in body.get("gpu", {}) or body["gpu"].get("minCudaVersion") == "":
        yield "gpu needs pools, and no empty version"
    yield from _flaws_beside_the_schema(body, body)


def flaws_of_an_update(body, endpoint):
    yield from _against(_ENDPOINT, body)
    merged = {key: endpoint.get(key, {}) | body[key] for key in ("gpu", "workers") if key in body}
    yield from _flaws_beside_the_schema(body, endpoint | body | merged)


def _flaws_beside_the_schema(body, result):
    """`result` is the endpoint as it would be."""
    gpu = body.get("gpu", {})
    if gpu.get("minCudaVersion") and gpu.get("allowedCudaVersions"):
        yield "minCudaVersion and allowedCudaVersions are mutually exclusive"
    if "excludedTypes" in gpu and "pools" not in gpu:
        yield "excludedTypes needs pools"
    if "pools" in gpu:
        cards = set().union(*(CARDS_OF.get(pool, {pool}) for pool in gpu["pools"]))
        if not set(gpu.get("excludedTypes", ())) < cards:
            yield "excludedTypes must be of the pools, and leave one card"
    if gpu and any(result["gpu"].get("count", 1) > MOST_GPUS.get(pool, 8) for pool in result["gpu"].get("pools", ())):
        yield "count is more than a pool allows"

    scaling = result.get("scaling", {})
    by_count = scaling.get("type") == "REQUEST_COUNT"
    if scaling.keys() != {"type", "requestCount" if by_count else "queueDelay"}:
        yield "scaling must be of one kind, and whole"
    if result.get("type") == "LOAD_BALANCER" and not by_count:
        yield "a load balancer scales by REQUEST_COUNT"
    if result.get("type") == "QUEUE" and by_count and "idleTimeout" in body.get("workers", {}):
        yield "idleTimeout does not apply to a queue that scales by REQUEST_COUNT"
    workers = result.get("workers", {})
    if workers.get("min", 0) > workers.get("max", 3):
        yield "workers.min is more than workers.max"
    if "networkVolumes" in body and "network" in body.get("mounts", {}):
        yield "networkVolumes and mounts.network are mutually exclusive"


def flaws_of_a_secret(body):
    name = _text(r"(?!(?i:runpod))[a-zA-Z_][\w./-]{0,190}")
    yield from _against({"name": name, "value": _text(".+"), "description": _text()}, body)
    yield from (f"{key} is required" for key in ("name", "value") if key not in body)
