"""What an operator learns of a job: its line in the log, and `worker` in its result. Never its content."""

import os
import socket
import time
from dataclasses import dataclass
from typing import Any

from vllm_worker.failures import Failure
from vllm_worker.jobs.calls import Call
from vllm_worker.logs import log


@dataclass
class Timing:
    began_s: float
    admitted_s: float | None = None
    first_token_s: float | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    replays: int = 0
    model: str | None = None  # or the adapter; only a name that was served
    reply_id: str | None = None

    def milliseconds(self) -> dict[str, int]:
        now_s = time.monotonic()
        admitted_s = self.admitted_s or now_s
        spans_s = {"wait_ms": admitted_s - self.began_s, "total_ms": now_s - self.began_s}
        if self.first_token_s:
            spans_s["first_token_ms"] = self.first_token_s - admitted_s
        return {name: round(1000 * seconds) for name, seconds in spans_s.items()}


def worker_report(timing: Timing, gpu: str) -> dict[str, Any]:
    worker_id = os.environ.get("RUNPOD_POD_ID") or socket.gethostname()
    return {"id": worker_id, "gpu": gpu, "replays": timing.replays} | timing.milliseconds()


def log_job(job_id: str, outcome: str, call: Call | None, timing: Timing | None, failure: Failure | None) -> None:
    fields: dict[str, Any] = {"route": call and call.route}
    if timing:
        fields |= {"reply_id": timing.reply_id, "model": timing.model, "tokens_in": timing.prompt_tokens}
        fields |= {"tokens_out": timing.tokens, "replays": timing.replays} | timing.milliseconds()
    fields["reason"] = failure and failure.loggable_reason
    fields = {name: value for name, value in fields.items() if value is not None}
    pairs = " ".join(f"{name}={value!r}" for name, value in fields.items())
    log.info(
        "job %r %s: %s",
        job_id[:64],
        outcome,
        pairs,
        extra={"fields": {"job": job_id[:64], "outcome": outcome} | fields},
    )
