"""The real worker on a real vLLM that has been changed as a new release might change it."""

import os
import re
import subprocess

import pytest

from tests.cuda import null_gpu
from tests.cuda.conftest import ENGINE
from tests.support import CPU_FEATURES, CUDA_FEATURES, ROOT
from tests.support.endpoint import deployed
from tests.support.processes import run
from vllm_worker.engine.installation import LAUNCHER, Installation, engine_environment

CPU_ENGINE = Installation.find(os.environ).python
FIELDS = "extra_args min_tokens presence_penalty frequency_penalty bad_words thinking_token_budget repetition_detection"
# By the name in vLLM, the features that need it.
ON_THE_CPU = {
    "VLLM_WORKER_MULTIPROC_METHOD": ["cpu_start"],
    "allocate_kv_cache": ["cpu_start"],
    "_create_grammar": ["guards", "resume"],
    "accept_tokens": ["guards", "resume"],
    **{name: ["guards"] for name in ("fill_bitmask", "parse_mm_data", "safe_to_dense")},
    "generate": ["pacing", "resume", "usage"],
    "num_output_tokens": ["usage"],
    "add": ["pacing"],
    **{name: ["resume"] for name in ("from_new_request", "update", "get_next_output_text", "reasoning_ended", "clone")},
    **{name: ["resume"] for name in FIELDS.split()},
}
ON_CUDA = {
    "freeze_gc_for_cudagraph_capture": ["cuda_start"],
    "_setup_tilelang_jit_hook": ["cuda_start"],
    "collective_rpc": ["kv_size"],
    **{name: ["fused_norm"] for name in ("GemmaRMSNorm", "forward_native", "register_oot")},
}
# These words also name methods of Python's and torch's own.
WHERE_IT_IS_VLLMS = {
    "generate": r"(?<=engine_client\.)generate\b|(?<=def )generate(?=\(\s+self,\s+prompt:)",
    "add": r"(?<=self\.output\.)add\b|(?<=def )add(?=\(self, next_output)",
    "update": r"(?<=detokenizer\.)update\b|(?<=def )update(?=\(self, new_token_ids)",
    "clone": r"(?<=params\.)clone\b|(?<=def )clone(?=\(self\) -> .SamplingParams)",
}
STREAM = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True, "stream": True}


def changed_vllm(engine, folder, pattern, replacement):
    """Links to the engine's vLLM, but for copies of the files that change. Gives the environment that uses it."""
    (original,) = engine.parents[1].resolve().glob("lib/*/site-packages/vllm")
    subprocess.run(["cp", "--recursive", "--symbolic-link", original, folder], check=True)
    changes = 0
    for file in list((folder / "vllm").rglob("*.py")):
        text, count = re.subn(pattern, replacement, file.read_text())
        stem = replacement if re.fullmatch(pattern, file.stem) else file.stem
        if count or stem != file.stem:
            file.unlink()
            file.with_stem(stem).write_text(text)
            changes += count
    assert changes
    return {"ENGINE_PYTHON": str(engine), "PYTHONPATH": str(folder)}


def renamed(engine, folder, name):
    return changed_vllm(engine, folder, WHERE_IT_IS_VLLMS.get(name, rf"\b{name}\b"), f"{name}_renamed")


def warned_of(log):
    return sorted(re.findall(r"WARNING worker: The feature (\w+) steps aside", log))


def test_every_hook_is_listed_here(schema):
    script = ROOT / "tests/support/in_engine/list_hooks.py"
    printed = run(CPU_ENGINE, script, LAUNCHER, env=engine_environment({}, schema))
    listed = {(name, feature) for name, features in (ON_THE_CPU | ON_CUDA).items() for feature in features}
    assert set(re.findall(r"HOOK (\w+) (\w+)", printed)) == listed | {("spawnv_passfds", "fork")}  # which is Python's


def in_turn(features_by_name):
    """The first hook of each feature stands for the others in a quick run."""
    seen = set()
    for name, features in features_by_name.items():
        yield pytest.param(name, features, id=name, marks=[pytest.mark.thorough] * (seen >= set(features)))
        seen.update(features)


