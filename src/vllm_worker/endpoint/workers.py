"""Why an endpoint's workers do not serve, from their states and logs. Those of an older release say nothing of it."""

import re
from dataclasses import replace

from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.settings import Json
from vllm_worker.engine.diagnosis.pasted_log import diagnose_log
from vllm_worker.failures import Cause, Code, Failure

# Docker's own words, which it writes in lower case. Python's errors of HTTP and of the system begin with a capital.
_PULLS = (
    (
        r"manifest unknown|manifest for \S+ not found|(resolve reference|pull image) \S+: .*not found",
        "The registry has no such image or tag.",
        "Check the image's name and tag, and that it has been pushed.",
    ),
    (
        r"(^|: )(unauthorized\b|denied: )|pull access denied|IMAGE_AUTH_ERROR",
        "The registry refused to give RunPod the image. It is private, or its name is wrong.",
        "Add a credential under Settings, Container Registry Auth, and pass its name with --registry.",
    ),
    (
        r"exec format error|no matching manifest for linux/amd64",
        "The image was built for another processor than amd64.",
        "Build it again with --platform linux/amd64.",
    ),
)
_PULL_LIMIT = Failure(
    Code.DOWNLOAD_FAILED,
    "The registry limits how often the image may be pulled without signing in.",
    "Wait, or add a credential under Settings, Container Registry Auth, and pass its name with --registry.",
    cause=Cause(phase="pull"),
)
_PULL_GOES_ON = re.compile(r"Pull complete|Download complete|Downloading|Extracting|Status: |start container")

THROTTLED = Failure(
    Code.GPU_UNAVAILABLE,
    "All the endpoint's workers are throttled: RunPod has no free GPU of its pools just now.",
    "Wait, or give the endpoint more pools. A network volume holds it to one data centre, where GPUs run out sooner.",
)


def paused(name: str, fix: str | None = None) -> Failure:
    message = (
        f"The endpoint {name} is paused: it may have no workers. "
        "RunPod does that after seven days with no request, and after repeated crashes."
    )
    return Failure(Code.INVALID_CONFIG, message, fix or f"Run: vllm-worker deploy --name {name} --max-workers N")


def of_this_release(workers: list[Json]) -> list[Json]:
    return [worker for worker in workers if not worker.get("isStale")]


def are_all_throttled(workers: list[Json]) -> bool:
    return {worker["status"] for worker in workers} == {"THROTTLED"}


def has_unhealthy(workers: list[Json]) -> bool:
    return any(worker["status"] == "UNHEALTHY" for worker in workers)


def failed_pull(log: str) -> Failure | None:
    """An error counts only if the pull has not gone on since."""
    since = _PULL_GOES_ON.split(log)[-1]
    if re.search(r'INFO worker: |"source": "worker"', log):
        return None
    for pattern, message, fix in _PULLS:
        if re.search(pattern, since, re.MULTILINE):
            return Failure(Code.INVALID_CONFIG, message, fix, cause=Cause(phase="pull"))
    return _PULL_LIMIT if "toomanyrequests" in since else None


def cause_in(log: str) -> Failure | None:
    return diagnose_log(log) or failed_pull(log)


def first_cause(api: RunPodApi, endpoint: str, workers: list[Json]) -> Failure | None:
    for worker in sorted(workers, key=lambda worker: worker["status"] != "UNHEALTHY"):
        failure = None if worker["status"] == "THROTTLED" else cause_in(api.log(endpoint, worker["id"]))
        if failure:
            return replace(failure, details=failure.details | {"worker": worker["id"]})
    return THROTTLED if are_all_throttled(workers) else None
