"""`vllm-worker serve`, which is also handler.py, and `vllm-worker http`. Imports wait until vLLM's have begun."""

import os
from argparse import Namespace
from pathlib import Path
from typing import NoReturn

from vllm_worker.engine.spawner import Spawner
from vllm_worker.failures import Code, Failure

_TEST_INPUT_FILE = Path("test_input.json")  # the SDK's convention


def run(args: Namespace) -> int:
    spawner = Spawner(os.environ)

    from vllm_worker.config.deployment import worker_settings

    settings = worker_settings(os.environ, spawner.schema)
    if args.test_input is None and settings.worker_mode == "http":
        serve_http(spawner)
    if args.test_input is None and "RUNPOD_WEBHOOK_GET_JOB" in os.environ:
        return _serve_queue(spawner)
    if args.test_input is None and not _TEST_INPUT_FILE.exists():
        raise Failure(
            Code.INVALID_CONFIG,
            "This is not a RunPod queue worker: RUNPOD_WEBHOOK_GET_JOB is not set.",
            "Set WORKER_MODE=http on a Pod or a load-balancing endpoint. "
            "On your own machine, run vllm-worker local, or pass --test_input JSON.",
        )

    from vllm_worker.serving.delivery import read_test_input, run_one_job
    from vllm_worker.serving.worker import run_worker

    job_input = read_test_input(_TEST_INPUT_FILE.read_bytes() if args.test_input is None else args.test_input)
    run_worker(spawner, lambda worker: run_one_job(job_input, worker))


def _serve_queue(spawner: Spawner) -> int:
    from vllm_worker.serving import sdk
    from vllm_worker.serving.queue import Dispatcher
    from vllm_worker.serving.worker import run_worker

    def dispatch() -> NoReturn:
        run_worker(spawner, lambda worker: Dispatcher(worker, sdk.JobApi()).run())

    sdk.start(dispatch)
    return 0


def run_http(args: Namespace) -> int:
    os.environ["WORKER_MODE"] = "http"
    serve_http(Spawner(os.environ), args.host, args.port)


def serve_http(spawner: Spawner, host: str | None = None, port: int | None = None) -> NoReturn:
    from vllm_worker.serving.http import HttpServer
    from vllm_worker.serving.worker import run_worker

    run_worker(
        spawner,
        lambda worker: HttpServer(worker).run(host or worker.settings.http_host, port or worker.settings.port),
    )
