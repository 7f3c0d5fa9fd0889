"""What vLLM starts, the planner does not refuse."""

import functools
import json
from dataclasses import replace

import pytest

from tests.support.models import LLAMA3_8B, LLAMA3_70B, LLAMA31_8B, QWEN3_30B_A3B, card, case_for, write_files
from vllm_worker.config.deployment import read_deployment
from vllm_worker.failures import Cause, Failure
from vllm_worker.fit import report
from vllm_worker.fit.advice import advise_after_start, considering_the_pool
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.fit.memory import Batch, batch_limits
from vllm_worker.fit.verdict import fallbacks, make_plan
from vllm_worker.model.parts import find_parts
from vllm_worker.units import gib

A40 = card(44.35)


@pytest.fixture
def case(tmp_path, schema):
    def make(config, size_gib, hardware, flags=""):
        return case_for(tmp_path, config, size_gib, hardware, schema.as_in_image(), VLLM_EXTRA_ARGS=flags)

    return make


@pytest.fixture
def plan(case):
    return lambda *args: make_plan(case(*args))


@pytest.mark.parametrize(
    ("config", "size_gib", "gpus", "flags", "weights_gib"),
    [
        (QWEN3_30B_A3B, 56.9, 2, "-dp 2 -ep", 29.87),
        (QWEN3_30B_A3B, 56.9, 2, "-dp 2", 29.87),
        (LLAMA3_8B, 15, 2, "-dp 2", 15),
        (LLAMA3_70B, 64, 1, "--offload-group-size 2 --offload-num-in-group 1", 32.8),
        (LLAMA3_8B, 15, 1, "--cpu-offload-gb 100", 0),
    ],
)
def test_weights_under_data_parallelism_and_offloading(plan, config, size_gib, gpus, flags, weights_gib):
    found = plan(config, size_gib, card(44.35, gpus), flags)
    assert (found.verdict, gib(found.budget.weight_bytes)) == ("fits", weights_gib)


def test_context_parallelism_splits_a_request(plan):
    latent = LLAMA31_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "max_position_embeddings": 2**20}
    on_eight = functools.partial(plan, latent, 64, card(24, 8))
    assert on_eight("-tp 8 --max-model-len 1M").failure.code == "context_does_not_fit"
    assert on_eight("-tp 8 -dcp 8 --max-model-len 1M").verdict == "fits"


def test_throughput_mode_doubles_the_batch():
    assert batch_limits({"performance_mode": "throughput"}, A40) == Batch(4096, 512)


@pytest.mark.parametrize(
    ("keys", "flags", "named"),
    [
        ({}, "--offload-params experts", "OFFLOAD_PARAMS"),
        ({}, "--kv-cache-dtype-skip-layers 0", "KV_CACHE_DTYPE_SKIP_LAYERS"),
        ({}, "--kv-cache-dtype nvfp4", "KV_CACHE_DTYPE=nvfp4"),
        ({}, "--hf-config-path org/other", "HF_CONFIG_PATH"),
        ({"engram_layer_ids": [1, 14]}, "", "engram_layer_ids"),
        ({"layers_left_on_the_moon": 40}, "", "layers_left_on_the_moon"),
        ({"layer_types": ["telepathy"] * 80}, "", "telepathy"),
    ],
)
def test_what_the_planner_does_not_understand_is_left_to_vllm(plan, keys, flags, named):
    shown = report.to_json(plan(LLAMA3_70B | keys, 131.4, A40, flags))
    assert (shown["verdict"], shown["max_model_len"], shown["kv_cache_tokens"]) == ("tight", None, None)
    assert named in shown["notes"][-1]


def test_what_cannot_bear_on_memory_does_not_soften_a_refusal(plan):
    flags = "--seed 1 --no-enable-prefix-caching --attention-backend FLASHINFER --enable-prompt-tokens-details -O1"
    keys = {"rms_norm_eps": 1e-5, "eos_token_id": [1, 2], "unsloth_fixed": True}
    assert plan(LLAMA3_70B | keys, 131.4, A40, flags).verdict == "no_fit"


ATTENDS, SKIPS = ({"attention": {"n_heads_in_group": 8, "no_op": no_op}} for no_op in (False, True))
HYBRID = {key: value for key, value in LLAMA31_8B.items() if key != "num_hidden_layers"}


