import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ladder import attempts_while
from vllm_worker.failures import CODES, Cause, Failure
from vllm_worker.fit.memory import Batch
from vllm_worker.startup.ladder import FailedStart, after_death, after_failed_restarts, after_failed_starts
from vllm_worker.startup.precautions import FEATURES_CHOICE, MeasuredCache, Precautions

OPTIONS = {"max_model_len": 32768, "gpu_memory_utilization": 0.95}
CHOSEN = ["tensor_parallel_size", "compilation_config", "reasoning_parser", "tool_call_parser", FEATURES_CHOICE]


def raised(text="It is odd", code="engine_dead", **details):
    return Failure(code, "", "", cause=Cause(**{"exception": "ValueError", "exception_text": text} | details))


def following(precautions, failure, **options):
    return after_failed_starts([FailedStart(precautions, failure)], CHOSEN, **options)


def test_the_rungs_change_neither_context_nor_weights_and_first_keep_the_compile_cache():
    assert [Precautions(rung).changes(OPTIONS, Batch(8192, 1024)) for rung in range(4)] == [
        {},
        {"gpu_memory_utilization": 0.91},
        {"gpu_memory_utilization": 0.87, "max_num_seqs": 128, "max_num_batched_tokens": 4096},
        {"gpu_memory_utilization": 0.87, "max_num_seqs": 128, "max_num_batched_tokens": 4096, "enforce_eager": True},
    ]


def test_an_oom_at_every_start_climbs_the_rungs_and_ends_on_plain_vllm():
    tried = attempts_while(Failure("gpu_out_of_memory", "", ""), CHOSEN)
    assert [(each.rung, each.is_plain) for each in tried] == [(0, False), (1, False), (2, False), (3, False), (3, True)]


def test_when_a_smaller_cache_cannot_hold_the_context_the_batch_shrinks_instead():
    precautions = following(Precautions(rung=1), Failure("context_does_not_fit", "", ""))
    assert precautions.changes(OPTIONS, Batch(2048, 256)) == {"max_num_seqs": 128}


def test_host_oom_has_its_own_cure():
    precautions = following(Precautions(), Failure("host_out_of_memory", "", ""))
    assert precautions.changes(OPTIONS, Batch(2048, 64)) == {"max_num_seqs": 32, "mm_processor_cache_gb": 0}


def test_weights_that_do_not_load_get_no_rung():
    assert attempts_while(Failure("gpu_out_of_memory", "", "", cause=Cause(phase="weights")), []) == [Precautions()]


@pytest.mark.parametrize(
    ("rung", "context_bytes", "size_bytes"), [(0, 10, 1000), (1, 10, 920), (2, 10, 840), (2, 900, 900), (2, 1020, 1000)]
)
def test_a_restart_is_sized_from_the_measured_cache_and_keeps_the_context(rung, context_bytes, size_bytes):
    changes = Precautions(rung).changes(OPTIONS, Batch(2048, 256), MeasuredCache(1000, context_bytes, gpu_bytes=2000))
    assert changes["kv_cache_memory_bytes"] == size_bytes


def test_with_no_evidence_each_guess_is_tried_by_itself_and_then_all_together():
    assert [sorted(each.withdrawn) for each in attempts_while(raised(), CHOSEN)] == [
        [],
        [FEATURES_CHOICE],
        ["compilation_config"],
        ["tensor_parallel_size"],
        ["compilation_config", FEATURES_CHOICE, "tensor_parallel_size"],
    ]


def test_a_feature_that_raised_goes_alone_at_a_start_and_after_a_death():
    alone = Precautions(dropped_features=frozenset(["guards"]))
    failure = raised(feature="guards")
    assert following(Precautions(), failure) == after_death(Precautions(), failure) == alone


def test_a_parser_that_was_not_at_fault_comes_back():
    tried = attempts_while(raised(code="invalid_config", options={"reasoning_parser", "tool_call_parser"}), CHOSEN)
    assert [each.withdrawn for each in tried[1:3]] == [{"reasoning_parser"}, {"tool_call_parser"}]


def test_a_change_stays_once_the_start_gets_further():
    failed = [FailedStart(Precautions(), raised(feature="guards"))]
    failed.append(FailedStart(after_failed_starts(failed, CHOSEN), Failure("gpu_out_of_memory", "", "")))
    assert after_failed_starts(failed, CHOSEN) == Precautions(rung=1, dropped_features=frozenset(["guards"]))


def test_when_the_time_is_up_only_what_the_evidence_points_to_is_tried():
    assert following(Precautions(), raised(), may_guess=False) is None
    assert following(Precautions(), raised(feature="guards"), may_guess=False).dropped_features == {"guards"}


def test_no_choice_is_taken_back_for_a_full_disk():
    tried = attempts_while(Failure("disk_full", "", ""), CHOSEN)
    assert [each.withdrawn for each in tried] == [set()]


def test_a_restart_keeps_the_plan_and_loses_its_features_only_if_it_fails_twice():
    failed = [FailedStart(Precautions(), raised())]
    for _ in range(3):
        failed.append(FailedStart(after_failed_restarts(failed, CHOSEN), raised()))
    assert [start.precautions.withdrawn for start in failed] == [set(), set(), {FEATURES_CHOICE}, set()]


DETAILS = [{}, {"signal": "SIGKILL"}, {"feature": "fork"}, {"exception": "KeyError"}, {"phase": "weights"}]
FAILURES = st.builds(
    Failure, st.sampled_from(sorted(CODES)), st.sampled_from(["", "parser"]), st.just(""), st.sampled_from(DETAILS)
)


@given(st.lists(FAILURES, min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_fuzz_a_start_ends_and_nothing_is_blamed_before_plain_vllm_has_failed(failures, chance):
    failed, precautions = [], Precautions()
    while precautions:
        failed.append(FailedStart(precautions, chance.choice(failures)))
        precautions = after_failed_starts(failed, CHOSEN)
        assert len(failed) < 20
    assert failed[-1].failure.code == "disk_full" or any(start.precautions.is_plain for start in failed)


def test_wrong_graphs_take_back_the_features_and_the_fast_mode_at_once():
    wrong = Failure("engine_dead", "", "", cause=Cause(has_wrong_graphs=True))
    following = after_failed_starts([FailedStart(Precautions(), wrong)], CHOSEN)
    assert following.withdrawn == {FEATURES_CHOICE, "compilation_config"}
