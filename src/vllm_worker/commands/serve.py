"""`vllm-worker serve`, which is also handler.py. Imports wait until vLLM's have begun."""

import os
import shlex
from argparse import Namespace
from pathlib import Path

from vllm_worker.config import start_command
from vllm_worker.engine.spawner import Spawner
from vllm_worker.failures import Code, Failure

_TEST_INPUT_FILE = Path("test_input.json")  # the SDK's convention


def run(args: Namespace) -> int:
    words = args.start_command
    if words:
        is_unsplit = len(words) == 1
        os.environ[start_command.VARIABLE] = words[0] if is_unsplit else shlex.join(words)
    spawner = Spawner(os.environ)

    from vllm_worker.config.deployment import worker_settings
    from vllm_worker.serving.ways_in import serve_http, serve_queue

    settings = worker_settings(os.environ, spawner.schema)
    if args.test_input is None and settings.worker_mode == "http":
        serve_http(spawner)
    if args.test_input is None and "RUNPOD_WEBHOOK_GET_JOB" in os.environ:
        return serve_queue(spawner)
    if args.test_input is None and not _TEST_INPUT_FILE.exists():
        raise Failure(
            Code.INVALID_CONFIG,
            "This is not a RunPod queue worker: RUNPOD_WEBHOOK_GET_JOB is not set.",
            "Set WORKER_MODE=http on a Pod or a load-balancing endpoint. "
            "On your own machine, run vllm-worker local, or pass --test_input JSON.",
        )

    from vllm_worker.serving.one_job import read_test_input, run_one_job
    from vllm_worker.serving.worker import run_worker

    job_input = read_test_input(_TEST_INPUT_FILE.read_bytes() if args.test_input is None else args.test_input)
    run_worker(spawner, lambda worker: run_one_job(job_input, worker))
