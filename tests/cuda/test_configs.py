"""What the worker would start, and what it refuses, through the config code of the official CUDA build."""

import itertools
import json
import os
import subprocess
from dataclasses import astuple

import pytest

from tests.cuda import advice, caches
from tests.cuda.checkpoints import DENSE, HYBRID, QUANTIZED
from tests.support import ROOT
from tests.support.caches import KINDS
from tests.support.models import QWEN3_30B_A3B, case_for
from vllm_worker.config import images
from vllm_worker.config.flags import to_arguments
from vllm_worker.config.schema import shipped_schema
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.fit.memory import batch_limits
from vllm_worker.fit.verdict import make_plan
from vllm_worker.startup.precautions import MeasuredCache, Precautions
from vllm_worker.units import GIB

PRESETS = json.loads((ROOT / "builder/presets.json").read_text())
FORM_PRESETS = json.loads((ROOT / ".runpod/hub.json").read_text())["config"]["presets"]
A40 = find_hardware("A40", 1)


@pytest.fixture(scope="module")
def schema(image):
    return Installation.find(image.env).stored_schema()


@pytest.fixture
def settle(on_gpu, schema, smollm2_folder, tmp_path):
    def settle(all_options):
        command = [on_gpu["ENGINE_PYTHON"], ROOT / "tests/support/in_engine/make_configs.py", tmp_path / "result"]
        env = engine_environment(os.environ | on_gpu, schema) | {"NULL_GPU": "1;NVIDIA A40;45416;8;6"}
        env["VLLM_CACHE_ROOT"] = str(Installation.find(on_gpu).home)
        lines = [to_arguments(options | {"tokenizer": str(smollm2_folder)}, schema) for options in all_options]
        subprocess.run(command, input=json.dumps(lines), text=True, env=env, check=True)
        return json.loads((tmp_path / "result").read_text())

    return settle


def test_the_image_was_described_as_a_cuda_build_with_nothing_of_the_cpu_cached(image, schema):
    assert (schema.device, schema.cuda_version) == ("cuda", "13.0")
    assert {name: flag.kind for name, flag in schema.flags.items()} == {
        name: flag.kind for name, flag in shipped_schema().flags.items()
    }
    assert (schema.gaps, sorted(schema.architectures)) == ((), images.DEFAULT.architectures), "run make images"
    cached = [file.name for file in (Installation.find(image.env).home / "modelinfos").iterdir()]
    assert any("LlamaForCausalLM" in name for name in cached)
    assert not any("DeepseekV4" in name for name in cached)


def test_every_preset_on_every_safer_plan(settle, schema, tmp_path_factory):
    all_precautions = [*map(Precautions, range(4)), Precautions(spare_ram=True)]
    plans = []
    for preset, form in zip(PRESETS, FORM_PRESETS, strict=True):
        folder, env = tmp_path_factory.mktemp("preset"), form["defaults"].copy()
        del env["MODEL_NAME"]
        plan = make_plan(case_for(folder, preset["config"], preset["checkpoint_gib"], A40, schema, **env))
        assert plan.failure is None
        options = plan.options | {"model": str(folder)}
        measures = itertools.cycle([None, MeasuredCache(4 * GIB, GIB, A40.total_bytes)])
        for precautions, measured in zip(all_precautions, measures, strict=False):
            plans.append(options | precautions.changes(options, batch_limits(options, A40), measured))
    assert [result["error"] for result in settle(plans) if "error" in result] == []


STORED = [
    None,
    {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    {"quant_method": "fp8", "activation_scheme": "dynamic"},
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
]
ASKED = ["", "awq", "awq_marlin", "gptq", "fp8", "modelopt", "modelopt_fp4", "compressed-tensors"]
OTHERS = [{"PERFORMANCE_MODE": "throughput"}, {"MAX_NUM_SEQS": "8"}, {"MAX_MODEL_LEN": "9000"}, {"DTYPE": "float16"}]


def test_the_planner_refuses_only_what_vllm_refuses_and_knows_its_batch(settle, schema, tmp_path_factory):
    setups = [(stored, {"QUANTIZATION": asked}) for stored in STORED for asked in ASKED]
    cases = []
    for stored, env in [*setups, *((None, env) for env in OTHERS)]:
        folder = tmp_path_factory.mktemp("setup")
        config = DENSE | ({"quantization_config": stored} if stored else {})
        cases.append((case_for(folder, config, 8, A40, schema, **env), str(folder)))
    results = settle([case.options | {"model": folder} for case, folder in cases])
    assert 15 < len([result for result in results if "error" not in result]) < len(results)
    for (case, _), result in zip(cases, results, strict=True):
        if "error" not in result:
            assert make_plan(case).failure is None, case.options
            assert list(astuple(batch_limits(case.options, A40))) == result["batch"]


IN_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SAMPLE = {
    "awq": QUANTIZED,
    "fp8-experts": QWEN3_30B_A3B | {"quantization_config": IN_BLOCKS},
    "hybrid": {
        **HYBRID,
        "text_config": HYBRID["text_config"]
        | {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4}
        | {"head_dim": 256, "linear_num_value_heads": 48, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"num_hidden_layers": 64, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16}
        | {"mtp_num_hidden_layers": 1},
        "vision_config": {"depth": 1, "out_hidden_size": 5120, "num_heads": 16},
    },
}


@pytest.mark.parametrize(
    "card", [pytest.param(card, marks=[pytest.mark.thorough] * (card != "A40")) for card in advice.GENERATIONS]
)
def test_what_fit_advises_gets_through_vllms_set_up(on_gpu, schema, tmp_path, card):
    folders = [advice.folder_for(config, name, tmp_path) for name, config in SAMPLE.items()]
    cases = [case for folder in folders for case in advice.cases_of(folder, card, schema)]
    assert len(cases) >= 10
    assert list(filter(None, map(advice.complaint, cases, advice.set_up(cases, card, on_gpu)))) == []


@pytest.mark.parametrize(
    ("card", "kinds", "dtypes"),
    [
        ("H100", ["gated-delta", "latent", "sparse", "compressed", "sliding"], ["auto"]),
        pytest.param("H100", KINDS, caches.DTYPES, marks=pytest.mark.thorough),
        pytest.param("B200", KINDS, caches.DTYPES, marks=pytest.mark.thorough),
        pytest.param("L40S", sorted(KINDS.keys() - {"sparse"}), caches.DTYPES, marks=pytest.mark.thorough),  # no kernel
    ],
    ids=["a sample", "H100", "B200", "L40S"],
)
def test_each_kind_of_cache_holds_the_tokens_that_vllm_finds(on_gpu, schema, tmp_path, card, kinds, dtypes):
    folders = [advice.folder_for(KINDS[name], name, tmp_path) for name in kinds]
    cases = [case for folder in folders for case in caches.cases_of(folder, card, schema, dtypes)]
    assert len(cases) == len(kinds) * len(dtypes)
    results = advice.set_up(cases, card, on_gpu)
    assert [result["error"] for result in results if "error" in result] == []
    assert [miss for case, result in zip(cases, results, strict=True) for miss in caches.misses(case, result)] == []
