"""What one attempt gives vLLM, and what is made of its outcome."""

import json
from dataclasses import replace

import pytest

from benchmarks import families
from tests.support.models import LLAMA31_8B, card, case_for
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import shipped_schema
from vllm_worker.engine.diagnosis.causes import Evidence, diagnose_death, stalled_start
from vllm_worker.engine.installation import engine_environment
from vllm_worker.engine.protocol import Facts
from vllm_worker.fit.verdict import make_plan
from vllm_worker.startup import time_limit
from vllm_worker.startup.attempt import plan_attempt
from vllm_worker.startup.outcome import changes_of, check_context
from vllm_worker.startup.precautions import Precautions
from vllm_worker.startup.prepared import Prepared

FIRST = Facts(max_model_len=32768, max_num_seqs=256, kv_tokens=200_000, generates=True, kv_bytes=2**34)


@pytest.fixture
def prepare(tmp_path):
    def prepare(config=LLAMA31_8B, capability=8.6, cards=2, **env):
        case = case_for(tmp_path, config, 15, card(44, cards, capability), shipped_schema(), **env)
        plan = make_plan(case)
        deployment = read_deployment({"MODEL_NAME": str(tmp_path)} | env, shipped_schema())
        return Prepared(deployment, case, plan, plan.options, phases="")

    return prepare


def test_a_cure_reaches_vllm_as_a_flag_or_as_a_variable(prepare):
    attempt = plan_attempt(prepare(), Precautions(cures=({"MAX_NUM_SEQS": "7", "VLLM_USE_DEEP_GEMM": "0"},)))
    assert "--max-num-seqs=7" in attempt.spec.arguments
    assert attempt.cured_variables == {"VLLM_USE_DEEP_GEMM": "0"}


@pytest.mark.parametrize("rung", range(4))
def test_no_rung_undoes_a_cure(prepare, rung):
    cures = ({"MAX_NUM_BATCHED_TOKENS": "2096"}, {"MAX_NUM_SEQS": "8"})
    options = plan_attempt(prepare(), Precautions(rung, cures=cures)).settings.options
    assert (options["max_num_batched_tokens"], options["max_num_seqs"] <= 8) == (2096, True)


@pytest.mark.parametrize(("rung", "cures"), [(0, ()), (2, ({"MAX_NUM_BATCHED_TOKENS": "4100"},))])
def test_a_cure_overrides_a_rung_but_not_the_user(prepare, rung, cures):
    attempt = plan_attempt(prepare(MAX_NUM_BATCHED_TOKENS="4096"), Precautions(rung))
    message = "max_tokens_per_mm_item (4100) is larger than max_num_batched_tokens"
    raised = {"chain": [{"types": ["ValueError"], "message": message}], "functions": []}
    assert diagnose_death(Evidence(False, [raised]), attempt.settings).cures == cures


def test_a_choice_that_is_taken_back_is_not_given_and_is_named(prepare):
    prepared = prepare()
    planned = plan_attempt(prepared, Precautions())
    attempt = plan_attempt(prepared, Precautions().without("compilation_config").without_feature("fork"))
    (left_out,) = set(planned.spec.arguments) - set(attempt.spec.arguments)
    assert left_out.startswith("--compilation-config=")

    changes = changes_of(prepared, attempt, None)
    assert "fork" not in changes.pop("engine_features").split(",")
    assert changes == {"compilation_config": {}}


def test_the_variables_that_are_named_give_the_same_start(prepare):
    prepared = prepare()
    attempt = plan_attempt(prepared, Precautions().without("compilation_config", "tensor_parallel_size"))
    env = {name.upper(): str(value) for name, value in changes_of(prepared, attempt, None).items()}
    options = plan_attempt(prepare(**env), Precautions()).settings.options
    assert (options.get("tensor_parallel_size", 1), options.get("compilation_config", {})) == (1, {})