@pytest.mark.parametrize(
    ("config", "values"),
    [
        ({"thinker_config": {"text_config": LLAMA31_8B}}, 8192 * 32 * 8 * 256),
        (LLAMA31_8B | {"block_configs": [ATTENDS, SKIPS] * 16}, 8192 * 16 * 4 * 256),
        (HYBRID | {"layers_block_type": ["mamba", "moe", "attention"] * 4}, 8192 * 4 * 8 * 256),
        (
            LLAMA31_8B | {"compress_ratios": [128] * 32, "sliding_window": 129},
            (8192 // 128 + 128) * 32 * 128 / 2,
        ),
    ],
)
def test_layouts_of_a_config(plan, config, values):
    found = plan(config, 15, A40)
    assert (found.verdict, found.max_model_len) == ("fits", 131072)
    assert found.budget.kv_layout.request_bytes(8192, at_least=True) == 2 * values


def test_mistrals_own_format_alone(tmp_path, schema):
    params = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "hidden_dim": 14336, "vocab_size": 32000}
    write_files(tmp_path, {"params.json": json.dumps(params).encode()})
    parts = find_parts(read_deployment({"MODEL_NAME": str(tmp_path)}, schema), planning_only=True)
    assert parts.metadata.checkpoint.context_limit == 128_000


def test_an_unread_model_gets_all_gpus_and_no_made_up_figures(plan):
    shown = report.to_json(plan({"model_type": "new"}, 100, card(44.35, 4)))
    assert (shown["verdict"], shown["tensor_parallel_size"], shown["max_model_len"]) == ("tight", 4, None)


def test_modelopt_takes_any_flag(plan):
    mixed = LLAMA3_8B | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}}
    assert plan(mixed, 6, A40, "--quantization modelopt_fp4").verdict == "fits"


def test_a_bitsandbytes_checkpoint_stays_on_one_gpu(plan):
    found = plan(LLAMA3_8B | {"quantization_config": {"load_in_4bit": True}}, 6, card(24, 2))
    assert "tensor_parallel_size" not in found.options


@pytest.mark.parametrize(("stated", "kinds"), [({"quant_method": "awq", "bits": 4}, 1), (None, 3)])
def test_advice_after_weights_did_not_load_has_passed_the_planner(case, stated, kinds):
    failure = Failure("gpu_out_of_memory", "", "", cause=Cause(phase="weights"))
    advised = advise_after_start(case(LLAMA3_8B | {"quantization_config": stated}, 15, card(23.5)), failure)
    assert len(advised.details["ways_out"]) == kinds
    assert ("4-bit" in advised.fix, "QUANTIZATION=fp8" in advised.fix) == (not stated, not stated)
    assert "1 x AMPERE_24" not in advised.fix


@pytest.mark.parametrize(("gpus", "size_gib", "fallback"), [(4, 15, 1), (4, 60, 2), (2, 60, None)])
def test_the_workers_choice_of_gpus_falls_back_on_the_fewest_that_hold_the_model(case, gpus, size_gib, fallback):
    asked = case(LLAMA3_8B, size_gib, card(44.35, gpus))
    changes = fallbacks(asked, make_plan(asked)).get("tensor_parallel_size", {})
    assert changes.get("tensor_parallel_size") == fallback


SLICE = "NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb"


def test_two_mig_slices_where_two_cards_would_do_are_the_hosts_matter(case):
    two_slices = replace(find_hardware(SLICE, 1), idle_slices=1)
    for flags, size_gib, passes in [("", 30, True), ("--tensor-parallel-size 2", 15, True), ("", 130, False)]:
        on_slices = case(LLAMA31_8B, size_gib, two_slices, flags)
        assert considering_the_pool(make_plan(on_slices).failure, on_slices, "").retryable == passes


@pytest.mark.parametrize(
    ("pools", "context", "passes"),
    [
        ("AMPERE_24", 32000, True),
        (f"AMPERE_24,-NVIDIA RTX A5000,-NVIDIA GeForce RTX 3090,-{SLICE}", 32000, False),
        ("AMPERE_24", 99000, False),
        ("", 32000, False),
    ],
)
def test_a_refusal_that_another_card_of_the_endpoint_would_pass_is_retryable(case, pools, context, passes):
    on_l4 = case(LLAMA31_8B, 14.96, find_hardware("L4", 1), f"--max-model-len {context}")
    failure = considering_the_pool(Failure("context_does_not_fit", "", ""), on_l4, pools)
    assert (failure.retryable, "Exclude L4" in failure.fix) == (passes, passes)
