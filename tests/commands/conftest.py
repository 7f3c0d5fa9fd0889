import json
import os
from dataclasses import dataclass

import pytest

from tests.support.hub import Repo
from tests.support.models import LLAMA3_70B, LLAMA31_8B, llama
from tests.support.runpod_api import job_urls, stand_in
from vllm_worker import cli, logs
from vllm_worker.endpoint import api as runpod_api
from vllm_worker.endpoint import client, release, rollout

QWEN3_8B = llama(36, 4096, 12288, 32, 8, 151936, 40960) | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
# It takes tools and thinks, in the way of Qwen3's.
THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system {{ tools | tojson }} <tool_call>name, arguments</tool_call>{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}"
)


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def said(self):
        """Without the breaks that fit it to the terminal."""
        return " ".join((self.out + self.err).split())


@pytest.fixture
def api(monkeypatch):
    with stand_in() as api:
        for name, value in api.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(runpod_api, "_QUIET_LOG_S", 0.2)
        monkeypatch.setattr(rollout, "_FIRST_POLL_S", 0.02)
        monkeypatch.setattr(rollout, "_SLOWEST_POLL_S", 0.02)
        monkeypatch.setattr(rollout, "_BETWEEN_LOGS_S", 0.1)
        monkeypatch.setattr(runpod_api, "_FIRST_PAUSE_S", 0.01)
        monkeypatch.setattr(client, "_POLL_S", 0.02)
        yield api


@pytest.fixture
def command(monkeypatch, capsys, own_hub):
    """Runs in this process, which is ten times as quick. With `waits=False`, no worker needs to answer."""

    def command(*arguments, waits=False, **env):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ | env)
            patch.setattr(logs, "configure", lambda: None)
            patch.setattr(logs, "_secrets", set())
            if not waits:
                patch.setattr(release, "confirm", lambda *_: None)
            return Done(cli.main([*map(str, arguments)]), *capsys.readouterr())

    return command


def repo_of(hub, name, config, files=None):
    hub.repos[name] = Repo({"config.json": json.dumps(config).encode()} | (files or {}))
    return name


@pytest.fixture
def put(own_hub):
    """Writes a file of a repo."""
    return lambda repo, name, text: own_hub.repos[repo].files.update({name: text.encode()})


@pytest.fixture
def small(own_hub):
    return repo_of(own_hub, "acme/small", LLAMA31_8B)


@pytest.fixture
def large(own_hub):
    return repo_of(own_hub, "acme/large", LLAMA3_70B)


@pytest.fixture
def thinker(own_hub):
    return repo_of(own_hub, "acme/thinker", QWEN3_8B, {"chat_template.jinja": THINKING_TEMPLATE.encode()})


@pytest.fixture
def prod(api, small):
    """An endpoint that someone has tuned in the console."""
    gpu = {"pools": ["ADA_24", "AMPERE_48", "ADA_48_PRO"], "count": 1, "minCudaVersion": "13.0"}
    env = {"MODEL_NAME": small, "MAX_MODEL_LEN": "8192", "HF_TOKEN": "{{ RUNPOD_SECRET_hf }}", "TEAM": "search"}
    settings = {"name": "prod", "type": "QUEUE", "image": "example/worker:v0.3.0", "gpu": gpu, "env": env, "disk": 50}
    scaling = {"workers": {"min": 2, "max": 6, "idleTimeout": 300}, "scaling": {"type": "QUEUE_DELAY", "queueDelay": 2}}
    return api.add(settings | scaling | {"timeout": 900_000, "flashboot": "OFF"}, job_urls("http://127.0.0.1:1"))
