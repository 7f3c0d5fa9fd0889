"""What `deploy` sends passes the worker's checks, and what was not asked for is unchanged."""

import copy
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.commands.conftest import QWEN3_8B, repo_of
from tests.support.hub import Repo
from tests.support.models import llama, repo_files
from vllm_worker.config import images
from vllm_worker.config.deployment import read_deployment
from vllm_worker.endpoint.settings import from_api
from vllm_worker.endpoint.variables import for_planning
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import POOLS, empty_cards
from vllm_worker.fit.verdict import make_plan
from vllm_worker.model.parts import find_parts

UPDATE = ("deploy", "--name", "prod", "--yes")
QWEN3_32B = llama(64, 5120, 25600, 64, 8, 151936, 40960) | {"head_dim": 128}
SECRETS = {"MY_KEY": "open-sesame", "HTTPS_PROXY": "http://me:open-barley@proxy", "API_KEY": "open-wheat"}
NO_ENGINE = {"ENGINE_PYTHON": "/no/engine"}


@pytest.fixture
def medium(own_hub):
    return repo_of(own_hub, "acme/medium", QWEN3_32B)


@pytest.fixture
def file(api, prod, command, tmp_path):
    """Writes the live endpoint's file with some keys changed. None takes a key out."""
    written = yaml.safe_load(command("deploy", "--name", "prod", "--write", "-").out)

    def file(**changes):
        content = {key: value for key, value in (written | changes).items() if value is not None}
        (tmp_path / "prod.yaml").write_text(yaml.safe_dump(content))
        return "deploy", "--file", tmp_path / "prod.yaml", "--yes"

    return file


def test_a_disk_that_is_stated_is_refused_and_any_other_is_enlarged(api, prod, file, medium, command):
    done = command(*file(model=medium, pools=["AMPERE_80"], disk_gb=39))
    assert (done.code, api.changes, "has 39 GB, but the model takes 65.5 GB" in done.said) == (1, [], True)
    assert command(*file(model=medium, pools=["AMPERE_80"], disk_gb=None)).code == 0
    assert prod["disk"] > 66

    prod |= {"disk": 20, "networkVolumes": ["volume"]}
    assert command(*UPDATE, "--volume", "none").code == 0
    assert prod["disk"] > 66


def test_a_small_disk_that_has_done_so_far_is_left(api, prod, command):
    prod["disk"] = 10  # as with a baked model
    assert "could not be confirmed" in command(*UPDATE, "--image", "example/worker:v2").said
    assert api.changes == [{"image": "example/worker:v2"}]


@pytest.mark.parametrize(
    ("variable", "said"),
    [
        ("TOOL_CALL_PARSER=hermez", "did you mean hermes"),
        ("TOOL_CALL_PARSER=qwen4", "TOOL_CALL_PARSER"),  # only the newer image has it
        ("REASONING_PARSER=qwen33", "did you mean qwen3"),
        ("VLLM_EXTRA_ARGS=--max-num-sequences 4", "vLLM does not know"),
        ("QUANTIZATION=awk", "no method 'awk'"),
    ],
)
def test_a_mistyped_value_is_refused_with_no_engine(api, prod, file, small, command, variable, said):
    for words in (UPDATE, (*UPDATE, small), file()):
        done = command(*words, "--env", variable, **NO_ENGINE)
        assert (done.code, api.changes, said in done.said) == (1, [], True), done.said


def test_each_image_is_held_to_its_own_parsers(api, prod, command):
    newer = ("--env", "TOOL_CALL_PARSER=qwen4", "--diff", "--image")
    assert command(*UPDATE, *newer, f"example/worker:v0.4.0{images.NEXT.tag_suffix}", **NO_ENGINE).code == 3
    assert command(*UPDATE, *newer, "example/worker:my-own-build", **NO_ENGINE).code == 3
    assert command(*UPDATE, *newer, "example/worker:v0.5.0", **NO_ENGINE).code == 1


def test_an_image_of_ones_own_may_add_an_architecture(api, prod, hub, command):
    hub.repos["org/rare"] = Repo(repo_files(QWEN3_8B | {"architectures": ["RareForCausalLM"], "model_type": "rare"}))
    words = (*UPDATE, "org/rare", "--checkpoint-gib", "1", "--diff", "--image")
    refused = command(*words, "example/worker:v0.4.0", **NO_ENGINE)
    assert (refused.code, "nor its Transformers knows" in refused.said) == (1, True)
    assert command(*words, "example/worker:my-own-build", **NO_ENGINE).code == 3
    assert command(*words, "example/worker:v0.4.0", "--env", "FIT_CHECK=warn", **NO_ENGINE).code == 3


def test_a_near_name_is_pointed_out(api, prod, file, small, command):
    for words in (UPDATE, (*UPDATE, small), file()):
        done = command(*words, "--env", "MAX_MODLE_LEN=4096", "--diff")
        assert done.said.count("Did you mean MAX_MODEL_LEN?") == 1
    older = command(*UPDATE, "--env", "MAX_MODEL_LENGTH=4096", "--diff")
    assert "MAX_MODEL_LEN is set too, and wins" in older.said


def test_the_start_command_is_checked_too_and_may_not_overrule_a_new_model(api, prod, file, small, medium, command):
    assert "own limit" in command(*file(start_command="--max-model-len 999999")).err
    prod["args"] = json.dumps({"cmd": ["--model", small]})
    assert "arguments name the model" in command(*UPDATE, medium).err
    assert api.changes == []


