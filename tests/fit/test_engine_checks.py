"""What vLLM checks beside memory."""

import functools

import pytest

from tests.support.models import LLAMA31_8B, case_for, llama
from vllm_worker.fit.advice import ways_out
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.fit.verdict import make_plan

H100 = find_hardware("H100", 1)
QWEN35_27B = llama(64, 5120, 17408, 24, 4, 248320, 262144, head_dim=256, model_type="qwen3_5") | {
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.fixture
def case(tmp_path):
    return functools.partial(case_for, tmp_path)


def test_a_hybrid_model_gets_no_more_sequences_than_its_cache_has_blocks(case):
    plan = make_plan(case(QWEN35_27B, 51, H100))
    assert (plan.verdict, plan.chosen["max_num_seqs"]) == ("fits", 256)
    assert plan.budget.kv_layout.state_block_bytes() == pytest.approx(16 * 784 * 4096, rel=0.01)


@pytest.mark.parametrize(
    ("config", "card", "env"),
    [(LLAMA31_8B, "H100", {}), (QWEN35_27B, "H100", {"ENFORCE_EAGER": "1"}), (QWEN35_27B, "B200", {})],
)
def test_otherwise_the_number_is_left_to_vllm(case, config, card, env):
    assert "max_num_seqs" not in make_plan(case(config, 51, find_hardware(card, 1), **env)).options


def test_the_users_own_number_stays_with_a_warning(case):
    plan = make_plan(case(QWEN35_27B, 51, H100, MAX_NUM_SEQS="1024"))
    assert (plan.verdict, plan.options["max_num_seqs"]) == ("tight", 1024)
    assert "Set MAX_NUM_SEQS=256" in plan.notes[-1]


@pytest.mark.parametrize(
    ("change", "on_ampere"),
    [
        ({}, True),
        ({"kv_lora_rank": 2048}, False),
        ({"model_type": "gpt_oss"}, False),
        ({"model_type": "gemma4"}, False),
        ({"head_dim": 160}, False),
    ],
)
@pytest.mark.parametrize("card", ["RTX 3090", "RTX 4090"])
def test_an_fp8_cache_is_advised_and_fits_only_where_a_back_end_takes_it(case, change, on_ampere, card):
    is_taken = on_ampere or card == "RTX 4090"
    on_card = functools.partial(case, LLAMA31_8B | change, 15, find_hardware(card, 1))
    assert make_plan(on_card(KV_CACHE_DTYPE="fp8")).verdict == ("fits" if is_taken else "tight")
    assert any("kv_cache_dtype" in way.settings for way in ways_out(on_card(MAX_MODEL_LEN="60000"))) == is_taken


@pytest.mark.parametrize(
    ("change", "tensor"),
    [
        ({}, 8),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}, "intermediate_size": 13824}, 4),
        ({"vision_config": {"num_heads": 12}}, 4),
    ],
)
def test_a_model_is_split_only_where_groups_and_towers_stay_whole(case, change, tensor):
    on_eight = functools.partial(case, LLAMA31_8B | change, 15, find_hardware("A40", 8))
    assert make_plan(on_eight()).options["tensor_parallel_size"] == tensor
    assert make_plan(on_eight(TENSOR_PARALLEL_SIZE="8")).verdict == ("fits" if tensor == 8 else "tight")
