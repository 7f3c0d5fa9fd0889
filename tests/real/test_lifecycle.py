"""How the real worker takes jobs and ends."""

import asyncio
import json
import re
import subprocess
import time

import openai
import pytest

from tests.support import ROOT, SMOLLM2
from tests.support.endpoint import completion, deployed, events_in, failure_of, text_in
from tests.support.processes import HANDLER, WITH_FAULTS, is_running, wait_until

ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "vllm_xargs": {"fault": "slow", "seconds": 0.02}}


def assert_all_gone(processes):
    assert len(processes) == 5  # the worker, its heartbeat, the fork server, the engine and its core
    wait_until(lambda: not any(map(is_running, processes)))


def test_test_input_prints_a_real_answer(smollm2_folder):
    job = {"input": {"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}}
    command = ["env", f"MODEL_NAME={SMOLLM2}", *HANDLER, "--test_input", json.dumps(job)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in json.loads(done.stdout)["output"][0]["choices"][0]["text"]
    assert re.search(r"Ready after .*checks .*download .*imports .*weights .*compile ", done.stderr)


def test_the_hubs_tests_pass_with_only_the_harnesss_urls_and_a_start_command(one_layer):
    unset = ["env", "-u", "RUNPOD_WEBHOOK_POST_STREAM", "-u", "RUNPOD_WEBHOOK_PING", "-u", "MODEL_NAME"]
    start_command = ["--model", one_layer["MODEL_NAME"], "--served-model-name", "from the command"]
    tests = json.loads((ROOT / ".runpod/tests.json").read_text())["tests"]
    with deployed(one_layer, [*unset, *HANDLER, *start_command]) as endpoint:
        outputs = [endpoint.output(test["input"]) for test in tests]
    assert outputs[-1]["data"][0]["id"] == "from the command"


def test_sigterm_under_load(one_layer):
    with deployed(one_layer | WITH_FAULTS | {"SHUTDOWN_GRACE_PERIOD": "8", "MAX_CONCURRENCY": "3"}) as endpoint:
        ids = [endpoint.submit(completion(**ENDLESS | more)) for more in ({}, {"stream": True}, {"max_tokens": 30})]
        waiting = endpoint.submit(completion())
        chunks = endpoint.chunks(ids[1])
        next(chunks)
        family = endpoint.worker.family()
        endpoint.worker.process.terminate()
        assert events_in(chunks)[-1]["error"]["code"] == "worker_stopping"
        assert endpoint.worker.process.wait(120) == 0
        assert [failure_of(endpoint.status(job_id))["retryable"] for job_id in ids[:2]] == [True, True]
        assert [endpoint.status(job_id)["status"] for job_id in (ids[2], waiting)] == ["COMPLETED", "IN_QUEUE"]
        assert_all_gone(family)


def test_other_output_settings_and_then_sigkill_of_the_worker(one_layer):
    settings = {
        "RAW_OPENAI_OUTPUT": "false",
        "PLAIN_STREAM_FORMAT": "sse",
        "REQUEST_TIMEOUT": "6",
        "MAX_RESULT_BYTES": "20000",
        "OPENAI_DEFAULT_MAX_TOKENS": "21",
        "OPENAI_SERVED_MODEL_NAME_OVERRIDE": "mine, also-mine",
        "SERVED_MODEL_NAME": "loses",
        "ROPE_SCALING": "{'type': 'yarn', 'factor': 2.0, 'original_max_position_embeddings': 8192}",
        "VLLM_EXTRA_ARGS": "--max-model-len 16K --max-logprobs=3",
    }
    with deployed(one_layer | WITH_FAULTS | settings) as endpoint:
        models = endpoint.output({"openai_route": "/v1/models"})["data"]
        assert [(model["id"], model["max_model_len"]) for model in models] == [("mine", 16384), ("also-mine", 16384)]
        assert "3" in endpoint.failure(completion(logprobs=4))["message"]
        whole = endpoint.output(completion(max_tokens=None, ignore_eos=True))
        assert (whole["model"], whole["usage"]["completion_tokens"]) == ("mine", 21)
        parsed = endpoint.chunks(endpoint.submit(completion(max_tokens=21, ignore_eos=True, stream=True)))
        assert text_in([event for chunk in parsed for event in chunk]) == whole["choices"][0]["text"]
        assert (
            events_in(endpoint.chunks(endpoint.submit({"prompt": "a", "max_tokens": 3, "stream": 1})))[-1] == "[DONE]"
        )
        assert endpoint.failure({"route": "/tokenize", "body": {"prompt": " a" * 6000}})["code"] == "result_too_large"
        assert endpoint.failure(completion(**ENDLESS))["code"] == "request_timeout"
        family = endpoint.worker.family()
        endpoint.worker.process.kill()
        assert_all_gone(family)


def test_without_replays_the_client_retries_until_the_budget_is_spent(one_layer, tmp_path):
    with deployed(one_layer | WITH_FAULTS | {"MAX_JOB_REPLAYS": "0", "MAX_ENGINE_RESTARTS": "1"}) as endpoint:
        once = {"vllm_xargs": {"fault": "oom", "once": str(tmp_path / "fired")}}
        ask = {"model": one_layer["MODEL_NAME"], "prompt": "Hi", "max_tokens": 2}
        raw = endpoint.openai.with_options(max_retries=1).completions.with_raw_response.create(**ask, extra_body=once)
        assert (raw.retries_taken, raw.parse().usage.completion_tokens) == (1, 2)
        with pytest.raises(openai.InternalServerError) as failed:
            endpoint.openai.completions.create(**ask, extra_body={"vllm_xargs": {"fault": "oom"}})
        assert (failed.value.code, failed.value.body["retryable"]) == ("gpu_out_of_memory", True)
        figures = {"requested_mib": 896, "free_mib": 493.75, "total_gib": 44.35}
        assert failed.value.body["details"].items() >= figures.items()
        assert endpoint.worker.process.wait(120) == 1


def test_no_long_job_is_taken_before_it_can_begin_even_right_after_short_ones(one_layer):
    async def far_away(request, handler):
        await asyncio.sleep(0.15)
        return await handler(request)

    def taken_of_five_endless_jobs():
        ids = [endpoint.submit(completion(**ENDLESS)) for _ in range(5)]
        wait_until(lambda: endpoint.engine_gauge("num_requests_running") == 4)
        time.sleep(2)  # for a poll, if there is one
        taken = [endpoint.status(job_id)["status"] for job_id in ids].count("IN_PROGRESS")
        for job_id in reversed(ids):
            endpoint.http.post(f"/cancel/{job_id}")
        wait_until(lambda: endpoint.engine_gauge("num_requests_running") == 0)
        return taken

    with deployed(one_layer | WITH_FAULTS | {"MAX_CONCURRENCY": "4"}) as endpoint:
        endpoint.interfere = far_away
        endpoint.output(completion())
        for _ in range(100):
            endpoint.submit(completion(max_tokens=1))
        assert taken_of_five_endless_jobs() == 4
