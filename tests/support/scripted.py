"""The real worker in this process, around an engine that only notes what it is asked. It starts in milliseconds."""

import asyncio
import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web

from tests.support.models import repo_files, write_files
from vllm_worker.config.deployment import read_deployment
from vllm_worker.engine.client import Client
from vllm_worker.engine.engine import Engine
from vllm_worker.engine.protocol import Facts
from vllm_worker.model.parts import find_parts
from vllm_worker.serving.delivery import work_on
from vllm_worker.serving.worker import Worker
from vllm_worker.supervision.supervisor import Supervisor

USAGE = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
REPLY = {"id": "reply", "choices": [{"index": 0, "text": "Hi", "finish_reason": "stop"}], "usage": USAGE}
FACTS = Facts(2048, 8, 8192, True, ("generate",), vocabulary=1000)


class Scripted:
    def __init__(self):
        self.requests = []  # the route, the body and the headers of each
        self.chunks = []
        self.answer = lambda request: web.json_response(REPLY)
        self.worker = None

    @property
    def body(self):
        return self.requests[-1][1]

    async def handle(self, request):
        content = await request.read()
        self.requests.append((request.path, json.loads(content) if content else None, request.headers))
        answer = self.answer(request)
        return await answer if asyncio.iscoroutine(answer) else answer

    async def run(self, job_input):
        """Gives the job's one output, or its failure."""

        async def post_chunk(job_id, body):
            self.chunks.append(json.loads(body)["output"])

        end = json.loads((await work_on("job", job_input, self.worker, post_chunk)).body)
        return json.loads(end["error"]) if "error" in end else end["output"][0]


@contextlib.asynccontextmanager
async def scripted(schema, serve=None, facts=FACTS, metadata=None, tools_refusal=None, **env):
    """`serve` is the way in. With none, jobs go through `run`."""
    world = Scripted()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        model = write_files(Path(folder, "model"), repo_files())
        env = {"MODEL_NAME": str(model), "OPENAI_SERVED_MODEL_NAME_OVERRIDE": "m"} | env
        deployment = read_deployment(env, schema)
        runner = web.ServerRunner(web.Server(world.handle, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        await web.UnixSite(runner, Path(folder, "s")).start()
        process = SimpleNamespace(client=Client(Path(folder, "s")), facts=facts, usage_listeners={})
        process.watch = lambda *_, **__: asyncio.Future()
        process.is_down = lambda: asyncio.sleep(0, False)
        process.output = SimpleNamespace(measured={})
        engine = Engine(
            process=process,
            deployment=deployment,
            schema=schema,
            metadata=replace(find_parts(deployment).metadata, **metadata or {}),
            options=deployment.options,
            tools_refusal=tools_refusal,
        )
        launcher = SimpleNamespace(launch=lambda _: asyncio.sleep(0, engine), close=process.client.close, choices=[])
        launcher.preparer = SimpleNamespace(prepare=lambda: asyncio.sleep(0))
        world.worker = Worker(Supervisor(launcher, deployment.settings), deployment.settings, deployment.env)
        world.main = asyncio.create_task(world.worker.run(serve or (lambda worker: worker.ending.wait())))
        try:
            yield world
        finally:
            world.worker.end()
            await world.main
            await runner.cleanup()
