"""`vllm-worker smoke`: a few real requests to a deployed endpoint. The first route that it serves shows its task."""

import asyncio
import json
import os
import re
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from vllm_worker.config.values import unquote
from vllm_worker.endpoint.first_day import CheckError, FirstDay, expect
from vllm_worker.engine.client import silence
from vllm_worker.failures import Code
from vllm_worker.jobs import routes, sse


@dataclass(frozen=True)
class Sample:
    route: str
    body: dict[str, Any]
    answer: Callable[[Any], str]  # from the reply; raises if it has none
    python: str  # a line for the openai client, with MODEL for the model's name

    @property
    def job(self) -> dict[str, Any]:
        return self.body if self.route == routes.COMPLETIONS else {"route": self.route, "body": self.body}


_RERANK = {"query": "What is the capital of France?", "documents": ["Bananas are yellow.", "It is Paris."]}
TEXT = Sample(
    routes.COMPLETIONS,
    {"prompt": "The capital of France is", "max_tokens": 16},
    lambda reply: reply["choices"][0]["text"],
    'reply = client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "Hello!"}])\n'
    "print(reply.choices[0].message.content)",
)
SAMPLES = (
    TEXT,
    Sample(
        "/v1/embeddings",
        {"input": "Hello!"},
        lambda reply: f"a vector of {len(reply['data'][0]['embedding'])} numbers",
        'reply = client.embeddings.create(model=MODEL, input="Hello!")\nprint(reply.data[0].embedding[:4])',
    ),
    Sample(
        "/v1/rerank",
        _RERANK,
        lambda reply: f"the best document is {reply['results'][0]['document']['text']!r}",
        f'reply = client.post("/rerank", cast_to=object, body={json.dumps(_RERANK)})\nprint(reply["results"])',
    ),
    Sample(
        "/classify",
        {"input": "What a fine day!"},
        lambda reply: f"the label {reply['data'][0]['label']!r}",
        'reply = client.post("/classify", cast_to=object, body={"input": "What a fine day!"})\nprint(reply["data"])',
    ),
    Sample(
        routes.AUDIO[0],
        {"file": silence(), "language": "en", "max_completion_tokens": 8},
        lambda reply: f"the text {reply['text']!r}, for a second of silence",
        'reply = client.audio.transcriptions.create(model=MODEL, file=open("speech.wav", "rb"))\nprint(reply.text)',
    ),
    Sample(
        "/pooling",
        {"input": "Hello!"},
        lambda reply: f"{len(reply['data'][0]['data'])} results",
        'reply = client.post("/pooling", cast_to=object, body={"input": "Hello!"})\nprint(reply["data"])',
    ),
)


def is_another_task(error: dict[str, Any]) -> bool:
    return error.get("code") == Code.INVALID_REQUEST and error.get("status") in (400, 404)


def how_to_call(sample: Sample, url: str, model: str, *, with_key: bool = False, has_queue: bool = True) -> str:
    job = sample.job | ({"body": {"file": "https://example.com/speech.wav"}} if "file" in sample.body else {})
    headers = ' -H "Authorization: Bearer $RUNPOD_API_KEY" -H "Content-Type: application/json"' if with_key else ""
    imports, key = ("import os\n", 'os.environ["RUNPOD_API_KEY"]') if with_key else ("", '"unused"')
    curl = f"curl -s {url}/runsync{headers} -d '{json.dumps({'input': job})}'\n\n" if has_queue else ""
    return (
        f"{curl}{imports}from openai import OpenAI\n"
        f'client = OpenAI(base_url="{url}/openai/v1", api_key={key})\n'
        f"{sample.python.replace('MODEL', json.dumps(model))}\n"
    )


_PROMPT = TEXT.body
_OF_A_GATEWAY = (429, 500, 502, 503, 504, 520, 524)
_PAUSES_S = (0.5, 1, 2, 4, 8)


def base_url(typed: str) -> str:
    """Takes an endpoint's id, or any of its URLs."""
    url = re.sub(r"/(run|runsync|health|openai(/v1.*)?|v1(/.*)?)$", "", unquote(typed).rstrip("/"))
    if "://" in url:
        return url
    if re.fullmatch(r"[a-z0-9]{8,}", url) and url != "localhost":
        return f"https://api.runpod.ai/v2/{url}"
    return f"{'http' if url.startswith(('localhost', '127.')) else 'https'}://{url}"


def run(args: Namespace) -> int:
    key = unquote(args.key or os.environ.get("RUNPOD_API_KEY", ""))
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return int(asyncio.run(smoke(base_url(args.url), headers, args.timeout, is_full=args.full)) is None)


