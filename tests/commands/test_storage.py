"""Global volumes and cached models."""

import copy
import json

import pytest
import yaml

from tests.support.hub import COMMIT, Repo
from tests.support.models import LLAMA31_8B, repo_files
from vllm_worker.model.hub import public_url

UPDATE = ("deploy", "--name", "prod", "--yes")


@pytest.fixture
def on_the_hub(hub, prod):
    for name in ("org/one", "org/two"):
        hub.repos[name] = Repo(repo_files(LLAMA31_8B))
    prod["env"]["MODEL_NAME"] = "org/one"


def test_a_global_volume_takes_the_place_of_a_network_one_and_of_its_data_centre(api, prod, command):
    command(*UPDATE, "--volume", "volume")
    assert "+ Global volume: global" in command(*UPDATE, "--volume", "global").said
    assert api.changes[-1] == {"mounts": {"global": [{"volumeId": "global"}], "network": []}, "dataCenterIds": []}
    assert command(*UPDATE, "--volume", "global", "--diff").code == 0
    command(*UPDATE, "--volume", "none")
    assert api.changes[-1] == {"mounts": {"global": []}}


def test_the_file_keeps_them_and_one_of_the_last_release_leaves_them_alone(api, prod, on_the_hub, command, tmp_path):
    prod |= {"mounts": {"network": [], "global": [{"volumeId": "global"}]}, "args": "--seed 7"}
    api.cached_models[prod["id"]] = [f"{public_url('org/one')}:{COMMIT}"]
    written = yaml.safe_load(command("deploy", "--name", "prod", "--write", "-").out)
    new_keys = {"global_volume": "global", "start_command": "--seed 7", "cached_model": True}
    assert written.items() >= new_keys.items()

    def diff(content):
        (tmp_path / "a.yaml").write_text(yaml.safe_dump(content))
        return command("deploy", "--file", tmp_path / "a.yaml", "--diff")

    assert diff(written).code == 0
    assert diff({key: value for key, value in written.items() if key not in new_keys}).code == 0
    without = diff(written | dict.fromkeys(new_keys, "none")).said
    assert all(f"- {label}:" in without for label in ("Global volume", "Start command", "Cached model"))


def test_a_cached_model_is_attached_follows_the_model_and_resets_nothing(api, prod, on_the_hub, command):
    before = copy.deepcopy(prod)
    assert command(*UPDATE, "--cached-model").code == 0
    assert (api.cached_models[prod["id"]], prod) == ([f"{public_url('org/one')}:main"], before)
    assert command(*UPDATE, "--cached-model", "--diff").code == 0

    command(*UPDATE, f"org/two@{COMMIT}")
    assert api.cached_models[prod["id"]] == [f"{public_url('org/two')}:{COMMIT}"]
    command("rollback", "prod", "--yes")
    assert (api.cached_models[prod["id"]], prod["env"]) == ([f"{public_url('org/one')}:main"], before["env"])
    command(*UPDATE, "--no-cached-model")
    assert api.cached_models[prod["id"]] == []


def test_a_refused_update_takes_the_cached_model_back(api, prod, on_the_hub, command):
    api.troubles["PATCH"] = ["No."]
    assert command(*UPDATE, "--cached-model", "--env", "SEED=1").code == 1
    assert api.cached_models[prod["id"]] == []


def test_a_new_endpoint_gets_one_and_a_folder_cannot(api, on_the_hub, small, command):
    create = ("--name", "new", "--image", "a", "--max-workers", "0", "--cached-model", "--yes")
    assert "only models of the Hugging Face Hub" in command("deploy", "s3://bucket/model", "--gpu", "A40", *create).err
    assert command("deploy", "org/two", *create).code == 0
    assert api.cached_models == {api.endpoints[-1]["id"]: [f"{public_url('org/two')}:{COMMIT}"]}


def test_a_key_without_graphql_does_all_else(api, prod, on_the_hub, command):
    api.has_graphql = False
    assert command(*UPDATE, "--env", "SEED=1").code == 0
    assert "GraphQL" in command(*UPDATE, "--cached-model").err


def test_volume_none_is_billed_as_none(command, small):
    def month(*flags):
        return json.loads(command("fit", small, "--requests-per-day", "100", *flags, "--json").out)["month"]

    assert month("--volume", "None") == month() != month("--volume", "abc")


def test_a_gated_model_is_cached_once_the_endpoint_has_its_token(api, prod, hub, on_the_hub, command):
    del prod["env"]["HF_TOKEN"]
    hub.repos["org/two"].gated = True
    api.gated_models = {"org/two"}
    done = command(*UPDATE, "org/two", "--cached-model", "--env", f"HF_TOKEN={hub.token}")
    assert (done.code, api.cached_models[prod["id"]]) == (0, [f"{public_url('org/two')}:{COMMIT}"])


def test_where_graphql_is_gone_it_says_what_could_not_be_done(api, prod, on_the_hub, command):
    api.has_graphql = None
    refused = command(*UPDATE, "--no-cached-model")
    assert (refused.code, "cannot be changed" in refused.err, api.changes) == (1, True, [])
    assert "it is still the old model" in command(*UPDATE, "org/two").said
    assert "GraphQL" not in command(*UPDATE, "--env", "SEED=1").said
