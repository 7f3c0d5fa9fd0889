"""`deploy` and `diagnose --endpoint`, against a stand-in for RunPod's API with the real worker behind it."""

import json
import sys

import pytest

from tests.support.models import LLAMA3_70B
from tests.support.processes import cli, run
from tests.support.runpod_api import KEY, stand_in

IMAGE = ("--image", "example/worker:v1")
SECRET = "a-token-of-no-known-shape"
TOO_OLD = "RuntimeError: The NVIDIA driver on your system is too old (found version 12040)."


@pytest.fixture
def api():
    with stand_in() as api:
        yield api


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA3_70B))
    return str(tmp_path)


def test_one_endpoint_is_made_checked_and_updated_whatever_the_api_does(api, one_layer):
    for name in ("other", "another"):
        api.add({"name": name, "gpu": {}}, {})
    env = api.env | one_layer | {"HF_TOKEN": SECRET, "MAX_MODEL_LEN": "256"}
    api.troubles |= {"GET": [429, 503], "POST": [429, 502, "lost"]}
    done = cli("deploy", *IMAGE, "--name", "mine", env=env, stdin="y\n")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [each["name"] for each in api.endpoints] == ["other", "another", "mine"]
    assert all(text in done.stdout for text in ("an hour", "ok     openai_stream"))
    assert not any(secret in done.stdout + done.stderr for secret in (SECRET, KEY))
    first_call = done.stdout[done.stdout.index("import os") :]
    assert run(sys.executable, "-c", first_call, env=api.env).strip()

    mine = api.endpoints[-1]
    mine["env"] |= {"MINE": "kept"}
    api.troubles["PATCH"] = ["lost", 500]
    again = cli("deploy", *IMAGE, "--name", "mine", "--volume", "volume", "--yes", env=api.env | one_layer)
    assert (again.returncode, len(api.endpoints), mine["dataCenterIds"]) == (0, 3, ["EU-RO-1"])
    assert (mine["env"]["HF_TOKEN"], mine["env"]["MINE"]) == (SECRET, "kept")
    assert SECRET not in again.stdout


def test_a_dry_run_prints_the_body_and_needs_no_key(large, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    env = {"HF_TOKEN": SECRET, "CUSTOM_CHAT_TEMPLATE": str(tmp_path / "chat.jinja"), "BASE_PATH": "/here"}
    env["VLLM_EXTRA_ARGS"] = "--api-key open sesame --seed 1"
    flags = ("--image", "example/worker:v1-cu129", "--gpu", "RTX A6000", "--gpus", "4", "--env", "MINE=a=b")
    body = json.loads(cli("deploy", large, *flags, "--dry-run", env=env | {"RUNPOD_API_KEY": ""}).stdout)
    gpu = {"pools": ["AMPERE_48"], "count": 4, "minCudaVersion": "12.9", "excludedTypes": ["NVIDIA A40"]}
    assert (body["gpu"], body["flashboot"], body["workers"]["min"]) == (gpu, "FLASHBOOT", 0)
    assert body["env"]["VLLM_EXTRA_ARGS"] == "--api-key *** --seed 1"
    assert "sesame" not in json.dumps(body)
    assert 141 < body["disk"] < 200
    assert body["env"].items() >= {"HF_TOKEN": "***", "CUSTOM_CHAT_TEMPLATE": "{{ messages }}", "MINE": "a=b"}.items()
    assert not body["env"].keys() & {"BASE_PATH", "ENGINE_PYTHON", "PATH", "HOME"}


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        ((), {}, "Nothing was changed"),
        (("--yes",), {"RUNPOD_API_KEY": "wrong"}, "refused RUNPOD_API_KEY"),
        (("--yes",), {"RUNPOD_API_KEY": " "}, "is not set"),
        (("--yes", "--gpu", "4090"), {}, "model_does_not_fit"),
        (("--yes", "--gpu", "B300"), {}, "--live-prices"),
        (("--yes", "--input-tokens", "9000"), {}, "ends at 8,192"),
        (("--yes", "--min-tokens-per-s", "5000"), {}, "No pool serves"),
        (("--yes", "--volume", "missing"), {}, "HTTP 404"),
        (("--yes", "--name", "twice"), {}, "Several endpoints"),
    ],
)
def test_nothing_is_made_without_a_yes_and_a_sound_plan(api, large, flags, env, said):
    for _ in range(2):
        api.add({"name": "twice", "gpu": {}}, {})
    done = cli("deploy", large, *IMAGE, *flags, env=api.env | env, stdin="")
    assert (done.returncode, {method for method, *_ in api.exchanges} - {"GET"}) == (1, set())
    assert said in done.stdout + done.stderr


def test_live_prices(api, large):
    plan = json.loads(cli("fit", large, "--live-prices", "--json", env=api.env).stdout)
    assert (plan["pool"], plan["usd_per_hour"]) == ("AMPERE_24", round(8 * 0.77, 2))


def test_diagnose_reads_the_logs_of_an_endpoints_workers(api):
    assert "no workers" in cli("diagnose", "--endpoint", "known", env=api.env).stdout
    api.logs |= {"well": "Ready.", "sick": f"Starting.\n{TOO_OLD}"}
    api.troubles["GET"] = [500, None, 429]
    done = cli("diagnose", "--endpoint", "https://api.runpod.ai/v2/known/runsync", "--json", env=api.env)
    failure = json.loads(done.stdout)
    assert (done.returncode, failure["details"]["worker"]) == (0, "sick")
    assert "driver" in failure["message"]
    assert "HTTP 404" in cli("diagnose", "--endpoint", "unknown", env=api.env).stderr
