"""`vllm-worker status`. It wakes no worker, and exits with 1 if something is wrong with the endpoint."""

from argparse import Namespace
from collections.abc import Iterator

from rich.console import RenderableType

from vllm_worker.commands.endpoint_text import in_the_consoles_words
from vllm_worker.commands.screen import duration, labelled, say_json, show
from vllm_worker.endpoint import live
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.live import LiveEndpoint
from vllm_worker.endpoint.settings import Json
from vllm_worker.endpoint.status import BILLED_DAYS, LastDay, Status, read_status

_SETTINGS_SHOWN = ("Image", "Start command", "GPUs per worker", "Network volume", "Global volume", "Cached model")
_JOBS = {"inQueue": "waiting", "inProgress": "running", "completed": "completed", "failed": "failed"}


def run(args: Namespace) -> int:
    with RunPodApi() as api:
        found = live.existing(api, args.name)
        status = read_status(api, found)
    if args.json:
        say_json(_as_json(found, status))
    else:
        show(_lines(found, status))
    return int(bool(status.problems))


def _as_json(found: LiveEndpoint, status: Status) -> Json:
    endpoint = found.endpoint
    return {
        "id": found.id,
        "name": endpoint.name,
        "url": found.url,
        "image": endpoint.image,
        "model": endpoint.settings.get("MODEL_NAME"),
        "release": status.release,
        "paused": not endpoint.max_workers,
        "min_workers": endpoint.min_workers,
        "max_workers": endpoint.max_workers,
        "workers": status.workers,
        "stale_workers": status.stale_workers,
        "jobs": status.jobs,
        "last_24_hours": status.last_day and vars(status.last_day),
        f"usd_last_{BILLED_DAYS}_days": status.usd,
        "problems": [problem.to_dict() for problem in status.problems],
        "unread": status.unread,
    }


def _lines(found: LiveEndpoint, status: Status) -> Iterator[RenderableType]:
    endpoint = found.endpoint
    settings = in_the_consoles_words(endpoint)
    rows = {"Release": _release(status.release), "Model": endpoint.settings.get("MODEL_NAME", "")}
    rows |= {label: settings[label] for label in _SETTINGS_SHOWN}
    rows["Scaling"] = settings["Workers"]
    if endpoint.has_idle_timeout:
        rows["Scaling"] += f", idle for {endpoint.idle_timeout} s"
    rows["Workers"] = _workers(status)
    if status.jobs is not None:
        rows["Jobs"] = ", ".join(f"{status.jobs.get(key, 0):,} {words}" for key, words in _JOBS.items())
    if status.last_day:
        rows |= _last_day(status.last_day)
    if status.usd is not None:
        rows["Spending"] = f"${status.usd:,.2f} in the last {BILLED_DAYS} days, by RunPod's bill"

    yield f"{endpoint.name}, a {settings['Endpoint type'].lower()} at {found.url}\n"
    yield labelled(rows, indent="  ")
    yield ""
    yield from status.unread
    yield from (problem.to_text() for problem in status.problems)
    if not (status.problems or status.unread):
        yield "Nothing is known to be wrong. `vllm-worker smoke` would start a worker and try it."


def _release(release: Json | None) -> str:
    if release is None:
        return ""
    when = release["created_at"][:16].replace("T", " ")
    changed = ", ".join(field.removeprefix("template.") for field in release["changed"])
    return f"{release['version'] or 'One'} of {when} UTC{changed and f', which changed {changed}'}"


def _last_day(day: LastDay) -> dict[str, str]:
    rows = {"Last 24 hours": f"{day.requests:,} requests, {day.failed:,} failed; {day.cold_starts:,} cold starts"}
    if day.requests:
        rows["A request waits"] = f"{duration(day.mean_wait_s)} on average, {duration(day.longest_wait_s)} at most"
    if day.cold_starts:
        rows["A start takes"] = f"{duration(day.mean_start_s)} on average, {duration(day.longest_start_s)} at most"
    return rows


def _workers(status: Status) -> str:
    if status.workers is None:
        return ""
    states = [f"{count} {state}" for state, count in sorted(status.workers.items())]
    if status.stale_workers:
        states.append(f"{status.stale_workers} of an older release")
    return ", ".join(states) or "none"
