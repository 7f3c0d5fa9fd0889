"""A failure names the setting. The tracebacks are made up, with the files and functions of vLLM."""

import pytest

from vllm_worker.engine.diagnosis.causes import Evidence, diagnose_death
from vllm_worker.engine.diagnosis.pasted_log import diagnose_log
from vllm_worker.engine.diagnosis.remedies import CurrentSettings

USUAL = {"model": "org/model", "max_model_len": 8192, "gpu_memory_utilization": 0.9}
SHAPE_ERROR = "RuntimeError: shape '[4, 8]' is invalid for input of size 48"
LOADER = "vllm/model_executor/model_loader/default_loader.py load_weights"
RUNNER = "vllm/v1/worker/gpu_model_runner.py _dummy_run"


def failed_start(error, frame, **arguments):
    file, function = frame.split()
    lines = [
        f"INFO 01-02 03:04:05 [utils.py:1] non-default args: {USUAL | arguments}",
        "Traceback (most recent call last):",
        f'  File "/usr/lib/python3.12/dist-packages/{file}", line 1, in {function}',
        "    work()",
        error,
        "RuntimeError: Engine core initialization failed. See root cause above.",
    ]
    return diagnose_log("\n".join(lines))


@pytest.mark.parametrize(
    ("error", "frame", "arguments"),
    [
        ("ValueError: Following weights were not initialized: {'lm_head.weight'}", LOADER, {"runner": "generate"}),
        (SHAPE_ERROR, "vllm/v1/attention/backends/flashinfer.py forward", {"attention_backend": "FLASHINFER"}),
        ("AssertionError", "vllm/v1/spec_decode/eagle.py propose", {"speculative_config": {"method": "eagle"}}),
        (SHAPE_ERROR, "vllm/lora/layers/base.py set_lora", {"enable_lora": True}),
        (
            "ValueError: Duplicated timeseries",
            "vllm/distributed/kv_transfer/kv_connector/v1/metrics.py __init__",
            {"kv_transfer_config": {"kv_connector": "MultiConnector"}},
        ),
        ("ValueError: 48 is no multiple of block_size", RUNNER, {"block_size": 32}),
    ],
)
def test_the_setting_that_an_error_touches_comes_first(error, frame, arguments):
    failure = failed_start(error, frame, swap_space=2, **arguments)
    (variable,) = map(str.upper, arguments)
    assert not failure.retryable
    assert failure.fix.startswith(f"Correct or unset {variable}, ")


def test_with_none_touched_the_rarest_is_taken_away_first():
    failure = failed_start(SHAPE_ERROR, RUNNER, enable_sleep_mode=True, max_num_seqs=4)
    assert "ENABLE_SLEEP_MODE first and then MAX_NUM_SEQS, MAX_MODEL_LEN" in failure.fix
    assert "MODEL_NAME" not in failure.fix


def test_another_checkpoint_is_advised_when_its_files_are_the_evidence():
    failure = failed_start("KeyError: 'layers.0.mlp.experts.w2_scale'", LOADER)
    assert failure.code == "unsupported_model"
    assert "MODEL_NAME" in failure.fix


@pytest.mark.parametrize(
    ("error", "frame", "words"),
    [
        (SHAPE_ERROR, "torch/_inductor/output_code.py __call__", "ENFORCE_EAGER=true"),
        (SHAPE_ERROR, "vllm/utils/deep_gemm.py fp8_gemm_nt", "VLLM_USE_DEEP_GEMM=0"),
        ("ImportError: cannot import name 'A' from 'transformers.utils'", RUNNER, "the package transformers"),
        ("ModuleNotFoundError: No module named 'timm'", RUNNER, "the package timm"),
        ("RuntimeError: Error 803: system has unsupported display driver", RUNNER, "LD_LIBRARY_PATH"),
        (
            "RuntimeError: [SymmDeviceMemory] Device does not support multicasting",
            "flashinfer/comm/allreduce.py create_allreduce_fusion_workspace",
            "fuse_allreduce_rms",
        ),
    ],
)
def test_the_place_that_raised_it_gives_the_way_around(error, frame, words):
    fix = failed_start(error, frame, tensor_parallel_size=2).fix
    assert words in fix.partition("Otherwise")[0]
    assert "MODEL_NAME" not in fix


