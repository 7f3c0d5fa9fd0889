import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_worker.failures import CODES, Failure
from vllm_worker.plan.memory import Batch
from vllm_worker.startup.ladder import FEATURES_CHOICE, MeasuredCache, Precautions, after_failed_start

OPTIONS = {"max_model_len": 32768, "gpu_memory_utilization": 0.95}


def test_the_ladder_changes_neither_context_nor_weights_and_first_keeps_the_compile_cache():
    assert [Precautions(rung).changes(OPTIONS, Batch(8192, 1024)) for rung in range(4)] == [
        {},
        {"gpu_memory_utilization": 0.91},
        {"gpu_memory_utilization": 0.87, "max_num_seqs": 128, "max_num_batched_tokens": 4096},
        {"gpu_memory_utilization": 0.87, "max_num_seqs": 128, "max_num_batched_tokens": 4096, "enforce_eager": True},
    ]


def test_when_a_smaller_cache_cannot_hold_the_context_the_batch_shrinks_instead():
    precautions = after_failed_start(Precautions(rung=1), Failure("context_does_not_fit", "", ""))
    assert precautions.changes(OPTIONS, Batch(2048, 256)) == {"max_num_seqs": 128}


def test_host_oom_has_its_own_cure():
    precautions = after_failed_start(Precautions(), Failure("host_out_of_memory", "", ""))
    assert precautions.changes(OPTIONS, Batch(2048, 64)) == {"max_num_seqs": 32, "mm_processor_cache_gb": 0}


def test_weights_that_do_not_load_are_not_tried_again():
    assert after_failed_start(Precautions(), Failure("gpu_out_of_memory", "", "", {"phase": "weights"})) is None


@given(st.lists(st.sampled_from(sorted(CODES)), min_size=7, max_size=7))
def test_fuzz_a_start_ends_within_seven_attempts(codes):
    precautions = Precautions()
    for code in codes:
        precautions = precautions and after_failed_start(precautions, Failure(code, "", ""))
    assert precautions is None


@pytest.mark.parametrize(
    ("rung", "context_bytes", "size_bytes"), [(0, 10, 1000), (1, 10, 920), (2, 10, 840), (2, 900, 900), (2, 1020, 1000)]
)
def test_a_restart_is_sized_from_the_measured_cache_and_keeps_the_context(rung, context_bytes, size_bytes):
    changes = Precautions(rung).changes(OPTIONS, Batch(2048, 256), MeasuredCache(1000, context_bytes, gpu_bytes=2000))
    assert changes["kv_cache_memory_bytes"] == size_bytes


@pytest.mark.parametrize(
    ("details", "spawn"),
    [({"signal": "SIGKILL"}, False), ({"exception": "KeyError"}, False), ({"signal": "SIGSEGV"}, True)],
)
def test_the_second_try_spawns_only_if_the_fork_may_be_the_cause(details, spawn):
    assert after_failed_start(Precautions(), Failure("engine_dead", "", "", details)).spawn == spawn


@pytest.mark.parametrize(
    ("code", "message", "withdrawn"),
    [
        ("invalid_config", "The input size is not aligned.", {"tensor_parallel_size"}),
        ("invalid_config", "The Hermes tool parser lacks a token.", {"tool_call_parser"}),
        ("disk_full", "", None),
    ],
)
def test_a_choice_of_the_workers_that_fails_is_taken_back(code, message, withdrawn):
    chosen = ["tensor_parallel_size", "tool_call_parser", "max_model_len"]
    following = after_failed_start(Precautions(), Failure(code, message, ""), chosen)
    assert (following and following.withdrawn) == withdrawn


@given(st.lists(st.sampled_from(sorted(CODES)), min_size=10, max_size=10))
def test_fuzz_nothing_is_blamed_before_plain_vllm_has_failed(codes):
    tried = [Precautions()]
    for code in codes:
        following = after_failed_start(tried[-1], Failure(code, "", ""), ["tensor_parallel_size", FEATURES_CHOICE])
        if following is None:
            break
        tried.append(following)
    assert following is None
    assert (tried[0].features(("fork",)), tried[-1].features(("fork",))) == (("fork",), ())
