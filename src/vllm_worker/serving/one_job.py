"""One job from the command line or from test_input.json, with its result printed."""

import json
from typing import Any

from vllm_worker.failures import invalid_request
from vllm_worker.serving.delivery import work_on
from vllm_worker.serving.worker import Worker
from vllm_worker.tasks import with_helper


def read_test_input(text: str | bytes) -> Any:
    try:
        job = json.loads(text)
    except (ValueError, RecursionError) as error:
        fix = """Pass one job in single quotes, such as '{"input": {"prompt": "Hello"}}'."""
        where = f" at line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise invalid_request(f"The test input is not valid JSON{where}.", fix) from None
    return job.get("input", job) if isinstance(job, dict) else job


async def run_one_job(job_input: Any, worker: Worker) -> int:
    async def discard_chunk(job_id: str, body: bytes) -> None:
        """The result repeats it."""

    async def stop_on_signal() -> None:
        await worker.ending.wait()
        if worker.supervisor.failure is None:
            worker.runner.stop()

    end = await with_helper(work_on("test", job_input, worker, discard_chunk), stop_on_signal)
    status = "FAILED" if end.is_a_failure else "COMPLETED"
    print(json.dumps({"status": status} | json.loads(end.body), indent=2, ensure_ascii=False))
    return int(end.is_a_failure)