def test_a_slice_is_refused_where_a_model_needs_several_cards(api, prod, file, medium, command):
    done = command(*file(model=medium, pools=["ADA_48_PRO"], gpus=2, disk_gb=None))
    assert (done.code, "MIG slices" in done.said) == (1, True)


def test_a_new_pool_excludes_only_its_own_cards(api, prod, file, command):
    assert command(*file(pools=["AMPERE_48"], excluded_cards=["NVIDIA L4", "NVIDIA A40"])).code == 0
    assert prod["gpu"]["excludedTypes"] == ["NVIDIA A40"]


def test_a_name_that_callers_use_is_not_lost_unsaid(api, prod, small, medium, command):
    said = "".join(command(*UPDATE, medium, "--diff").said.split())
    assert f"OPENAI_SERVED_MODEL_NAME_OVERRIDE={medium},{small}" in said
    keeping = ("--env", f"OPENAI_SERVED_MODEL_NAME_OVERRIDE={medium},{small}")
    assert "404" not in command(*UPDATE, medium, *keeping, "--diff").said


@pytest.mark.parametrize("place", ["VLLM_EXTRA_ARGS", "args"])
def test_a_key_among_the_arguments_stays(api, prod, file, small, command, place):
    (prod if place == "args" else prod["env"])[place] = "--api-key open sesame --seed 1"
    for words in ((*UPDATE, small), (*UPDATE, "--env", "VLLM_EXTRA_ARGS=--seed 2"), file(start_command="none")):
        done = command(*words)
        assert (done.code, "sesame" in done.said) == (0, False)
        assert json.loads(from_api(prod).settings["API_KEY"]) == ["open", "sesame"]


VARIABLES = [
    *(f"MAX_MODEL_LEN={tokens}" for tokens in (2048, 40000, 131072, "many")),
    *("TOOL_CALL_PARSER=hermes", "TOOL_CALL_PARSER=hermez", "QUANTIZATION=fp8", "QUANTIZATION=awq"),
    *("TENSOR_PARALLEL_SIZE=2", "GPU_MEMORY_UTILIZATION=0.3", "VLLM_EXTRA_ARGS=--seed 3", "MINE=1"),
]
GPUS = ["A4000", "AMPERE_24", "4090", "ADA_48_PRO", "H100"]


def test_fuzz_what_is_sent_passes_the_workers_checks_and_changes_nothing_else(
    api, prod, file, small, medium, large, command, schema
):
    prod["env"] |= SECRETS | {"VLLM_EXTRA_ARGS": "--api-key open-rye"}
    original = copy.deepcopy(prod)
    sent = []

    @settings(max_examples=max(40, settings().max_examples // 3))
    @given(
        way=st.sampled_from(["model", "changes", "file"]),
        model=st.sampled_from([small, medium, large]),
        variables=st.lists(st.sampled_from(VARIABLES), max_size=2),
        gpu=st.sampled_from([None, *GPUS]),
        gpus=st.sampled_from([None, 2, 4]),
        disk_gb=st.sampled_from([None, 39, 200]),
    )
    def holds(way, model, variables, gpu, gpus, disk_gb):
        prod.clear()
        prod.update(copy.deepcopy(original))
        flags = [word for pair in variables for word in ("--env", pair)]
        gpu_flags = [*(("--gpu", gpu) if gpu else ()), *(("--gpus", gpus) if gpus else ())]
        pools = [gpu] if gpu and "_" in gpu else ["AMPERE_80"]
        words = {
            "model": (*UPDATE, model, *gpu_flags),
            "changes": (*UPDATE, "--env", f"MODEL_NAME={model}", *gpu_flags),
            "file": file(model=model, pools=pools, gpus=gpus, disk_gb=disk_gb),
        }[way]
        done = command(*words, *flags, **NO_ENGINE)
        assert not any(grain in done.said for grain in ("sesame", "barley", "wheat", "-rye"))
        if done.code:
            assert prod == original
            return
        sent.append(way)
        assert_a_worker_would_start(prod, schema.as_in_image())
        assert prod["env"].items() >= (SECRETS | {"TEAM": "search", "HF_TOKEN": original["env"]["HF_TOKEN"]}).items()
        assert "--api-key open-rye" in prod["env"]["VLLM_EXTRA_ARGS"]
        untouched = ("name", "image", "workers", "scaling", "flashboot", "timeout", "networkVolumes")
        assert [prod[key] for key in untouched] == [original[key] for key in untouched]

    holds()
    assert set(sent) == {"model", "changes", "file"}


def assert_a_worker_would_start(endpoint, installed_schema):
    """Goes by the installed vLLM's own schema, and by the calls of the worker's preflight."""
    deployment = read_deployment(for_planning(endpoint["env"]), installed_schema, baked=False)
    metadata = find_parts(deployment, planning_only=True).metadata
    assert metadata.checkpoint.stored_bytes < endpoint["disk"] * 1e9
    gpu = endpoint["gpu"]
    cards = [card for pool in POOLS if pool.id in gpu["pools"] for card in pool.cards]
    for card in (card for card in cards if card.runpod_id not in gpu.get("excludedTypes", ())):
        hardware = empty_cards(card, 1 if card.is_slice else gpu["count"])
        assert make_plan(Case.of(deployment, metadata, hardware, installed_schema)).failure is None, card.name
