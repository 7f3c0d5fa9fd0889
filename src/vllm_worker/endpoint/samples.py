"""A small request for each task that a model can have, and how a user would send it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from vllm_worker.engine.trial import silence
from vllm_worker.failures import Code
from vllm_worker.jobs import routes

Keys = Literal["none", "runpods", "both"]  # the second is the worker's own API_KEY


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


def how_to_call(sample: Sample, url: str, model: str, keys: Keys = "none", *, has_queue: bool = True) -> str:
    imports = "from openai import OpenAI"
    credentials = 'api_key="unused"'
    headers = ""
    if keys != "none":
        imports = f"import os\n{imports}"
        credentials = 'api_key=os.environ["RUNPOD_API_KEY"]'
        headers = ' -H "Authorization: Bearer $RUNPOD_API_KEY" -H "Content-Type: application/json"'
    if keys == "both":
        credentials += ', default_headers={"x-api-key": os.environ["API_KEY"]}'
    client = f'client = OpenAI(base_url="{url}/openai/v1", {credentials})'
    python = f"{imports}\n{client}\n{sample.python.replace('MODEL', json.dumps(model))}\n"
    if not has_queue:
        return python
    job = sample.job | ({"body": {"file": "https://example.com/speech.wav"}} if "file" in sample.body else {})
    return f"curl -s {url}/runsync{headers} -d '{json.dumps({'input': job})}'\n\n{python}"
