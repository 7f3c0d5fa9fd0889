"""The real worker against a Hub on loopback: what is refused, and what is fetched."""

import json
import os
from pathlib import Path

import pytest

from tests.support.endpoint import completion, deployed, events_in
from tests.support.hub import Repo
from tests.support.models import LLAMA3_70B, repo_files, safetensors_header, write_files
from tests.support.processes import is_running, wait_until
from vllm_worker import __version__
from vllm_worker.engine.installation import Installation


@pytest.fixture
def env(hub, tmp_path):
    return {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "MODEL_NAME": "org/model"}


def test_a_model_that_does_not_fit_is_refused_with_no_weights_fetched(hub, env):
    header, size = safetensors_header({"model.weight": ("BF16", [7 * 10**12])})
    files = repo_files(LLAMA3_70B, **{"model.safetensors": header + b"weights"})
    hub.repos["org/model"] = Repo(files, sizes={"model.safetensors": len(header) + size})
    with deployed(env) as endpoint:
        failure = endpoint.failure(completion())
        assert (failure["code"], failure["retryable"]) == ("model_does_not_fit", False)
        assert events_in(endpoint.chunks(endpoint.submit(completion(stream=True)))) == [{"error": failure}]
        assert endpoint.worker.process.poll() is None
    assert hub.weight_bytes_sent("model.safetensors") == 0


def test_all_bad_settings_are_reported_together_before_the_hub_is_asked(hub, env):
    with deployed(env | {"MAX_CONCURRENCY": "lots", "DTYPE": "float12", "TOOL_CALL_PARSER": "on"}) as endpoint:
        problems = endpoint.failure({"prompt": "Hi"})["details"]["problems"]
    assert {problem["variable"] for problem in problems} == {"MAX_CONCURRENCY", "DTYPE", "TOOL_CALL_PARSER"}
    assert hub.requests == []


def test_a_hub_outage_ends_the_worker_and_leaves_the_queue_alone(hub, env):
    hub.statuses = [503] * 100
    with deployed(env) as endpoint:
        job_id = endpoint.submit(completion())
        assert endpoint.worker.process.wait(120) == 1
        assert "download_failed" in endpoint.worker.log
        assert endpoint.status(job_id)["status"] == "IN_QUEUE"


def test_a_cuda_engine_with_no_gpu_ends_the_worker_and_leaves_the_queue_alone(env, tmp_path):
    stored = Installation.find(os.environ).home / f"schema-{__version__}.json"
    as_cuda = json.dumps(json.loads(stored.read_text()) | {"device": "cuda"}).encode()
    write_files(tmp_path, {f"share/vllm-worker/{stored.name}": as_cuda, "bin/python": b"#!/bin/sh\nexec cat\n"})
    (tmp_path / "bin/python").chmod(0o755)
    with deployed(env | {"ENGINE_PYTHON": str(tmp_path / "bin/python"), "CUDA_VISIBLE_DEVICES": ""}) as endpoint:
        job_id = endpoint.submit(completion())
        assert endpoint.worker.process.wait(120) == 1
        assert "The worker exits. gpu_unavailable" in endpoint.worker.log
        assert endpoint.status(job_id)["status"] == "IN_QUEUE"


def test_an_old_form_boots_through_a_cut_download_of_a_gated_model(hub, env, smollm2_folder):
    hub.repos["Org/Model"] = Repo({file.name: file.read_bytes() for file in smollm2_folder.iterdir()}, gated=True)
    hub.mishaps = ["cut"]
    form = {
        "HF_TOKEN": f' "{hub.token}" ',
        "MAX_MODEL_LEN": "0",
        "MAX_NUM_BATCHED_TOKENS": "",
        "NUM_GPU_BLOCKS_OVERRIDE": "0",
        "QUANTIZATION": "None",
        "TOKENIZER_NAME": "",
        "SWAP_SPACE": "4",
        "GUIDED_DECODING_BACKEND": "outlines",
        "ENABLE_CHUNKED_PREFILL": "false",
        "DISTRIBUTED_EXECUTOR_BACKEND": "mp",
        "NUM_SPECULATIVE_TOKENS": "0",
        "OPENAI_RESPONSE_ROLE": "assistant",
        "VLLM_PORT": "8000",
        "VLLM_API_KEY": "would lock the worker out",
    }
    with deployed(env | form) as endpoint:
        reply = endpoint.output(completion("The capital of France is", model="org/model"))
        assert "Paris" in reply["choices"][0]["text"]
        assert "SWAP_SPACE" in endpoint.worker.log
        assert hub.token not in endpoint.worker.log + json.dumps(reply)


@pytest.fixture
def slow_weights(hub, env, varied):
    hub.repos["org/model"] = Repo({file.name: file.read_bytes() for file in Path(varied["MODEL_NAME"]).iterdir()})
    hub.held = {"model.safetensors"}
    return env


@pytest.mark.thorough
def test_plain_vllm_imports_during_the_download_and_waits_for_all_of_it(hub, slow_weights):
    with deployed(slow_weights | {"ENGINE_FEATURES": "none"}) as endpoint:
        engine = wait_until(lambda: [p for p in endpoint.worker.family() if is_running(p) and "core" in p.cmdline()])[0]
        wait_until(lambda: engine.cpu_percent(1) < 5)
        assert "Initializing a V1 LLM engine" not in endpoint.worker.log
        hub.held.clear()
        assert endpoint.output({"prompt": "Hi", "max_tokens": 1})["worker"]["features"] == []
        assert endpoint.worker.engine_process() == engine
