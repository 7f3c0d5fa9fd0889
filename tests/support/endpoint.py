"""The real worker behind the local endpoint, and a plain client for it."""

import asyncio
import contextlib
import json
import re
import threading

import httpx2
import openai
from aiohttp import web

from benchmarks.rig import free_port
from tests.support.processes import HANDLER, Product, wait_until
from vllm_worker.local.endpoint import local_endpoint, worker_environment


@contextlib.contextmanager
def in_thread(server):
    """Enters an async context manager on a loop of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.asynccontextmanager
async def serving(handler):
    """Gives the URL of a loopback server that sends every request to `handler`."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


class Deployed:
    def __init__(self):
        self.interfere = None  # an aiohttp middleware, while a test wants the job API to misbehave
        self.pinged_ids = set()
        self.workers_asked_for = set()

    def attach(self, url, worker):
        self.url, self.worker = url, worker
        self.http = httpx2.Client(base_url=url, timeout=180)
        self.openai = openai.OpenAI(base_url=f"{url}/openai/v1", api_key="unused", max_retries=0)

    def submit(self, job_input, **beside):
        return self.http.post("/run", json={"input": job_input, **beside}).json()["id"]

    def status(self, job_id):
        return self.http.get(f"/status/{job_id}").json()

    def wait(self, job_id):
        def ended():
            job = self.status(job_id)
            return job["status"] not in ("IN_QUEUE", "IN_PROGRESS") and job

        return wait_until(ended, 500)  # a job may sit through several restarts of plain vLLM

    def run(self, job_input):
        return self.wait(self.submit(job_input))

    def output(self, job_input):
        job = self.run(job_input)
        assert job["status"] == "COMPLETED", job
        (item,) = job["output"]
        return item

    def failure(self, job_input):
        return failure_of(self.run(job_input))

    def chunks(self, job_id):
        while True:
            batch = self.http.get(f"/stream/{job_id}").json()
            yield from (chunk["output"] for chunk in batch["stream"])
            if batch["status"] not in ("IN_QUEUE", "IN_PROGRESS"):
                return

    def engine_gauge(self, name):
        lines = self._engine_metrics().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def _engine_metrics(self):
        """From vLLM's socket, as a job would have to wait for a slot."""
        socket_path = re.findall(r"server on unix:(\S+sock)", self.worker.log)[-1]
        with httpx2.Client(transport=httpx2.HTTPTransport(uds=socket_path)) as client:
            return client.get("http://engine/metrics").text


@contextlib.contextmanager
def deployed(env, command=HANDLER):
    endpoint = Deployed()

    @web.middleware
    async def hook(request, handler):
        endpoint.pinged_ids.update(request.query.get("job_id", "").split(","))
        if request.method == "POST" and "/openai/" in request.path:
            endpoint.workers_asked_for.add(request.headers.get("X-Runpod-Worker-Id"))
        interfere = endpoint.interfere if request.path.startswith("/worker/") else None
        return await (interfere(request, handler) if interfere else handler(request))

    with (
        in_thread(local_endpoint(middlewares=[hook])) as local,
        Product(command, worker_environment(local.url) | {"SHUTDOWN_GRACE_PERIOD": "1"} | env) as worker,
    ):
        endpoint.attach(local.url, worker)
        with endpoint.http, endpoint.openai:
            yield endpoint


def failure_of(job):
    assert job["status"] == "FAILED", job
    assert "Traceback" not in job["error"]
    return json.loads(job["error"])


def events_in(chunks):
    """The data of each SSE event. Every chunk must hold whole events."""
    events = []
    for chunk in chunks:
        assert chunk.endswith("\n\n")
        texts = [line.removeprefix("data: ") for line in chunk.split("\n") if line.startswith("data: ")]
        events += [text if text == "[DONE]" else json.loads(text) for text in texts]
    return events


def text_in(events):
    choices = (choice for event in events if isinstance(event, dict) for choice in event.get("choices", ()))
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


def chat(content="Tell me a long story about a dragon.", **fields):
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 12} | fields
    return {"openai_route": "/v1/chat/completions", "openai_input": body}


def completion(prompt="Once upon a time", **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 12} | fields
    return {"openai_route": "/v1/completions", "openai_input": body}


@contextlib.contextmanager
def over_http(env):
    """Gives the URL of the real worker in HTTP mode, once it is ready."""
    port = free_port()
    with Product(HANDLER, env | {"WORKER_MODE": "http", "PORT": str(port)}) as worker:
        worker.wait_for_log("Ready after")
        yield f"http://127.0.0.1:{port}"