def test_a_shortened_traceback_counts_with_its_last_call():
    log = """Traceback (most recent call last):
  File "/usr/lib/python3.12/dist-packages/vllm/engine/arg_utils.py", line 1, in __post_init__
    path = get_model_path(name)
huggingface_hub.errors.HFValidationError: Repo id must be in the form 'repo_name': 's3://bucket/model'"""
    assert "HF_HUB_OFFLINE" in diagnose_log(log).fix


def test_a_pasted_command_shows_the_settings_too():
    command = "vllm serve org/model --api-key s3cret \\\n  --kv-cache-dtype fp8_e5m2 --port 80\n"
    failure = diagnose_log(f"{command}ValueError: No kernel takes fp8_e5m2")
    assert "KV_CACHE_DTYPE" in failure.fix
    assert "s3cret" not in str(failure)


@pytest.mark.parametrize(("was_ready", "named"), [(False, ["KV_CACHE_DTYPE"]), (True, None)])
def test_words_that_a_request_may_have_written_accuse_no_setting(was_ready, named):
    error = {"chain": [{"types": ["ValueError"], "message": "kv_cache_dtype is bad"}], "functions": []}
    now = CurrentSettings({}, given={"KV_CACHE_DTYPE": "fp8"}, is_complete=True)
    assert diagnose_death(Evidence(was_ready=was_ready, errors=[error]), now).details.get("settings") == named


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        ("RuntimeError: expected the same dtype, but got float and int", {"dtype": "bfloat16"}),
        ("ValueError: The image has no size", {"limit_mm_per_prompt": {"image": 2}}),
        ("AssertionError: attention needs a mask", {"block_size": 32}),
        ("KeyError: 'quant_scale'", {"quantization": "awq"}),
    ],
)
def test_a_word_in_common_accuses_no_setting_and_offers_no_newer_vllm(error, arguments):
    failure = failed_start(error, RUNNER, **arguments)
    assert "settings" not in failure.details
    assert "this error concerns" not in failure.fix
    assert "newer vLLM" not in failure.fix


@pytest.mark.parametrize(
    ("error", "frame"),
    [
        ("ImportError: libcudart.so.12: cannot open shared object file", "vllm/platforms/cuda.py <module>"),
        ("ImportError: /x/site-packages/vllm/_C.so: undefined symbol: _ZN3c10", "vllm/platforms/cuda.py <module>"),
        ("AssertionError: duplicate template name", "torch/_inductor/kernel/mm.py <module>"),
        ("RuntimeError: operator torchvision::nms does not exist", "torch/library.py register"),
        ("ImportError: cannot import name 'quantization_x' from 'compressed_tensors'", RUNNER),
    ],
)
def test_a_clash_of_packages_is_named_as_one(error, frame):
    failure = failed_start(
        f"{error}\nRuntimeError: Failed to infer device type" if "Import" in error else error, frame, quantization="awq"
    )
    assert (failure.code, failure.retryable) == ("invalid_config", False)
    assert "packages clash" in failure.message
    assert failure.fix.startswith("Install the")
    assert "Otherwise" not in failure.fix


def test_a_500_of_the_front_end_is_no_death():
    log = """INFO:     Application startup complete.
INFO:     127.0.0.1:5 - "POST /v1/chat/completions HTTP/1.1" 500 Internal Server Error
ERROR:    Exception in ASGI application
Traceback (most recent call last):
  File "/usr/lib/python3.12/dist-packages/starlette/routing.py", line 1, in matches
    work()
AttributeError: 'Router' object has no attribute 'path'"""
    failure = diagnose_log(log)
    assert (failure.code, failure.cause.exception) == ("internal_error", "AttributeError")


@pytest.mark.parametrize(
    ("message", "file", "option"),
    [
        ("No such token", "vllm/reasoning/qwen3.py", "reasoning_parser"),
        ("max_model_len is odd", "vllm/config/model.py", "max_model_len"),
    ],
)
def test_the_cause_holds_the_options_that_an_error_shows(message, file, option):
    error = {"chain": [{"types": ["ValueError"], "message": message}], "functions": ["run"], "files": [file]}
    assert diagnose_death(Evidence(was_ready=False, errors=[error]), CurrentSettings()).cause.options == {option}
