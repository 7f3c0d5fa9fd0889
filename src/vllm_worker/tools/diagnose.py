"""`vllm-worker diagnose`. Exits with 1 if the log shows no known cause."""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from vllm_worker.config.values import decode_text
from vllm_worker.diagnosis.pasted_log import diagnose_log
from vllm_worker.failures import Failure, invalid_request
from vllm_worker.logs import redact


def run(args: Namespace) -> int:
    if args.endpoint is None:
        failure = diagnose_log(_read(args.file))
        unknown = "The log shows no known cause. Include it from the first ERROR or Traceback line on."
    else:
        failure, unknown = _diagnose_endpoint(args.endpoint)
    if args.json:
        print(redact(json.dumps(failure.to_dict() if failure else {"code": None, "message": unknown}, indent=2)))
    else:
        print(redact(failure.to_text() if failure else unknown))
    return int(failure is None)


def _read(file: str) -> str:
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        fix = "Name a log file, or - for standard input."
        raise invalid_request(f"Cannot read {file}: {error.strerror}.", fix) from None
    return decode_text(content).replace("\0", "").replace("\N{NO-BREAK SPACE}", " ")


def _diagnose_endpoint(typed: str) -> tuple[Failure | None, str]:
    """Returns the first cause that a worker's log shows, and what to say if there is none."""
    from vllm_worker.tools.runpod_api import RunPodApi, endpoint_id

    endpoint = endpoint_id(typed)
    with RunPodApi() as api:
        workers = sorted(api.workers(endpoint), key=lambda worker: worker["status"] != "UNHEALTHY")
        for worker in workers:
            failure = diagnose_log(api.log(endpoint, worker["id"]))
            if failure:
                return replace(failure, details=failure.details | {"worker": worker["id"]}), ""
    if not workers:
        return None, "The endpoint has no workers now, and so no logs. Send it a job, and try again."
    states = ", ".join(worker["status"].lower() for worker in workers)
    return None, f"The logs of the endpoint's workers ({states}) show no known cause."
