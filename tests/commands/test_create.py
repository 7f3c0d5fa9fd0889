"""What `deploy` sends for a new endpoint, and when it sends nothing."""

import io
import json

import pytest

from tests.support.runpod_api import catalogue_entry

IMAGE = ("--image", "example/worker:v1")
SECRET = "a-token-of-no-known-shape"


def test_a_dry_run_prints_the_body_and_needs_no_key(command, large, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    env = {"HF_TOKEN": SECRET, "CUSTOM_CHAT_TEMPLATE": str(tmp_path / "chat.jinja"), "BASE_PATH": "/here"}
    env["VLLM_EXTRA_ARGS"] = "--api-key open sesame --seed 1"
    handed_over = ("--env", "CUSTOM_CHAT_TEMPLATE", "--env", "VLLM_EXTRA_ARGS")
    flags = ("--image", "example/worker:v1-cu129", "--gpu", "RTX A6000", "--gpus", "4", "--env", "MINE=a=b")
    body = json.loads(command("deploy", large, *flags, *handed_over, "--dry-run", **env, RUNPOD_API_KEY="").out)
    gpu = {"pools": ["AMPERE_48"], "count": 4, "minCudaVersion": "12.9", "excludedTypes": ["NVIDIA A40"]}
    assert (body["gpu"], body["flashboot"], body["workers"]["min"]) == (gpu, "FLASHBOOT", 0)
    assert body["env"]["VLLM_EXTRA_ARGS"] == "--api-key *** --seed 1"
    assert "sesame" not in json.dumps(body)
    assert 141 < body["disk"] < 200
    assert body["env"].items() >= {"CUSTOM_CHAT_TEMPLATE": "{{ messages }}", "MINE": "***"}.items()
    assert not body["env"].keys() & {"HF_TOKEN", "BASE_PATH", "ENGINE_PYTHON", "PATH", "HOME"}


@pytest.mark.parametrize(
    ("flags", "env", "said"),
    [
        ((), {}, "Nothing was changed"),
        (("--yes",), {"RUNPOD_API_KEY": "wrong"}, "refused RUNPOD_API_KEY"),
        (("--yes",), {"RUNPOD_API_KEY": " "}, "is not set"),
        (("--yes", "--gpu", "4090"), {}, "model_does_not_fit"),
        (("--yes", "--gpu", "H200 NVL"), {}, "--live-prices"),
        (("--yes", "--gpu", "5090", "--gpus", "4"), {}, "at most 2 GPUs"),
        (("--yes", "--input-tokens", "9000"), {}, "ends at 8,192"),
        (("--yes", "--min-tokens-per-s", "5000"), {}, "No pool serves"),
        (("--yes", "--volume", "missing"), {}, "HTTP 404"),
        (("--yes", "--name", "twice"), {}, "Several endpoints"),
    ],
)
def test_nothing_is_made_without_a_yes_and_a_sound_plan(api, command, large, monkeypatch, flags, env, said):
    for _ in range(2):
        api.add({"name": "twice", "gpu": {}}, {})
    monkeypatch.setattr("sys.stdin", io.StringIO())
    done = command("deploy", large, *IMAGE, *flags, **env)
    assert (done.code, api.changes) == (1, [])
    assert said in done.said


def test_with_a_key_prices_and_stock_are_runpods(api, command, small):
    def pools(**env):
        plan = json.loads(command("fit", small, "--json", **env).out)
        return plan["endpoint"]["gpu"]["pools"], plan["usd_per_hour"]

    built_in = (["AMPERE_24", "AMPERE_48", "ADA_24"], 0.75)
    assert (pools(RUNPOD_API_KEY=""), api.exchanges) == (built_in, [])
    api.gpus = [catalogue_entry("NVIDIA L4", "AMPERE_24", 0.7, "NONE"), catalogue_entry("NVIDIA A40", "AMPERE_48", 1.3)]
    assert pools()[0][0] == "AMPERE_48"
    assert pools()[1] == 1.3

    api.troubles["GET"] = [500, 403]
    assert pools() == built_in
    assert "refused RUNPOD_API_KEY" in command("fit", small, "--live-prices").err


def test_the_same_command_again_changes_nothing(api, command, thinker):
    create = ("deploy", thinker, *IMAGE, "--max-workers", "0", "--users", "3")
    assert command(*create, "--yes").code == 0
    assert api.endpoints[0]["env"].keys() >= {"TOOL_CALL_PARSER", "REASONING_PARSER", "MAX_MODEL_LEN"}
    assert command(*create, "--diff").code == 0


def test_an_endpoint_that_exists_gets_no_parser_unasked(api, prod, command, thinker):
    assert command("deploy", thinker, "--name", "prod", "--yes").code == 0
    assert not prod["env"].keys() & {"TOOL_CALL_PARSER", "REASONING_PARSER"}
    assert prod["workers"]["idleTimeout"] == 300
