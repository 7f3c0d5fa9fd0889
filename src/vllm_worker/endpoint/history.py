"""An endpoint as it was before a release, from the differences that RunPod lists for that release."""

import copy
import json
from collections.abc import Callable
from typing import Any

from vllm_worker.config.values import parse_list
from vllm_worker.endpoint.settings import Endpoint, Json, from_api
from vllm_worker.failures import Failure, invalid_request, since_0_5

RELEASES_READ = 20
_WITHOUT_EFFECT = ("name", "version", "templateId", "template.id", "template.name", "template.readme")
_BY_HAND = "Deploy the old file, or roll back on the endpoint's Releases tab in RunPod's console."


def _items(value: Any) -> list[Any]:
    return parse_list(value) if isinstance(value, str) else list(value or ())


def _variables(value: Any) -> Json:
    found = json.loads(value) if isinstance(value, str) and value else value
    if isinstance(found, list):
        return {"env": {pair["key"]: pair["value"] for pair in found}}
    return {"env": dict(found or {})}


def _gpus(value: Any) -> Json:
    """A minus marks a card that is left out."""
    entries = _items(value)
    pools = [entry for entry in entries if not entry.startswith("-")]
    return {"gpu.pools": pools, "gpu.excludedTypes": [entry[1:] for entry in entries if entry not in pools]}


def _volumes(value: Any) -> Json:
    ids = [item["networkVolumeId"] if isinstance(item, dict) else item for item in _items(value)]
    return {"mounts.network": [{"volumeId": volume} for volume in ids]}


def _as(path: str, convert: Callable[[Any], Any] = lambda value: value) -> Callable[[Any], Json]:
    return lambda value: {path: convert(value)}


# The API's specification shows both its own names for fields and GraphQL's. Each gives values by their REST paths.
_FIELDS: dict[str, Callable[[Any], Json]] = {
    "template.imageName": _as("image"),
    "template.env": _variables,
    "template.dockerArgs": _as("args"),
    "template.containerDiskInGb": _as("disk"),
    "template.containerRegistryAuthId": _as("registry"),
    "template.ports": _as("ports", _items),
    "gpuIds": _gpus,
    "gpuCount": _as("gpu.count"),
    "minCudaVersion": _as("gpu.minCudaVersion"),
    "allowedCudaVersions": _as("gpu.allowedCudaVersions", _items),
    "locations": _as("dataCenterIds", _items),
    "modelReferences": _as("modelReferences", _items),
    "workersMin": _as("workers.min"),
    "workersMax": _as("workers.max"),
    "idleTimeout": _as("workers.idleTimeout"),
    "executionTimeoutMs": _as("timeout"),
    "flashBootType": _as("flashboot"),
    "env": _variables,
    **dict.fromkeys(("networkVolumeId", "networkVolumeIds", "networkVolumes"), _volumes),
}
_REST_FIELDS = "image args disk registry ports gpu workers scaling timeout flashboot dataCenterIds mounts"


def before(releases: list[Json], described: Json) -> Endpoint:
    """`described` is the endpoint as it is now. Raises Failure rather than go only a part of the way back."""
    entries, *older = [each for each in map(_entries, releases) if not _follows_the_model(each)] or [[]]
    earlier = _with_side(described, entries, "old")
    if not (entries and earlier.image and earlier.pools):
        raise invalid_request("RunPod lists no earlier release of this endpoint.", "Deploy an old file instead.")
    now = from_api(described)
    listed = _with_side(described, entries, "new")
    if (listed.image, listed.env) != (now.image, now.env):  # secrets may be masked there
        raise invalid_request("RunPod's record of the latest release does not match the endpoint.", _BY_HAND)
    if _took_one_back(entries, older):
        message = "The latest release took back the one before it, which a rollback would bring back."
        raise invalid_request(
            message, since_0_5("The endpoint is as it was before both. To try that one again, deploy it.")
        )
    return earlier


def _entries(release: Json) -> list[Json]:
    return [entry for entry in release.get("diff", ()) if entry["field"] not in _WITHOUT_EFFECT]


def _follows_the_model(entries: list[Json]) -> bool:
    """One cached model in place of another is a release of its own, beside the one that changed MODEL_NAME."""
    return len(entries) == 1 and entries[0]["field"] == "modelReferences" and all(map(entries[0].get, ("old", "new")))


def _took_one_back(latest: list[Json], older: list[list[Json]]) -> bool:
    """A change may have been made and taken back more than once, so every second one in a row is a taking back."""
    now = _side(latest, "new")
    other = _side(latest, "old")
    reversals = 0
    for entries in older:
        before_it = _side(entries, "old")
        after_it = _side(entries, "new")
        fields = before_it.keys() & now.keys()
        if not fields:
            continue
        if any((before_it[field], after_it[field]) != (now[field], other[field]) for field in fields):
            break
        reversals += 1
        now, other = other, now
    return reversals % 2 == 1


def _side(entries: list[Json], side: str) -> Json:
    return {entry["field"]: _FIELDS.get(entry["field"], _as(entry["field"]))(entry[side]) for entry in entries}


def _with_side(described: Json, entries: list[Json], side: str) -> Endpoint:
    changed = copy.deepcopy(described)
    if not changed.get("mounts"):
        changed["mounts"] = {"network": _volumes(changed.get("networkVolumes"))["mounts.network"]}
    for entry in entries:
        field = entry["field"]
        if field not in _FIELDS and field.partition(".")[0] not in _REST_FIELDS.split():
            raise _unreadable(field)
        try:
            for path, value in _FIELDS.get(field, _as(field))(entry[side]).items():
                _set(changed, path, value)
            from_api(changed)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _unreadable(field) from None
    return from_api(changed)


def _set(described: Json, path: str, value: Any) -> None:
    outer, _, inner = path.partition(".")
    described[outer] = (described.get(outer) or {}) | {inner: value} if inner else value


def _unreadable(field: str) -> Failure:
    return invalid_request(f"The latest release changed {field}, which cannot be taken back from here.", _BY_HAND)
