import functools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import AWQ, LLAMA2_7B, LLAMA3_8B, LLAMA3_70B, LLAMA31_8B, TINY, card, case_for, llama
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.fit import report
from vllm_worker.fit.advice import advised_plan, ways_out
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.fit.verdict import make_plan
from vllm_worker.units import GIB, MIB, gib

A40, RTX_4090 = card(44.35), find_hardware("4090", 1)


@pytest.fixture
def case(tmp_path):
    return functools.partial(case_for, tmp_path)


@pytest.fixture
def plan(case):
    return lambda *args, **env: advised_plan(case(*args, **env))


def test_70b_on_48_gb_is_refused_and_pointed_to_4_bits_or_more_gpus(plan):
    failure = plan(LLAMA3_70B, 131.4, A40).failure
    assert (failure.code, failure.retryable) == ("model_does_not_fit", False)
    assert "131.4 GiB" in failure.message
    assert "4-bit" in failure.fix
    assert failure.details["ways_out"][-1].items() >= {"pool": "AMPERE_48", "gpus": 4}.items()


def test_its_awq_build_is_accepted_there_with_room_for_activations(plan):
    accepted = plan(LLAMA3_70B | AWQ, 37.0, A40)
    assert accepted.failure is None
    assert accepted.budget.activation_bytes > GIB / 2
    assert accepted.max_model_len >= 1024


def test_8b_fits_a_4090(plan):
    accepted = plan(LLAMA3_8B, 14.96, RTX_4090)
    assert (accepted.verdict, accepted.max_model_len) == ("fits", 8192)


def test_7b_on_16_gb_gets_a_context_that_fits(plan):
    chosen = plan(LLAMA2_7B, 12.55, card(15.59))
    assert (chosen.failure, chosen.options["max_model_len"]) == (None, -1)
    assert 1024 <= chosen.max_model_len < 4096


def test_70b_fits_8_times_40_gb(plan):
    accepted = plan(LLAMA3_70B, 131.4, card(39.5, count=8))
    assert (accepted.verdict, accepted.options["tensor_parallel_size"]) == ("fits", 8)