@pytest.mark.parametrize(
    ("env", "precautions", "value"),
    [
        ({}, Precautions(), "1"),
        ({}, Precautions().without("compilation_config"), None),
        ({"START_MODE": "throughput"}, Precautions(), None),
        ({"COMPILATION_CONFIG": '{"mode": 0}'}, Precautions(), None),
        ({"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}, Precautions(), None),
    ],
)
def test_only_the_workers_own_fast_start_asks_for_breakable_graphs(prepare, env, precautions, value):
    """With them, vLLM would not compile."""
    assert plan_attempt(prepare(**env), precautions).spec.env.get("VLLM_USE_BREAKABLE_CUDAGRAPH") == value


@pytest.mark.parametrize(
    ("family", "mode", "compiles"),
    [(families.QWEN35, "auto", True), (families.QWEN35, "fast", False), (families.QWEN3, "auto", False)],
)
def test_without_the_fused_norm_a_model_that_needs_it_compiles(prepare, family, mode, compiles):
    prepared = prepare(family.config(32), cards=1, START_MODE=mode)
    assert "compilation_config" in plan_attempt(prepared, Precautions()).settings.options
    attempt = plan_attempt(prepared, Precautions().without_feature("fused_norm"))
    assert ("compilation_config" not in attempt.settings.options) == compiles


@pytest.mark.parametrize(
    ("where", "fusion"),
    [
        ({"capability": 9.0}, {"fuse_allreduce_rms": False}),
        ({"capability": 9.0, "START_MODE": "fast"}, None),
        ({"capability": 9.0, "COMPILATION_CONFIG": '{"mode": 3}'}, None),
        ({"capability": 9.0, "COMPILATION_CONFIG": '{"pass_config": null}'}, None),
        ({"capability": 8.6}, None),
    ],
)
def test_the_cure_for_several_cards_turns_the_fused_all_reduce_off_where_it_is_on(prepare, where, fusion):
    def cures_after_a_hang(attempt):
        return stalled_start(90, "setup", attempt.settings, ran_out_of_time=True).cures

    prepared = prepare(**where)
    cured = plan_attempt(prepared, Precautions(cures=cures_after_a_hang(plan_attempt(prepared, Precautions()))))
    assert cured.settings.options.get("compilation_config", {}).get("pass_config") == fusion
    assert cures_after_a_hang(cured) == ()


def test_the_helpers_are_told_one_cards_share_of_the_heads(prepare):
    order = json.loads(plan_attempt(prepare(families.QWEN35.config(32)), Precautions()).spec.env["WORKER_KERNELS_FOR"])
    assert list(order.values()) == [86, "qwen3_5", 248320, 8, 24]


def test_a_restart_gets_the_measured_cache_and_that_is_no_change(prepare):
    prepared = prepare()
    attempt = plan_attempt(prepared, Precautions(), first=FIRST)
    assert f"--kv-cache-memory-bytes={2**34}" in attempt.spec.arguments
    assert changes_of(prepared, attempt, FIRST) == {}


@pytest.mark.parametrize(
    ("first", "context", "code"),
    [
        (FIRST, 32768, None),
        (FIRST, 32767, "context_does_not_fit"),
        (None, 2048, None),
        (None, 900, "model_does_not_fit"),
    ],
)
def test_a_context_that_has_shrunk_or_is_useless_is_refused(prepare, first, context, code):
    prepared = prepare()
    failure = check_context(
        prepared, plan_attempt(prepared, Precautions()), replace(FIRST, max_model_len=context), first
    )
    assert (failure and failure.code) == code


def test_runpods_keys_do_not_reach_the_engine():
    secrets = ("RUNPOD_AI_API_KEY", "RUNPOD_API_KEY", "RUNPOD_ENDPOINT_SECRET", "RUNPOD_WEBHOOK_PING", "API_KEY")
    env = engine_environment(dict.fromkeys((*secrets, "VLLM_API_KEY"), "secret") | {"RUNPOD_POD_ID": "a"}, None)
    assert ("secret" in env.values(), env["RUNPOD_POD_ID"]) == (False, "a")


@pytest.mark.parametrize(
    ("env", "limit_s", "silence_s"),
    [
        ({}, float("inf"), 600),
        ({"RUNPOD_ENDPOINT_ID": "a"}, 420, 180),
        ({"RUNPOD_ENDPOINT_ID": "a", "RUNPOD_INIT_TIMEOUT": "soon"}, 420, 180),
        ({"RUNPOD_ENDPOINT_ID": "a", "RUNPOD_INIT_TIMEOUT": ' "900" '}, 900, 420),
        ({"RUNPOD_ENDPOINT_ID": "a", "VLLM_STARTUP_TIMEOUT": "1800"}, 420, 1800),
    ],
)
def test_the_time_for_a_start(prepare, env, limit_s, silence_s):
    deployment = prepare(**env).deployment
    assert (time_limit.start_limit_s(deployment.env), time_limit.silence_limit_s(deployment)) == (limit_s, silence_s)


def test_plain_vllm_gets_no_feature(prepare):
    assert plan_attempt(prepare(), Precautions()).spec.features
    assert not plan_attempt(prepare(), Precautions().without("engine_features")).spec.features
