"""`--test_input`: one job, with its result printed as /status would give it."""

import asyncio
import json
from typing import Any

from vllm_worker.failures import invalid_request
from vllm_worker.serving.queued_job import work_on
from vllm_worker.serving.worker import Worker


def read_test_input(text: str | bytes) -> Any:
    try:
        job = json.loads(text)
    except (ValueError, RecursionError):
        fix = """Pass one job in single quotes, such as '{"input": {"prompt": "Hello"}}'."""
        raise invalid_request("The test input is not valid JSON.", fix) from None
    return job.get("input", job) if isinstance(job, dict) else job


async def run_one_job(job_input: Any, worker: Worker) -> int:
    async def discard_chunk(job_id: str, body: bytes) -> None:
        """The result repeats it."""

    async def stop_on_signal() -> None:
        await worker.ending.wait()
        if worker.supervisor.failure is None:
            worker.runner.stop()

    stopper = asyncio.create_task(stop_on_signal())
    outcome = json.loads(await work_on("test", job_input, worker, discard_chunk))
    stopper.cancel()
    failed = "error" in outcome
    print(json.dumps({"status": "FAILED" if failed else "COMPLETED"} | outcome, indent=2, ensure_ascii=False))
    return int(failed)
