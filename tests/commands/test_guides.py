"""The guides' commands, run as they stand against the stand-in for RunPod's API."""

import copy
import json
import shlex

import pytest

from benchmarks.families import FP8_IN_BLOCKS
from tests.support import ROOT
from tests.support.hub import COMMIT, Repo
from tests.support.manual import blocks
from tests.support.models import QWEN3_30B_A3B, adapter, llama, repo_files, safetensors_header
from vllm_worker.endpoint import file as endpoint_file

QWEN3_8B = llama(36, 4096, 12288, 32, 8, 151936, 40960)
QWEN3_8B_PARAMETERS = 8_190_735_360


@pytest.fixture(autouse=True)
def qwen(hub, tmp_path, monkeypatch):
    header, size = safetensors_header({"model.weight": ("BF16", [QWEN3_8B_PARAMETERS])})
    files = repo_files(QWEN3_8B, **{"model.safetensors": header})
    hub.repos["Qwen/Qwen3-8B"] = Repo(files, sizes={"model.safetensors": len(header) + size})
    monkeypatch.chdir(tmp_path)


def run_lines(command, text):
    for words in map(shlex.split, text.splitlines()):
        done = command(*words[1:])
        assert done.code == 0, done.said


def test_cold_starts(command):
    ((line, shown),) = (text.split("\n", 1) for text in blocks("docs/guides/cold-starts.md", "console"))
    assert shown in command(*line.split()[2:]).out


def test_upgrading(api, prod, command):
    staging, upgrade, roll_back, rotate = blocks("docs/deploying.md", "sh", "Upgrading")
    del prod["env"]["TEAM"]
    before = copy.deepcopy(prod)
    run_lines(command, staging)
    assert (prod, api.endpoints[-1]["name"], api.endpoints[-1]["image"]) == (before, "staging", "example/worker:v0.5.0")
    run_lines(command, upgrade)
    assert prod == before | {"image": "example/worker:v0.5.0"}
    run_lines(command, roll_back)
    assert prod == before
    run_lines(command, rotate)
    assert prod["env"] == before["env"] | {"HF_TOKEN": "{{ RUNPOD_SECRET_hf2 }}"}


def test_the_load_balancer(api, command):
    (line,) = blocks("docs/deploying.md", "sh", "On a load balancer")
    run_lines(command, f"{line.strip()} --yes --max-workers 0")
    (made,) = api.endpoints
    assert (made["type"], made["ports"], made["env"]["PORT_HEALTH"]) == ("LOAD_BALANCER", ["80/http"], "80")
    assert made["scaling"]["requestCount"] > 1

    run_lines(command, "vllm-worker deploy Qwen/Qwen3-8B --name chat --yes --max-workers 0 --env SEED=1")
    assert made["env"].items() >= {"WORKER_MODE": "http", "SEED": "1"}.items()


def test_the_manuals_file_and_its_keys(api, command, tmp_path):
    (text,) = blocks("docs/deploying.md", "yaml")
    (tmp_path / "endpoint.yaml").write_text(text.replace("COMMIT", COMMIT).replace("max_workers: 3", "max_workers: 0"))
    run_lines(command, "vllm-worker deploy --file endpoint.yaml --yes\nvllm-worker deploy --file endpoint.yaml --diff")
    (made,) = api.endpoints
    assert (made["registry"], made["gpu"]["pools"], made["disk"]) == ("6n2k", ["ADA_24", "AMPERE_48"], 39)

    page = (ROOT / "docs/deploying.md").read_text()
    assert [key for key in (*endpoint_file._SINGLE, *endpoint_file._LISTED) if f"`{key}`" not in page] == []


def test_the_coders_endpoint(hub, command):
    line = blocks("docs/guides/coding-agents.md", "console")[0].replace("\\\n", "")
    _, *words = shlex.split(line.replace("IMAGE", "example/worker:v0.5.0"))
    template = {"chat_template": "{{ tools }}<tool_call><function=f><parameter=p></parameter></function></tool_call>"}
    header, size = safetensors_header({"model.weight": ("F8_E4M3", [30_500_000_000])})
    config = QWEN3_30B_A3B | {"max_position_embeddings": 262144, "quantization_config": FP8_IN_BLOCKS}
    files = repo_files(config, **{"model.safetensors": header, "tokenizer_config.json": json.dumps(template).encode()})
    hub.repos[words[1]] = Repo(files, sizes={"model.safetensors": len(header) + size})

    made = json.loads(command(*words, "--dry-run").out)
    assert made["env"].items() >= {"TOOL_CALL_PARSER": "auto", "MAX_MODEL_LEN": "131072"}.items()
    assert (made["workers"]["max"], made["workers"]["idleTimeout"]) == (1, 300)


def test_a_fine_tune_in_a_private_repo_and_on_a_volume(api, hub, command):
    in_a_repo, on_a_volume = blocks("docs/guides/fine-tunes.md", "sh")
    upload, deploy = in_a_repo.splitlines()
    hub.repos[upload.split()[2]] = Repo(adapter(width=4096, base_model_name_or_path="Qwen/Qwen3-8B"), private=True)
    unchecked = ("--yes", "--max-workers", "0")

    done = command(*deploy.split()[1:], *unchecked, HF_TOKEN=hub.token)
    assert done.code == 0, done.said
    env = api.endpoints.pop()["env"]
    assert (env["MODEL_REVISION"], env["BASE_MODEL_REVISION"]) == (COMMIT, COMMIT)
    assert env["HF_TOKEN"].startswith("{{ RUNPOD_SECRET_")

    done = command(*on_a_volume.replace("VOLUME_ID", "volume").split()[1:], *unchecked)
    assert done.code == 0, done.said
    assert api.endpoints.pop()["env"]["MODEL_NAME"] == "/runpod-volume/output"
