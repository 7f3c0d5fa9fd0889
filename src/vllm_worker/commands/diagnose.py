"""`vllm-worker diagnose`. Exits with 1 if the log shows no known cause."""

import sys
from argparse import Namespace
from pathlib import Path

from vllm_worker.commands.screen import say, say_json
from vllm_worker.endpoint import live
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.workers import cause_in, first_cause, of_this_release, paused
from vllm_worker.failures import Failure, invalid_request


def run(args: Namespace) -> int:
    if args.endpoint is None:
        failure = cause_in(_read(args.file))
        unknown = "The log shows no known cause. Include it from the first ERROR or Traceback line on."
    else:
        failure, unknown = _diagnose_endpoint(args.endpoint)
    if args.json:
        say_json(failure.to_dict() if failure else {"code": None, "message": unknown})
    else:
        say(failure.to_text() if failure else unknown)
    return int(failure is None)


def _read(file: str) -> str:
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        fix = "Name a log file, or - for standard input."
        raise invalid_request(f"Cannot read {file}: {error.strerror}.", fix) from None
    text = content.decode(errors="replace")  # a log is often cut in the middle of a character
    return text.replace("\0", "").replace("\N{NO-BREAK SPACE}", " ")


def _diagnose_endpoint(typed: str) -> tuple[Failure | None, str]:
    """Returns the first cause that a worker shows, and what to say if there is none."""
    with RunPodApi() as api:
        found = live.existing(api, typed)
        everyone = api.workers(found.id)
        workers = of_this_release(everyone)
        failure = first_cause(api, found.id, workers)
    if not (failure or found.endpoint.max_workers):
        return paused(found.endpoint.name), ""
    if not workers:
        which = "workers of its latest release yet, only stale ones" if everyone else "workers now, and so no logs"
        return None, f"The endpoint has no {which}. Send it a job, and try again."
    states = ", ".join(worker["status"].lower() for worker in workers)
    return failure, f"The logs of the endpoint's workers ({states}) show no known cause."
