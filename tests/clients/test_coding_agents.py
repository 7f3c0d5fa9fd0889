"""The set-ups of the guide to coding agents. `make test-clients` runs this where there is no network but loopback."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.real.test_agents import world  # noqa: F401
from tests.support import ROOT
from tests.support.endpoint import deployed, over_http
from tests.support.manual import blocks

GUIDE = "docs/guides/coding-agents.md"
GUIDES_URL = "https://api.runpod.ai/v2/ENDPOINT_ID/openai"
MODULES = ROOT / ".venv-agents/node_modules"
# No install script has linked the first two.
PROGRAMS = (
    "@anthropic-ai/claude-code-linux-x64",
    "opencode-linux-x64/bin",
    ".bin",
)
QUESTION = "What is in note.txt?"
NOTE = "Marmalade-4711"
ANSWER = "The note is about jam."
WORKER_ID = "the-last-worker"


@pytest.fixture(scope="module", params=["queue", "http"])
def endpoint(request, world):  # noqa: F811
    """Gives its URL, and on a queue the workers that callers have asked for."""
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"], "these agents call home"
    files = world.repos["org/base"].files
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"max_position_embeddings": 131072}).encode()
    env = world.env | {"SERVED_MODEL_NAME": "coder", "MAX_MODEL_LEN": "131072", "TOOL_CALL_PARSER": "auto"}
    if request.param == "http":
        with over_http(env) as url:
            yield url, None
    else:
        with deployed(env) as queue:
            yield f"{queue.url}/openai", queue.workers_asked_for


@pytest.fixture
def home():
    """Codex makes no sandbox for a home in the system's temporary folder."""
    with tempfile.TemporaryDirectory(dir=MODULES.parent) as folder:
        yield Path(folder)


def claude_code(home, url):
    (exports,) = blocks(GUIDE, "sh")
    command = exports.replace(GUIDES_URL, url)
    command += f"claude --allowedTools Read --output-format json --print '{QUESTION}'"
    return command, {"name": "Read", "arguments": {"file_path": f"{home}/note.txt"}}


def codex(home, url):
    (config,) = blocks(GUIDE, "toml")
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(config.replace(GUIDES_URL, url))
    command = f"codex exec --skip-git-repo-check '{QUESTION}'"
    return command, {"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}


def opencode(home, url):
    (config,) = blocks(GUIDE, "json")
    (home / "opencode.json").write_text(config.replace(GUIDES_URL, url))
    return f"opencode run '{QUESTION}'", {"name": "read", "arguments": {"filePath": f"{home}/note.txt"}}


@pytest.mark.parametrize("agent", [claude_code, codex, opencode])
def test_the_agent_reads_a_file_with_its_tool_and_answers(endpoint, world, home, agent):  # noqa: F811
    url, workers_asked_for = endpoint
    (home / "note.txt").write_text(NOTE)
    command, call = agent(home, url)
    calling = f"<think>I should look.</think><tool_call>\n{json.dumps(call)}\n</tool_call>"
    world.script.write_text(json.dumps({NOTE: f"<think></think>{ANSWER}", "": calling}))

    path = os.pathsep.join([*(str(MODULES / folder) for folder in PROGRAMS), os.environ["PATH"]])
    env = {"PATH": path, "HOME": str(home), "RUNPOD_API_KEY": "unused", "WORKER_ID": WORKER_ID}
    if workers_asked_for is not None:
        workers_asked_for.clear()
    in_time = ["timeout", "90", "bash", "-ec", command]  # an agent whose tool fails would go on for ever
    done = subprocess.run(in_time, env=env, cwd=home, input="", capture_output=True, text=True)

    assert (done.returncode, ANSWER in done.stdout) == (0, True), done.stdout + done.stderr
    if agent is claude_code:  # it alone reports its limits
        assert json.loads(done.stdout)["modelUsage"]["coder"]["contextWindow"] == 131072
    assert workers_asked_for in (None, {WORKER_ID})


def test_the_guide_names_the_versions_that_ran():
    for package in ("@anthropic-ai/claude-code", "@openai/codex", "opencode-ai"):
        version = json.loads((MODULES / package / "package.json").read_text())["version"]
        assert re.search(rf" {re.escape(version)}\b", (ROOT / GUIDE).read_text())
