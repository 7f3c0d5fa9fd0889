"""What `deploy` changes on an endpoint that exists, and what it leaves."""

import copy
import json

import pytest

from tests.support.hub import Repo
from tests.support.models import LLAMA31_8B, repo_files
from vllm_worker.config import images
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import shipped_schema
from vllm_worker.endpoint.variables import for_planning

UPDATE = ("deploy", "--name", "prod", "--yes")
IMAGE = ("--image", "example/worker:v0.4.0")
SECRET = "a-token-of-no-known-shape"


def test_an_image_alone_is_changed_and_shown_before_the_question(api, prod, command):
    done = command(*UPDATE, *IMAGE, MAX_NUM_SEQS="3", HF_TOKEN=SECRET)
    assert api.changes == [{"image": "example/worker:v0.4.0"}]
    assert "- Image: example/worker:v0.3.0\n+ Image: example/worker:v0.4.0\n" in done.out


def test_variables_are_set_and_removed(api, prod, command):
    before = copy.deepcopy(prod)
    done = command(*UPDATE, "--env", "max_model_len='4096'", "--env", f"MY_KEY={SECRET}", "--unset", "TEAM")
    del before["env"]["TEAM"]
    assert prod == before | {"env": before["env"] | {"MAX_MODEL_LEN": "4096", "MY_KEY": SECRET}}
    assert "- MAX_MODEL_LEN=8192 + MAX_MODEL_LEN=4096 + MY_KEY=*** - TEAM=***" in done.said


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        (("--max-workers", "9"), {"workers": {"max": 9}}),
        (("--min-workers", "0", "--idle-timeout", "60s"), {"workers": {"min": 0, "idleTimeout": 60}}),
        (("--flashboot", "ON"), {"flashboot": "FLASHBOOT"}),
        (("--registry", "github"), {"registry": "6n2k"}),
        (("--volume", "volume"), {"networkVolumes": ["volume"], "dataCenterIds": ["EU-RO-1"]}),
    ],
)
def test_each_flag_changes_its_own_setting(api, prod, command, flags, change):
    assert command(*UPDATE, *flags).code == 0
    assert api.changes == [change]


def test_an_image_that_needs_a_newer_cuda_gets_such_hosts(api, prod, command):
    command(*UPDATE, "--image", f"example/worker:v0.3.0{images.NEXT.tag_suffix}")
    assert (prod["gpu"]["minCudaVersion"], len(prod["gpu"]["pools"])) == (images.NEXT.cuda, 3)


def test_a_model_keeps_the_secrets_that_were_typed_into_the_endpoint(api, prod, small, command):
    secrets = {"HF_TOKEN": SECRET, "API_KEY": "open-sesame"}
    prod["env"] |= secrets
    assert command(*UPDATE, small, *IMAGE).code == 0
    assert {name: prod["env"].get(name) for name in secrets} == secrets


def test_a_secret_changes_when_it_is_named(api, prod, small, command):
    command(*UPDATE, small, "--env", "HF_TOKEN={{ RUNPOD_SECRET_newer }}", HF_TOKEN=SECRET)
    assert prod["env"]["HF_TOKEN"] == "{{ RUNPOD_SECRET_newer }}"


def test_only_the_pools_that_hold_the_model_stay(api, prod, small, large, command):
    done = command(*UPDATE, small, "--checkpoint-gib", "30")
    assert prod["gpu"]["pools"] == ["AMPERE_48", "ADA_48_PRO"]
    assert "leaves ADA_24" in done.said
    command(*UPDATE, large)
    assert (prod["gpu"]["count"] > 1, prod["workers"]) == (True, {"min": 2, "max": 6, "idleTimeout": 300})


