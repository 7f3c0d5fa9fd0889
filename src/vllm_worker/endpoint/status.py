"""How an endpoint is doing, from RunPod's records alone, so that no worker is woken."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import httpx2

from vllm_worker.endpoint.api import RefusalError, RunPodApi
from vllm_worker.endpoint.client import CheckError
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.settings import Json
from vllm_worker.endpoint.workers import (
    THROTTLED,
    are_all_throttled,
    first_cause,
    has_unhealthy,
    of_this_release,
    paused,
)
from vllm_worker.failures import Code, Failure, Fault, quoted

T = TypeVar("T")

BILLED_DAYS = 30
_MAX_LOGS_READ = 3  # each takes seconds


@dataclass(frozen=True)
class LastDay:
    """What callers have met in the last 24 hours, by RunPod's metrics."""

    requests: int
    failed: int
    mean_wait_s: float  # in the queue, which includes a start
    longest_wait_s: float
    cold_starts: int
    mean_start_s: float
    longest_start_s: float


@dataclass(frozen=True)
class Status:
    """What RunPod would not say is None, and `unread` has the reason."""

    release: Json | None
    workers: dict[str, int] | None  # of this release, by state
    stale_workers: int
    jobs: dict[str, int] | None  # a load balancer has no queue
    last_day: LastDay | None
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
    releases = read("The release", lambda: api.releases(live.id, most=1))
    everyone = read("The workers", lambda: api.workers(live.id))
    workers = of_this_release(everyone or [])
    # Asking a load balancer would wake a worker.
    jobs = read("The queue", lambda: _jobs(api, live)) if endpoint.is_queue else None
    last_day = read(
        "The metrics", lambda: _last_day(api.metrics(live.id, "requests"), api.metrics(live.id, "cold-starts"))
    )
    days = read("The bill", lambda: api.daily_bill(live.id, BILLED_DAYS))

    problems = [] if endpoint.max_workers else [paused(endpoint.name)]
    of_the_workers = read(
        "The logs", lambda: _problem_of(api, live, workers, has_waiting_jobs=bool(jobs and jobs.get("inQueue")))
    )
    of_the_build = read("The builds", lambda: _failed_build(api, live))
    return Status(
        release=_without_values(releases[0]) if releases else None,
        workers=None if everyone is None else dict(Counter(worker["status"].lower() for worker in workers)),
        stale_workers=len(everyone or ()) - len(workers),
        jobs=jobs,
        last_day=last_day,
        usd=None if days is None else round(sum(day["totalAmount"] for day in days), 2),
        problems=[*problems, *filter(None, (of_the_workers, of_the_build))],
        unread=unread,
    )


def _jobs(api: RunPodApi, live: LiveEndpoint) -> dict[str, int]:
    with live.client(api.key) as client:
        return dict(client.ask("/health")["jobs"])


def _last_day(requests: list[Json], cold_starts: list[Json]) -> LastDay:
    count = sum(hour["requests"] for hour in requests)
    starts = sum(hour["count"] for hour in cold_starts)
    mean_wait_s, longest_wait_s = _mean_and_longest_s([hour.get("delayTimeMs") or {} for hour in requests], count)
    mean_start_s, longest_start_s = _mean_and_longest_s([hour.get("durationMs") or {} for hour in cold_starts], starts)
    return LastDay(
        requests=count,
        failed=sum(hour["failed"] for hour in requests),
        mean_wait_s=mean_wait_s,
        longest_wait_s=longest_wait_s,
        cold_starts=starts,
        mean_start_s=mean_start_s,
        longest_start_s=longest_start_s,
    )


def _mean_and_longest_s(hours_ms: list[Json], count: int) -> tuple[float, float]:
    total_ms = sum(hour.get("total", 0) for hour in hours_ms)
    longest_ms = max((hour.get("max", 0) for hour in hours_ms), default=0)
    return round(total_ms / max(1, count) / 1000, 2), longest_ms / 1000


def _failed_build(api: RunPodApi, live: LiveEndpoint) -> Failure | None:
    """Only an endpoint that was made from GitHub has builds."""
    try:
        build = api.latest_build(live.id)
    except RefusalError as refused:
        if refused.http_status in (httpx2.codes.BAD_REQUEST, httpx2.codes.NOT_FOUND):
            return None
        raise
    if not (build and build["status"].endswith("FAILED")):
        return None
    commit = (build.get("commitHash") or build["id"])[:7]
    message = (
        f"The GitHub build of {commit} ended as {build['status']}: {quoted(build.get('error') or 'no reason', 600)}."
    )
    fix = "The endpoint still runs the build before it. Read its log in RunPod's console, and publish a new release."
    return Failure(Code.INVALID_CONFIG, message, fix)


def _without_values(release: Json) -> Json:
    """They hold the variables, and so the secrets."""
    changed = [entry["field"] for entry in release["diff"]]
    return {"version": release.get("version"), "created_at": release["createdAt"], "changed": changed}


def _problem_of(api: RunPodApi, live: LiveEndpoint, workers: list[Json], *, has_waiting_jobs: bool) -> Failure | None:
    if are_all_throttled(workers):  # an idle endpoint may keep such a one
        return THROTTLED if has_waiting_jobs else None
    placed = [worker for worker in workers if worker["status"] != "THROTTLED"]
    sickest_first = sorted(placed, key=lambda worker: worker["status"] != "UNHEALTHY")
    cause = first_cause(api, live.id, sickest_first[:_MAX_LOGS_READ])
    if cause and cause.fault is not Fault.REQUEST and not cause.cause.healed:
        return cause
    if has_unhealthy(workers):
        message = "A worker is unhealthy, and its log shows no known cause."
        return Failure(Code.INTERNAL_ERROR, message, f"To go back, run: vllm-worker rollback {live.endpoint.name}")
    return None
