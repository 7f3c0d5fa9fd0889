"""Runs the worker behind RunPod's queue, or behind plain HTTP. Each imports only what it needs."""

from typing import NoReturn

from vllm_worker.engine.spawner import Spawner
from vllm_worker.serving.worker import Worker, run_worker


def serve_queue(spawner: Spawner) -> int:
    from vllm_worker.serving import sdk
    from vllm_worker.serving.queue import Dispatcher

    async def serve(worker: Worker) -> None:
        await Dispatcher(worker, sdk.JobApi(worker.clock, worker.tasks, worker.settings.max_request_bytes)).run()

    def dispatch() -> NoReturn:
        run_worker(spawner, serve)

    sdk.start(dispatch)
    return 0


def serve_http(spawner: Spawner, port: int | None = None) -> NoReturn:
    from vllm_worker.serving.http import HttpServer

    run_worker(spawner, lambda worker: HttpServer(worker).run(worker.settings.port if port is None else port))
