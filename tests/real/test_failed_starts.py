"""How the real worker mends a start that fails, and when it gives up."""

import contextlib
import re

import psutil
import pytest

from tests.support import CPU_FEATURES
from tests.support.endpoint import completion, deployed, failure_of
from tests.support.processes import WITH_FAULTS, cli, wait_until


def test_a_kv_cache_too_small_at_start_is_reported_to_every_job(one_layer):
    env = {"KV_CACHE_MEMORY_BYTES": "1M", "MAX_MODEL_LEN": "8192", "FIT_CHECK": "warn"}
    with deployed(one_layer | env) as endpoint:
        for _ in range(2):
            failure = endpoint.failure(completion())
            assert (failure["code"], failure["retryable"]) == ("context_does_not_fit", False)
            assert f"MAX_MODEL_LEN={failure['details']['longest']}" in failure["fix"]
        assert "Starting despite this" in endpoint.worker.log
        wait_until(lambda: len(endpoint.worker.family()) == 2)  # only the heartbeat is left


@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        ("oom", "set KV_CACHE_MEMORY_BYTES="),
        pytest.param("unless_spawned", "Features: evidence, guards,", marks=pytest.mark.thorough),
    ],
)
def test_a_failed_start_is_cured(one_layer, fault, cure):
    with deployed(one_layer | WITH_FAULTS | {"FAULT_AT_START": fault}) as endpoint:
        assert endpoint.output(completion())["usage"]["completion_tokens"] > 0
        assert cure in endpoint.worker.log


def test_known_causes_are_cured_one_after_the_other_and_the_cures_are_shown(one_layer):
    with deployed(one_layer | WITH_FAULTS | {"FAULT_AT_START": "curable"}) as endpoint:
        assert endpoint.output({"prompt": "Hi", "max_tokens": 1})["worker"]["features"] == list(CPU_FEATURES)
        assert "To make it permanent, set MAX_NUM_SEQS=7 VLLM_USE_DEEP_GEMM=0." in endpoint.worker.log
        metrics = endpoint.output({"route": "/metrics"})
        assert 'vllm_worker_changed_setting{value="7",variable="MAX_NUM_SEQS"} 1' in metrics

        report = cli("smoke", endpoint.url, "--full")
        assert report.returncode == 0, report.stdout
        for words in ("ok     long_streams", "ok     cancel", "imports", "KV cache", "resume", "VLLM_USE_DEEP_GEMM=0"):
            assert words in report.stdout
        assert re.search(r"One user: \d+ tokens a second; fit has no estimate for the device CPU", report.stdout)


def test_a_start_that_stands_still_names_its_phase_and_tells_one_job(one_layer):
    with deployed(one_layer | {"VLLM_STARTUP_TIMEOUT": "2"}) as endpoint:
        told, left = endpoint.submit(completion()), endpoint.submit(completion())

        def freeze_fork_servers():
            for process in endpoint.worker.family():
                with contextlib.suppress(psutil.Error):
                    if {"forkserver", "core"} & set(process.cmdline()):
                        process.suspend()
            return endpoint.worker.process.poll() is not None

        wait_until(freeze_fork_servers)
        assert endpoint.worker.process.returncode == 1
        assert re.search(r"The worker exits. startup_timeout: .*phase 'imports'", endpoint.worker.log)
        assert endpoint.status(told)["delayTime"] >= 30_000
        assert (failure_of(endpoint.status(told))["retryable"], endpoint.status(left)["status"]) == (True, "IN_QUEUE")


@pytest.mark.thorough
def test_the_same_exception_at_two_starts_is_the_deployments(one_layer):
    with deployed(one_layer | WITH_FAULTS | {"FAULT_AT_START": "bug"}) as endpoint:
        failure = endpoint.failure(completion())
        assert "set ENGINE_FEATURES=none" in endpoint.worker.log
    assert (failure["code"], failure["retryable"]) == ("invalid_config", False)
    assert "ValueError: The moon is in the wrong phase" in failure["message"]


def test_a_parser_whose_tokens_the_model_lacks_is_refused_before_any_start(one_layer):
    with deployed(one_layer | {"REASONING_PARSER": "deepseek_r1"}) as endpoint:
        assert endpoint.failure(completion())["fix"] == "Set REASONING_PARSER=auto, or unset it."
        assert "EngineCore" not in endpoint.worker.log


@pytest.mark.thorough
def test_a_value_that_only_vllm_can_judge_is_named(one_layer):
    with deployed(one_layer | {"COMPILATION_CONFIG": '{"mode": "nonsense"}'}) as endpoint:
        failure = endpoint.failure(completion())
        assert failure["code"] == "invalid_config"
        assert "COMPILATION_CONFIG" in failure["fix"]


@pytest.mark.feature("fork")
def test_graphs_that_answer_wrongly_are_found_before_the_first_job_and_plain_vllm_serves(smollm2_folder):
    env = {"MODEL_NAME": str(smollm2_folder), "FAULT_AT_START": "wrong_graphs"}
    plugin = {"TOOL_PARSER_PLUGIN": f"{WITH_FAULTS['PYTHONPATH']}/graphs_on_a_cpu.py"}
    with deployed(env | WITH_FAULTS | plugin) as endpoint:
        assert "Paris" in endpoint.output(completion("The capital of France is"))["choices"][0]["text"]
        log = endpoint.worker.log
    assert re.search(r"(?s)so the answers would be wrong.*which is noise.*Features: none", log)
