"""`vllm-worker http`. Imports wait until vLLM's have begun."""

import os
from argparse import Namespace

from vllm_worker.engine.spawner import Spawner


def run(args: Namespace) -> int:
    os.environ["WORKER_MODE"] = "http"
    if args.host:
        os.environ["HTTP_HOST"] = args.host
    spawner = Spawner(os.environ)

    from vllm_worker.serving.ways_in import serve_http

    serve_http(spawner, args.port)
