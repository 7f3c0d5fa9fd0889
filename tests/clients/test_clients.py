"""LiteLLM and LangChain against the local endpoint. `make test-clients` makes their environment and runs this."""

import json

import pytest

from tests.support import ROOT, SMOLLM2
from tests.support.endpoint import chat, completion, deployed
from tests.support.processes import run

LITELLM = """
import litellm
ask = dict(model="openai/" + model, api_base=url + "/openai/v1", api_key="unused", temperature=0, max_tokens=12,
           messages=[{"role": "user", "content": "Say hello."}])
reply = litellm.completion(**ask)
streamed = "".join(chunk.choices[0].delta.content or "" for chunk in litellm.completion(**ask, stream=True))
try:
    litellm.completion(**ask | {"temperature": -1})
except litellm.BadRequestError as error:
    result = [reply.choices[0].message.content, streamed, error.status_code]
"""
LANGCHAIN = """
from langchain_runpod import ChatRunPod, RunPod
where = dict(endpoint_id="local", api_base=url + "/v2", api_key="unused", temperature=0, max_tokens=12)
reply = ChatRunPod(**where).invoke("Say hello.")
result = [reply.content, reply.usage_metadata["output_tokens"], RunPod(**where).invoke("User: Say hello.")]
"""


@pytest.fixture(scope="module")
def endpoint(smollm2_folder):
    with deployed({"MODEL_NAME": SMOLLM2}) as endpoint:
        yield endpoint


def result_of(script, endpoint):
    program = f"import json\nurl, model = {endpoint.url!r}, {SMOLLM2!r}\n{script}\nprint('RESULT', json.dumps(result))"
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}
    output = run(ROOT / ".venv-clients/bin/python", "-c", program, env=offline)
    return json.loads(output.partition("RESULT ")[2].splitlines()[0])


def test_litellm(endpoint):
    expected = endpoint.output(chat("Say hello."))["choices"][0]["message"]["content"]
    assert result_of(LITELLM, endpoint) == [expected, expected, 400]


def test_langchain_reads_the_old_keys(endpoint):
    expected = endpoint.output(completion("User: Say hello."))
    text = expected["choices"][0]["text"]
    assert result_of(LANGCHAIN, endpoint) == [text, expected["usage"]["completion_tokens"], text]
