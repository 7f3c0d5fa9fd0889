import copy
import json

import pytest
import yaml

from tests.support.hub import COMMIT, Repo
from tests.support.manual import blocks
from tests.support.models import LLAMA31_8B, repo_files
from vllm_worker.config import images
from vllm_worker.endpoint import file as endpoint_file
from vllm_worker.failures import Failure

CLEAN = """name: prod
image: example/worker:v0.3.0
model: org/model
revision: '0123456'
pools: [ADA_24, AMPERE_48]
min_cuda: '13.0'
idle_timeout: 60
flashboot: 'off'
volumes: [abc]
env:
  HF_TOKEN: '{{ RUNPOD_SECRET_hf }}'
  LIMIT_MM_PER_PROMPT: '{"image": 1}'
  ENABLE_PREFIX_CACHING: 'no'
"""
AS_TYPED = """# ours
Name: " prod "
image: https://example/worker:v0.3.0
model: org/model
revision: 0123456
pools: ada-24, ampere 48
min-cuda: 13
idle timeout: 60s
flashboot: false
volume: abc
registry:
env:
  HF_TOKEN: {{ RUNPOD_SECRET_hf }}
  limit-mm-per-prompt:
    image: 1
  ENABLE_PREFIX_CACHING: no
  MAX_MODEL_LEN:
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "endpoint.yaml").write_text(text, encoding)
    return endpoint_file.read(tmp_path / "endpoint.yaml").endpoint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it(tmp_path, encoding):
    clean = read(tmp_path, CLEAN)
    assert (clean.env["MODEL_REVISION"], clean.pools) == ("0123456", ("ADA_24", "AMPERE_48"))
    assert read(tmp_path, AS_TYPED.replace("\n", "\r\n"), encoding) == clean
    assert read(tmp_path, endpoint_file.as_text(clean)) == clean


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "max_worker: 3", "Line 14 .* \\(did you mean max_workers"),
        (CLEAN + "idle-timeout: 5", "'idle_timeout' a second time"),
        (CLEAN + "  max_workers: 3", "Line 14 .* max_workers under `env`"),
        (CLEAN + "start_command: --api-key open-sesame", "holds a secret in start_command"),
        (CLEAN + "cached_model: perhaps", "true, false, or a repo"),
        (CLEAN + "gpus: two", "gpus, which must be a whole number"),
        (CLEAN + "  API_KEY: open-sesame", "holds a secret in API_KEY"),
        (CLEAN + "  VLLM_EXTRA_ARGS: --api-key open-sesame", "holds a secret in VLLM_EXTRA_ARGS"),
        (CLEAN + "  HTTPS_PROXY: http://me:open-sesame@proxy", "holds a secret in HTTPS_PROXY"),
        (CLEAN + "  MODEL_NAME: other", "both `model` and MODEL_NAME"),
        (CLEAN + "  A: &a [1]\n  B: [*a, *a]", "an alias inside a value"),
        (CLEAN + "\tgpus: 'open-sesame", "not valid YAML at line 14"),
        (CLEAN.replace("ADA_24", "A40"), "such as AMPERE_48, and not a card"),
        (CLEAN.replace("image: example/worker:v0.3.0", ""), "has no `image`"),
        ("", "is not a set of"),
        ("#" * 2**21, "larger than 1 MB"),
    ],
    ids=range(16),
)
def test_a_flaw_is_named_and_no_secret_is_shown(tmp_path, text, said):
    with pytest.raises(Failure, match=said) as raised:
        read(tmp_path, text)
    assert "sesame" not in str(raised.value)


@pytest.mark.parametrize("writer", ["fit", "deploy"])
def test_a_plan_is_written_pinned_and_deploys_as_the_flags_would(hub, command, tmp_path, writer):
    hub.repos["org/model"] = Repo(repo_files(LLAMA31_8B))
    file = tmp_path / "endpoint.yaml"
    flags = ("org/model", "--image", "example/worker:v0.3.0", "--checkpoint-gib", "15", "--env", "SEED=7")
    assert command(writer, *flags, "--write", file, HF_TOKEN=hub.token).code == 0
    assert yaml.safe_load(file.read_text())["revision"] == COMMIT
    assert hub.token not in file.read_text()

    by_flags = json.loads(command("deploy", *flags, "--dry-run").out)
    assert json.loads(command("deploy", "--file", file, "--dry-run", MAX_NUM_SEQS="3", SEED="8").out) == by_flags
    assert "File exists" in command(writer, *flags, "--write", file).err


def test_rolling_back_is_deploying_the_old_file(api, prod, command, tmp_path):
    prod["env"] |= {"MY_KEY": "open-sesame", "DTYPE": ""}
    before = copy.deepcopy(prod)
    old = tmp_path / "old.yaml"
    command("deploy", "--name", "prod", "--write", old)
    assert "sesame" not in old.read_text()
    assert command("deploy", "--file", old, "--diff").code == 0

    changes = ("--image", "example/worker:v2", "--env", "SEED=1", "--volume", "volume", "--registry", "GitHub")
    command("deploy", "--name", "prod", *changes, "--gpu", "A40", "--max-workers", "3", "--yes")
    assert command("deploy", "--file", old, "--diff").code == 3
    assert command("deploy", "--file", old, "--yes").code == 0
    assert prod == before | {"registry": None, "gpu": before["gpu"] | {"excludedTypes": []}}


def test_a_file_is_checked_against_each_of_its_pools(api, large, command, tmp_path):
    file = tmp_path / "endpoint.yaml"
    file.write_text(f"name: a\nimage: b\nmodel: {large}\npools: [BLACKWELL_180, ADA_24]\n")
    assert "On ADA_24:" in command("deploy", "--file", file, "--yes").err
    assert "cannot go with --file" in command("deploy", "--file", file, "--min-workers", "0").err
    assert api.changes == []


def test_a_model_that_cannot_be_read_here_is_deployed_only_if_a_worker_may_read_it(api, hub, command, tmp_path):
    hub.repos["org/gated"] = Repo(repo_files(LLAMA31_8B), gated=True)
    file = tmp_path / "endpoint.yaml"
    file.write_text("name: a\nimage: b\nmodel: org/gated\npools: ADA_24\nmax_workers: 0\n")
    assert "model_gated" in command("deploy", "--file", file, "--yes").err

    file.write_text(file.read_text() + "disk_gb: 40\nenv:\n  HF_TOKEN: {{ RUNPOD_SECRET_hf }}\n")
    assert "could not be confirmed" in command("deploy", "--file", file, "--yes").said
    assert len(api.endpoints) == 1


def test_values_are_read_for_what_they_are(tmp_path):
    env = read(tmp_path, CLEAN + "  MAX_GRAMMAR_MS_PER_TOKEN: 5\n  HF_OVERRIDES: {rms_norm_eps: 1e-06}").env
    assert (env["MAX_GRAMMAR_MS_PER_TOKEN"], json.loads(env["HF_OVERRIDES"])) == ("5", {"rms_norm_eps": 1e-06})


def test_flags_make_several_endpoints_of_one_file(api, small, command, tmp_path):
    file = tmp_path / "endpoint.yaml"
    file.write_text(f"model: {small}\npools: ADA_24\nmax_workers: 0\nenv:\n  SEED: 1\n  TEAM: a\n")
    newer = f"example/worker:v0.4.0{images.NEXT.tag_suffix}"
    for flags in (("staging", "--image", newer, "--env", "seed=2", "--unset", "TEAM"), ("prod", "--image", "b")):
        assert command("deploy", "--file", file, "--yes", "--name", *flags).code == 0
        assert command("deploy", "--file", file, "--diff", "--name", *flags).code == 0
    facts = [
        (each["name"], each["gpu"]["minCudaVersion"], each["env"]["SEED"], "TEAM" in each["env"])
        for each in api.endpoints
    ]
    assert facts == [("staging", "13.2", "2", False), ("prod", "13.0", "1", True)]


def test_the_manuals_file_gets_a_limit_for_its_start(hub, command, tmp_path):
    hub.repos["Qwen/Qwen3-8B"] = Repo(repo_files(LLAMA31_8B))
    (text,) = blocks("docs/deploying.md", "yaml")
    (tmp_path / "endpoint.yaml").write_text(text.replace("COMMIT", COMMIT))
    body = json.loads(command("deploy", "--file", tmp_path / "endpoint.yaml", "--dry-run").out)
    assert int(body["env"]["RUNPOD_INIT_TIMEOUT"]) > 420
