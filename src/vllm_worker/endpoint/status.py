"""How an endpoint is doing, from RunPod's records alone, so that no worker is woken."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import httpx2

from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.client import CheckError
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.settings import Json
from vllm_worker.endpoint.workers import first_cause, has_unhealthy, of_this_release, paused
from vllm_worker.failures import Code, Failure, Fault

T = TypeVar("T")

BILLED_DAYS = 30
_MAX_LOGS_READ = 3  # each takes seconds


@dataclass(frozen=True)
class Status:
    """What RunPod would not say is None, and `unread` has the reason."""

    release: Json | None
    workers: dict[str, int] | None  # of this release, by state
    stale_workers: int
    jobs: dict[str, int] | None  # a load balancer has no queue
    usd: float | None
    problems: list[Failure]
    unread: list[str]


def read_status(api: RunPodApi, live: LiveEndpoint) -> Status:
    unread = []

    def read(what: str, ask: Callable[[], T]) -> T | None:
        try:
            return ask()
        except (Failure, CheckError, httpx2.HTTPError, ValueError, KeyError) as error:
            reason = error.message if isinstance(error, Failure) else type(error).__name__
            unread.append(f"{what} could not be read: {reason}")
            return None

    endpoint = live.endpoint
    release = read("The release", lambda: api.latest_release(live.id))
    everyone = read("The workers", lambda: api.workers(live.id))
    workers = of_this_release(everyone or [])
    jobs = (
        read("The queue", lambda: _jobs(api, live)) if endpoint.is_queue else None
    )  # a load balancer's would wake one
    days = read("The bill", lambda: api.daily_bill(live.id, BILLED_DAYS))

    problems = [] if endpoint.max_workers else [paused(endpoint.name)]
    problem = read("The logs", lambda: _problem_of(api, live, workers))
    return Status(
        release=release and _without_values(release),
        workers=None if everyone is None else dict(Counter(worker["status"].lower() for worker in workers)),
        stale_workers=len(everyone or ()) - len(workers),
        jobs=jobs,
        usd=None if days is None else round(sum(day["totalAmount"] for day in days), 2),
        problems=[*problems, problem] if problem else problems,
        unread=unread,
    )


def _jobs(api: RunPodApi, live: LiveEndpoint) -> dict[str, int]:
    with live.client(api.key) as client:
        return dict(client.ask("/health")["jobs"])


def _without_values(release: Json) -> Json:
    """They hold the variables, and so the secrets."""
    changed = [entry["field"] for entry in release["diff"]]
    return {"version": release.get("version"), "created_at": release["createdAt"], "changed": changed}


def _problem_of(api: RunPodApi, live: LiveEndpoint, workers: list[Json]) -> Failure | None:
    placed = [worker for worker in workers if worker["status"] != "THROTTLED"] or workers
    sickest_first = sorted(placed, key=lambda worker: worker["status"] != "UNHEALTHY")
    cause = first_cause(api, live.id, sickest_first[:_MAX_LOGS_READ])
    if cause and cause.fault is not Fault.REQUEST and not cause.cause.healed:
        return cause
    if has_unhealthy(workers):
        message = "A worker is unhealthy, and its log shows no known cause."
        return Failure(Code.INTERNAL_ERROR, message, f"To go back, run: vllm-worker rollback {live.endpoint.name}")
    return None
