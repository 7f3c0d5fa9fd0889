"""The agent guide's recipes. `make test-clients` installs the frameworks and runs this."""

import json

import pytest

from tests.real.test_agents import CALL, endpoint, world  # noqa: F401
from tests.support import ROOT
from tests.support.manual import blocks, guide
from tests.support.processes import run

HOME = ROOT / ".venv-agents"
PYTHON = (HOME / "bin/python", "-c")
NODE = ("node", "--input-type=module", "--eval")
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
(VERCEL,) = blocks("docs/guides/agent.md", "js")
ON_RESPONSES = VERCEL.replace("runpod.chat(", "providerOptions: { openai: { store: false } }, model: runpod(")
RECIPES = {
    "pydantic-ai": (PYTHON, guide("agent")[1]),
    "OpenAI Agents SDK": (PYTHON, guide("agent")[2]),
    "Vercel AI SDK": (NODE, VERCEL),
    "Vercel AI SDK on /v1/responses": (NODE, ON_RESPONSES.replace("model: providerOptions", "providerOptions")),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_agent_calls_its_tool_and_answers(endpoint, world, name):  # noqa: F811
    interpreter, text = RECIPES[name]
    world.script.write_text(json.dumps([CALL, "<think></think>It is 21 degrees in Paris."]))
    local = text.replace("https://api.runpod.ai/v2/ENDPOINT_ID", endpoint.url).replace("Qwen/Qwen3-8B", "org/base")

    printed = run(*interpreter, local, env=NO_TELEMETRY | {"RUNPOD_API_KEY": "unused"}, cwd=HOME)
    assert "It is 21 degrees in Paris." in printed.splitlines()