def test_a_half_occupied_gpu_is_planned_on_its_free_memory(plan):
    half = replace(A40, free_bytes=A40.total_bytes // 2)
    small = plan(LLAMA3_8B, 14.96, half, GPU_MEMORY_UTILIZATION="0.95")
    assert (small.failure, small.options["gpu_memory_utilization"]) == (None, 0.48)
    assert plan(LLAMA3_8B, 30, half).failure.code == "gpu_unavailable"
    assert plan(LLAMA3_70B, 131.4, half).failure.code == "model_does_not_fit"


def test_a_small_model_on_four_large_gpus_is_explained(plan):
    _, weights, _, cache, *_ = report.table(plan(LLAMA31_8B | AWQ, 5.37, card(31.34, count=4)))
    assert float(weights.split()[1]) == pytest.approx(1.4, abs=0.1)
    assert float(cache.split()[2]) > 25
    assert "not a leak" in cache


def test_an_explicit_context_is_refused_with_one_that_fits(plan):
    failure = plan(LLAMA31_8B, 14.96, RTX_4090, MAX_MODEL_LEN="131072").failure
    assert (failure.code, failure.details["kv_needed_gib"]) == ("context_does_not_fit", 16)
    length = failure.details["ways_out"][0]["settings"]["max_model_len"]
    assert length > 16384
    assert plan(LLAMA31_8B, 14.96, RTX_4090, MAX_MODEL_LEN=str(length)).verdict == "fits"


def test_a_context_past_the_models_own_is_refused_unless_allowed(plan):
    assert "MAX_MODEL_LEN=8192" in plan(LLAMA3_8B, 15, A40, MAX_MODEL_LEN="9000").failure.fix
    assert plan(LLAMA3_8B, 15, A40, MAX_MODEL_LEN="9000", VLLM_ALLOW_LONG_MAX_MODEL_LEN="1").failure is None


@given(st.floats(8, 150), st.sampled_from([15.59, 23.52, 44.35, 79.25]), st.sampled_from(["", "8192", "131072"]))
def test_every_way_out_passes_the_planner(case, checkpoint_gib, card_gib, context):
    asked = case(LLAMA31_8B, checkpoint_gib, card(card_gib), MAX_MODEL_LEN=context)
    ways = ways_out(asked)
    assert ways[-1].pool
    for way in ways:
        if way.settings or way.pool:
            changed = asked.on(find_hardware(way.pool, way.gpus)) if way.pool else asked.with_options(way.settings)
            assert make_plan(changed).failure is None


@pytest.mark.parametrize(
    ("heads", "gpus", "env", "used"),
    [
        (32, 4, {}, 4),
        (32, 4, {"TENSOR_PARALLEL_SIZE": "1"}, 4),
        (32, 4, {"TENSOR_PARALLEL_SIZE": "2"}, 2),
        (32, 4, {"USE_ALL_GPUS": "false"}, 1),
        (32, 4, {"PIPELINE_PARALLEL_SIZE": "2"}, 2),
        (32, 3, {}, 2),
        (28, 8, {}, 4),
    ],
)
def test_all_gpus_are_used_where_the_heads_divide(plan, heads, gpus, env, used):
    chosen = plan(llama(32, 128 * heads, 14336, heads, 4, 32000, 4096), 15, card(24, gpus), **env)
    assert chosen.options.get("tensor_parallel_size", 1) == used
    assert chosen.notes


@pytest.mark.parametrize(("size", "fix"), [("3", "TENSOR_PARALLEL_SIZE=4"), ("8", "8 GPUs per worker")])
def test_a_parallel_size_that_cannot_work_is_refused(plan, size, fix):
    assert fix in plan(LLAMA3_8B, 15, card(24, 4), TENSOR_PARALLEL_SIZE=size).failure.fix


HYBRID = {"full_attention_interval": 4, "linear_num_value_heads": 2, "linear_key_head_dim": 2}


@pytest.mark.parametrize(
    ("config", "gpus", "env", "expected_bytes"),
    [
        (LLAMA31_8B, 1, {}, 8192 * 32 * 8 * 256 * 2),
        (LLAMA31_8B, 1, {"KV_CACHE_DTYPE": "fp8"}, 8192 * 32 * 8 * 256),
        (LLAMA31_8B, 16, {}, 8192 * 32 * 1 * 256 * 2),  # a head is copied, never halved
        (LLAMA31_8B, 2, {"PIPELINE_PARALLEL_SIZE": "2"}, 8192 * 16 * 8 * 256 * 2),
        ({"text_config": LLAMA31_8B}, 1, {}, 8192 * 32 * 8 * 256 * 2),
        (LLAMA31_8B | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 2, {}, 8192 * 32 * 576 * 2),
        (LLAMA31_8B | {"sliding_window": 1024, "sliding_window_pattern": 2}, 1, {}, (8192 + 1024) * 16 * 8 * 256 * 2),
        (LLAMA31_8B | HYBRID | {"linear_value_head_dim": 2}, 1, {}, 8192 * 8 * 8 * 256 * 2 + 24 * (8 + 3 * 4) * 2),
    ],
)
def test_kv_cache_of_one_request(plan, config, gpus, env, expected_bytes):
    layout = plan(config, 15, card(80, gpus), **env).budget.kv_layout
    assert layout.request_bytes(8192, at_least=True) == expected_bytes


@pytest.mark.parametrize(
    ("env", "weights_gib"),
    [
        ({"DTYPE": "float32"}, 29.92),
        ({"QUANTIZATION": "fp8"}, 8.46),
        ({"CPU_OFFLOAD_GB": "4"}, 10.96),
        ({"ENABLE_LORA": "1", "MAX_LORAS": "4", "MAX_LORA_RANK": "64"}, 16.21),
    ],
)
def test_what_changes_the_weights(plan, env, weights_gib):
    assert gib(plan(LLAMA3_8B, 14.96, A40, **env).budget.weight_bytes) == weights_gib


def test_a_draft_model_costs_weights_and_cache(case):
    alone = case(LLAMA3_8B, 15, A40)
    paired = replace(alone, metadata=replace(alone.metadata, draft=alone.metadata.checkpoint))
    one, two = make_plan(alone).budget, make_plan(paired).budget
    assert two.weight_bytes == 2 * one.weight_bytes
    assert two.kv_layout.request_bytes(64) == 2 * one.kv_layout.request_bytes(64)


def test_an_adapters_rank_is_allowed_for_or_refused(case):
    base = case(LLAMA3_8B, 15, A40)
    adapted = replace(base, metadata=replace(base.metadata, adapter_ranks=(("a", 48),)))
    assert make_plan(adapted).options["max_lora_rank"] == 64
    assert make_plan(adapted.with_options({"max_lora_rank": 16})).failure.fix == "Set MAX_LORA_RANK=64."


def test_host_memory_and_shared_memory_are_checked(plan):
    small_host = replace(card(24, 2), host_ram_bytes=8 * GIB, shared_memory_bytes=64 * MIB)
    assert plan(LLAMA3_8B, 15, small_host, CPU_OFFLOAD_GB="4").failure.code == "host_out_of_memory"
    assert "--shm-size" in plan(LLAMA3_8B, 15, small_host).notes[-1]


def test_an_unknown_shape_still_has_its_weights_checked(plan):
    assert plan({"model_type": "new"}, 30, RTX_4090).failure.code == "model_does_not_fit"
    assert plan({"model_type": "new"}, 10, RTX_4090).failure is None


def test_from_vllm_0_35_on_the_whole_gpu_is_planned_less_a_margin(plan):
    old, new = (plan(LLAMA3_8B, 15, A40, replace(WITHOUT_ENGINE, version=v)).budget for v in ("0.32.0", "0.35.0"))
    assert gib(old.allowed_bytes) == 40.8
    assert old.allowed_bytes < new.allowed_bytes < A40.total_bytes - GIB


@pytest.mark.parametrize(
    ("stated", "env", "capability", "code", "words"),
    [
        ("fp8", {"QUANTIZATION": "gguf"}, 8.9, "quantization_mismatch", "is 'gguf', but .* with 'fp8'.*Unset"),
        (None, {"QUANTIZATION": "awq"}, 8.9, "quantization_mismatch", "plain weights.*already AWQ"),
        (None, {"QUANTIZATION": "squeezellm"}, 8.9, "quantization_mismatch", "has no method 'squeezellm'"),
        ("mxfp4", {}, 7.5, "quantization_mismatch", "needs compute capability 8.0"),
        ("bitsandbytes", {}, 8.9, "quantization_mismatch", "vllm-bnb-plugin"),
        (None, {"LOAD_FORMAT": "bitsandbytes"}, 8.9, "quantization_mismatch", "vllm-bnb-plugin"),
        (None, {"DTYPE": "bfloat16"}, 7.5, "invalid_config", "DTYPE=auto"),
    ],
)
def test_quantization_that_cannot_work(plan, schema, stated, env, capability, code, words):
    config = LLAMA3_8B | {"quantization_config": {"quant_method": stated}}
    with pytest.raises(Exception, match=f"{code}: .*{words}"):
        raise plan(config, 8, card(24, capability=capability), replace(schema, device="cuda"), **env).failure


@pytest.mark.parametrize(
    ("stated", "asked"),
    [("awq", "AWQ"), ("awq", "awq_marlin"), ("gptq", "gptq"), ("compressed-tensors", ""), ("bitsandbytes", "")],
)
def test_a_quantized_checkpoint_gets_no_flag(plan, schema, stated, asked):
    config = LLAMA3_8B | {"quantization_config": {"quant_method": stated}}
    accepted = plan(config, 6, A40, schema.as_in_image(), QUANTIZATION=asked)
    assert (accepted.failure, accepted.options.get("quantization")) == (None, None)


OWN_CODE = {"architectures": ["NewForCausalLM"], "auto_map": {"AutoModelForCausalLM": "modeling.New"}}


@pytest.mark.parametrize(
    ("changes", "env", "words"),
    [
        ({"architectures": ["NewForCausalLM"]}, {}, "Neither vLLM 0.32.0 nor Transformers"),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, {}, "decoder-only"),
        (OWN_CODE, {}, "TRUST_REMOTE_CODE=true"),
        (OWN_CODE, {"TRUST_REMOTE_CODE": "1"}, "None"),
        ({"architectures": ["HeliumForCausalLM"]}, {}, "None"),  # only Transformers has it
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "None"),
    ],
)
def test_architectures(plan, schema, changes, env, words):
    assert words in str(plan(TINY | changes, 1, A40, schema.as_in_image(), **env).failure)


def test_a_fast_start_yields_to_the_users_own_word_on_compiling(plan, schema):
    def compilation(**env):
        return plan(LLAMA3_8B, 15, A40, schema, **env).chosen.get("compilation_config")

    assert compilation(START_MODE="throughput") is None
    assert compilation(START_MODE="Fast", ENFORCE_EAGER="false")["mode"] == 0
    assert compilation(START_MODE="fast", ENFORCE_EAGER="true") is None
    assert compilation(START_MODE="fast", COMPILATION_CONFIG='{"mode": 3}') is None
    assert "cudagraph_capture_sizes" not in compilation(START_MODE="fast", MAX_CUDAGRAPH_CAPTURE_SIZE="8")