def test_a_load_adds_workers_and_takes_none_away(api, prod, small, command):
    command(*UPDATE, small, "--users", "2")
    assert prod["workers"]["max"] == 6
    prod["workers"] |= {"min": 0, "max": 1}
    command(*UPDATE, small, "--users", "100")
    assert prod["workers"]["max"] > 1


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--env", "MAX_MODEL_LEN=many"), "is not valid"),
        (("--env", "MAX_MODEL_LEN=131072"), "On ADA_24:"),
        (("--gpu", "A4000", "--checkpoint-gib", "20"), "On AMPERE_16:"),
        (("--max-workers", "1"), "2 active workers, but 1 at most"),
        (("--users", "20"), "none is named"),
        (("--registry", "gitlab"), "The account has: GitHub."),
        (("--volume", "small"), "has 10 GB, but the model takes 16.1 GB"),
        (("--env", "VLLM_CONFIG_FILE=missing.yaml"), "No such file"),
        (("--env", "VLLM_CONFIG_FILE=/no/such.yaml"), "No such file"),
        (("--name", "prd", *IMAGE), "no endpoint 'prd'"),
    ],
)
def test_a_change_that_would_break_it_is_refused(api, prod, command, flags, said):
    done = command(*UPDATE, *flags)
    assert (done.code, api.changes) == (1, [])
    assert said in done.said


def test_a_flaw_that_it_already_has_does_not_stop_an_update(api, prod, command):
    prod["env"]["MAX_MODEL_LEN"] = "131072"
    assert "could not be confirmed" in command(*UPDATE, *IMAGE).said
    assert len(api.changes) == 1


def test_diff_changes_nothing_and_exits_by_the_difference(api, prod, command):
    assert command(*UPDATE, *IMAGE, "--diff").code == 3
    assert command(*UPDATE, "--image", prod["image"], "--diff").code == 0
    assert json.loads(command(*UPDATE, *IMAGE, "--dry-run").out) == {"image": IMAGE[1]}
    assert api.changes == []


@pytest.mark.parametrize(
    ("refusal", "fix"),
    [
        ("worker concurrency cannot go beyond the maximum limit of (5)", "Lower --max-workers"),
        ("Your plan allows FlashBoot on 3 endpoints", "--flashboot off"),
    ],
)
def test_a_limit_of_the_account_comes_with_its_way_out(api, prod, command, refusal, fix):
    api.troubles["PATCH"] = [refusal]
    assert fix in command(*UPDATE, "--max-workers", "8").err


@pytest.mark.parametrize("naming", ["VLLM_CONFIG_FILE={}", "VLLM_EXTRA_ARGS=--seed 7 --config {}"])
def test_a_local_file_of_settings_travels_as_its_content(api, prod, command, tmp_path, naming):
    (tmp_path / "prod.yaml").write_text("max-num-seqs: 48\nenable-chunked-prefill: false\n")
    assert command(*UPDATE, "--env", naming.format(tmp_path / "prod.yaml")).code == 0
    assert "prod.yaml" not in json.dumps(prod)
    options = read_deployment(for_planning(prod["env"]), shipped_schema(), baked=False).options
    assert (options["max_num_seqs"], options["enable_chunked_prefill"]) == (48, False)


@pytest.mark.parametrize(
    "variable",
    ["MODEL_NAME=/runpod-volume/m", "LORA_MODULES=a=/runpod-volume/a", "VLLM_CONFIG_FILE=/runpod-volume/prod.yaml"],
)
def test_what_lies_on_the_volume_is_deployed_unseen(api, small, command, variable):
    flags = (*IMAGE, "--gpu", "A40", "--volume", "volume", "--max-workers", "0", "--yes")
    done = command("deploy", *flags, "--env", f"MODEL_NAME={small}", "--env", variable)
    name, value = variable.split("=", 1)
    assert api.endpoints[0]["env"][name] == value
    assert "is not on this machine" in done.said
    assert "costs $14.00 a month" in done.said
    assert "costs nothing" not in done.said


def test_a_model_on_the_volume_needs_its_gpu_named(command):
    assert "--gpu" in command("deploy", "/runpod-volume/m", *IMAGE, "--dry-run").err


def test_a_gated_model_is_not_deployed_without_a_token(api, hub, command, monkeypatch):
    hub.repos["org/gated"] = Repo(repo_files(LLAMA31_8B), gated=True)
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: hub.token)  # as after `hf auth login`
    create = ("deploy", "org/gated", *IMAGE, "--max-workers", "0", "--yes")
    refused = command(*create)
    assert (refused.code, api.changes) == (1, [])
    assert "the endpoint would have no HF_TOKEN" in refused.said

    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: None)
    assert command(*create, "--env", "HF_TOKEN={{ RUNPOD_SECRET_hf }}", HF_TOKEN=hub.token).code == 0
    assert api.endpoints[0]["env"]["HF_TOKEN"] == "{{ RUNPOD_SECRET_hf }}"