@pytest.mark.parametrize(("name", "features"), [*in_turn(ON_THE_CPU | {"start_mm_warmup_in_background": []})])
def test_a_feature_whose_target_is_renamed_warns_once_and_the_worker_serves(one_layer, tmp_path, name, features):
    with deployed(one_layer | renamed(CPU_ENGINE, tmp_path, name)) as endpoint:
        reply = endpoint.output(STREAM)
        assert reply["usage"]["output"] == 8
        assert reply["worker"]["features"] == [each for each in CPU_FEATURES if each not in features]
        assert warned_of(endpoint.worker.log) == features
        assert "The start failed" not in endpoint.worker.log


@pytest.mark.parametrize(
    ("name", "features"),
    [
        pytest.param(name, features, id=name, marks=[pytest.mark.thorough] * (name != "GemmaRMSNorm"))
        for name, features in (ON_CUDA | {"available_kv_cache_memory_bytes": ["kv_size"]}).items()
    ],
)
def test_the_same_on_the_cuda_build(one_layer, tmp_path, name, features):
    env = one_layer | renamed(ENGINE, tmp_path, name) | null_gpu.build(ENGINE, tmp_path) | {"ENFORCE_EAGER": "true"}
    with deployed(env) as endpoint:
        endpoint.worker.wait_for_log("Ready after")
        assert f"Features: {', '.join(each for each in CUDA_FEATURES if each not in features)}." in endpoint.worker.log
        assert warned_of(endpoint.worker.log) == features


def test_a_feature_that_breaks_the_start_is_dropped_and_the_model_is_not_blamed(one_layer, tmp_path):
    """cpu_start stands in for torch.zeros there, and knows no such argument."""
    pattern = r"(?s)(def allocate_kv_cache\(.*?torch\.zeros\(.*?)dtype="
    with deployed(one_layer | changed_vllm(CPU_ENGINE, tmp_path, pattern, r"\1pin_memory=False, dtype=")) as endpoint:
        assert endpoint.output(STREAM)["worker"]["features"] == [each for each in CPU_FEATURES if each != "cpu_start"]
        assert endpoint.worker.log.count("The start failed") == 1


def test_a_feature_that_breaks_under_a_job_is_dropped_and_the_job_is_served(one_layer, tmp_path):
    """resume reads this attribute of each output."""
    with deployed(one_layer | renamed(CPU_ENGINE, tmp_path, "stop_reason")) as endpoint:
        reply = endpoint.output(STREAM)
        assert (reply["usage"]["output"], reply["worker"]["replays"]) == (8, 1)
        assert reply["worker"]["features"] == [each for each in CPU_FEATURES if each != "resume"]


@pytest.mark.thorough
def test_an_architecture_from_a_plugin_that_came_after_the_install_is_served(one_layer, tmp_path):
    (tmp_path / "odd-1.0.dist-info").mkdir()
    (tmp_path / "odd-1.0.dist-info/METADATA").write_text("Name: odd\nVersion: 1.0\n")
    (tmp_path / "odd-1.0.dist-info/entry_points.txt").write_text("[vllm.general_plugins]\nodd = odd:register\n")
    (tmp_path / "odd.py").write_text(
        "def register():\n    from vllm import ModelRegistry\n"
        "    ModelRegistry.register_model('OddForCausalLM', 'vllm.model_executor.models.llama:LlamaForCausalLM')\n"
    )
    env = one_layer | {"HF_OVERRIDES": '{"architectures": ["OddForCausalLM"]}', "XDG_CACHE_HOME": str(tmp_path)}
    with deployed(env) as endpoint:
        assert endpoint.failure(STREAM)["code"] == "unsupported_model"
    with deployed(env | {"PYTHONPATH": str(tmp_path)}) as endpoint:
        assert endpoint.output(STREAM)["usage"]["output"] == 8


def test_a_name_that_the_plain_core_needs_is_named_when_vllm_lacks_it(one_layer, tmp_path):
    env = one_layer | renamed(CPU_ENGINE, tmp_path, "build_and_serve") | {"ENGINE_FEATURES": "none"}
    with deployed(env) as endpoint:
        failure = endpoint.failure(STREAM)
    assert "build_and_serve" in failure["message"]
    assert "build the image on vllm" in failure["fix"].lower()