async def smoke(url: str, headers: dict[str, str], timeout_s: float, *, is_full: bool = False) -> Sample | None:
    """Returns the sample of the endpoint's task, or None if a check fails."""
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=None)) as session:
        endpoint = _Endpoint(session, url)
        for check in endpoint.checks(is_full):
            began_s = time.monotonic()
            try:
                await asyncio.wait_for(check(), timeout_s)
            except (CheckError, aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
                print(f"FAILED {check.__name__}: {error if isinstance(error, CheckError) else type(error).__name__}")
                return None
            print(f"ok     {check.__name__} ({time.monotonic() - began_s:.1f} s)", flush=True)
    return endpoint.sample


class _Endpoint:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url
        self.has_queue = True
        self.sample = TEXT

    def checks(self, is_full: bool) -> Iterator[Callable[[], Awaitable[None]]]:
        """Each depends on what those before it found. The job goes first, as only it can wait out a cold start."""
        yield self.reachable
        yield self.job if self.has_queue else self.request
        if self.has_queue and self.sample is TEXT:
            yield self.streamed_job
        if self.has_queue:
            yield self.structured_failure
        yield self.models
        if self.sample is TEXT:
            yield self.openai_stream
        if is_full:
            first_day = FirstDay(self._session, self._url, self._call, self._run if self.has_queue else None)
            yield from (first_day.speed, first_day.long_streams, first_day.cancel) if self.sample is TEXT else ()
            yield first_day.report

    async def reachable(self) -> None:
        """A load balancer with no worker up yet answers 400 after two minutes, so this waits for as long as it may."""
        while True:
            async with self._session.get(f"{self._url}/health") as response:
                is_of_the_worker = '"retryable"' in await response.text()
            if is_of_the_worker or response.status not in (400, *_OF_A_GATEWAY):
                break
            print(f"       no worker is up yet (HTTP {response.status}); waiting", flush=True)
            await asyncio.sleep(_PAUSES_S[2])
        self.has_queue = "jobs" in await self._call("/health")  # otherwise it is in HTTP mode

    async def job(self) -> None:
        async def ask(sample: Sample) -> Any:
            job = await self._run(sample.job)
            error = job.get("error", job["status"])
            expect(job["status"] == "COMPLETED" or error.startswith("{"), error)
            return job["output"][0] if job["status"] == "COMPLETED" else {"error": json.loads(error)}

        await self._find_task(ask)

    async def request(self) -> None:
        async def ask(sample: Sample) -> Any:
            async with self._session.post(self._url + sample.route, json=sample.body) as response:
                return await response.json()

        await self._find_task(ask)

    async def _find_task(self, ask: Callable[[Sample], Awaitable[Any]]) -> None:
        errors = []
        for sample in SAMPLES:
            reply = await ask(sample)
            if "error" not in reply:
                self.sample = sample
                return expect(sample.answer(reply), "the answer is empty")
            errors.append(json.dumps(reply["error"]))
            expect(is_another_task(reply["error"]), errors[-1])
        raise CheckError(errors[0])

    async def streamed_job(self) -> None:
        job_id = (await self._call("/run", {"input": _PROMPT | {"stream": True}}))["id"]
        chunks: list[Any] = []
        while True:
            batch = await self._call(f"/stream/{job_id}")
            chunks += batch["stream"]
            if batch["status"] not in ("IN_QUEUE", "IN_PROGRESS"):
                break
            await asyncio.sleep(0.2)
        expect(batch["status"] == "COMPLETED" and chunks, f"it ended {batch['status']} after {len(chunks)} chunks")

    async def structured_failure(self) -> None:
        job = await self._run({"route": "/no/such/route"})
        expect(
            json.loads(job.get("error", "{}")).get("code") == Code.ROUTE_NOT_ALLOWED, "a private route was not refused"
        )

    async def models(self) -> None:
        expect((await self._call("/openai/v1/models"))["data"], "no model is listed")

    async def openai_stream(self) -> None:
        async with self._session.post(
            f"{self._url}/openai/v1/completions", json=_PROMPT | {"stream": True}
        ) as response:
            expect(response.ok, f"HTTP {response.status}")
            events = sse.Parser().feed(await response.read())
        expect(events[-1].data is None, "the stream does not end with [DONE]")
        expect(any(choice["text"] for event in events for choice in event.choices), "the answer is empty")

    async def _run(self, job_input: dict[str, Any]) -> Any:
        job = await self._call("/run", {"input": job_input})
        while job["status"] in ("IN_QUEUE", "IN_PROGRESS"):
            await asyncio.sleep(0.5)
            job = await self._call(f"/status/{job['id']}")
        return job

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """It asks again after a gateway's hiccup. At worst, that runs a tiny job twice."""
        for pause_s in _PAUSES_S:
            async with self._session.request("POST" if body else "GET", self._url + path, json=body) as response:
                text = await response.text()
            if response.status not in _OF_A_GATEWAY or response.headers.get("x-should-retry") == "false":
                break
            await asyncio.sleep(pause_s)
        expect(response.status != 401, "the key was refused; pass --key or set RUNPOD_API_KEY")
        expect(response.ok, f"HTTP {response.status} {text[:600]}")
        return json.loads(text)
