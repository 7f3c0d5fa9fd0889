import json
import re
import signal

import pytest
from hypothesis import given

from tests.support.processes import cli
from tests.support.strategies import text_of
from vllm_worker.engine.diagnosis import pasted_log
from vllm_worker.engine.diagnosis.causes import Evidence, diagnose_death
from vllm_worker.engine.diagnosis.pasted_log import diagnose_log
from vllm_worker.engine.diagnosis.remedies import CurrentSettings

OOM = (
    "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity of 23.52 GiB "
    "of which 100.00 MiB is free."
)
AFTERMATH = "\nvllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above)"
FAILED_START = "\nRuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"

# The words that vLLM, torch, NCCL and the Hub client raise, with made-up figures.
LOGS = [
    (f"torch.OutOfMemoryError: {OOM}", "gpu_out_of_memory", "1536 MiB with 100 MiB of 23.52 GiB free"),
    (f"in load_model\ntorch.OutOfMemoryError: {OOM}", "gpu_out_of_memory", "QUANTIZATION=fp8"),
    ("RuntimeError: CUDA error: out of memory", "gpu_out_of_memory", "GPU_MEMORY_UTILIZATION=0.88"),
    ("RuntimeError: DefaultCPUAllocator: can't allocate memory", "host_out_of_memory", "MAX_NUM_SEQS=64"),
    ("NCCL error: Error while creating shared memory segment /dev/shm/nccl-a", "host_out_of_memory", "--shm-size"),
    ("RuntimeError: CUDA error: an illegal memory access was encountered", "gpu_fault", "ENFORCE_EAGER=true"),
    ("RuntimeError: NCCL error: unhandled system error", "gpu_fault", "NCCL_P2P_DISABLE=1"),
    ("TimeoutError: RPC call to execute_model timed out.", "engine_hung", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"),
    ("Worker proc VllmWorker-0 died unexpectedly, shutting down executor.", "engine_dead", "Retry"),
    ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu_fault", "hardware"),
    (
        "ValueError: The model's max seq len (9000) is larger than the maximum number of tokens that can be stored\n"
        "in KV cache (7000).",
        "context_does_not_fit",
        "MAX_MODEL_LEN=7000",
    ),
    (
        "ValueError: To serve at least one request with the model's max seq len (9000), (2.0 GiB KV cache is needed, "
        "which is larger than the available KV cache memory (1.0 GiB). Based on the available memory, the estimated "
        "maximum model length is 4496.",
        "context_does_not_fit",
        "MAX_MODEL_LEN=4496",
    ),
    ("ValueError: No available memory for the cache blocks.", "model_does_not_fit", "4-bit"),
    (
        "ValueError: Free memory on device cuda:0 (10.0/20.0 GiB) on startup is less than desired GPU memory",
        "gpu_unavailable",
        "GPU_MEMORY_UTILIZATION=0.48",
    ),
    ("RuntimeError: The NVIDIA driver on your system is too old", "gpu_unavailable", "-cu129"),
    ("OSError: [Errno 28] No space left on device", "disk_full", "container disk"),
    ("OSError: You are trying to access a gated repo.", "model_gated", "HF_TOKEN"),
    ("RevisionNotFoundError: 404 Client Error.", "revision_not_found", "MODEL_REVISION"),
    ("RepositoryNotFoundError: 401 Client Error.", "model_not_found", "MODEL_NAME"),
    ("HfHubHTTPError: 503 Server Error", "download_failed", "Retry"),
    ("ValueError: Model architectures ['New'] are not supported for now.", "unsupported_model", "VLLM_VERSION"),
    ("ValueError: Cannot find the config file for awq", "quantization_mismatch", "Unset QUANTIZATION"),
    ("ImportError: libcuda.so.1: cannot open shared object file", "gpu_unavailable", "--gpus all"),
    (
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":1150',
        "gpu_out_of_memory",
        "GPU_MEMORY_UTILIZATION",
    ),
    ("RuntimeError: Task error: File reconstruction error: Writer closed", "download_failed", "Retry"),
    ("ValueError: FP8 KV cache is not supported by the Triton MLA backend on A40", "invalid_config", "KV_CACHE_DTYPE"),
    ("NotImplementedError: Unsupported speculative method: 'mtp'", "invalid_config", "Unset SPECULATIVE_CONFIG"),
    ("ValueError: GGUF model with architecture new is not supported yet.", "unsupported_model", "FP8 checkpoint"),
    ("vllm serve: error: argument --max-loras: invalid int value: 'x'", "invalid_config", "Correct MAX_LORAS"),
]


@pytest.mark.parametrize("prefix", ["", "\x1b[1;36m(EngineCore pid=7)\x1b[0m ERROR 01-02 03:04:05 [core.py:1] "])
@pytest.mark.parametrize(("text", "code", "words"), LOGS, ids=[code for _, code, _ in LOGS])
def test_the_first_cause_is_found_under_its_aftermath(prefix, text, code, words):
    failure = diagnose_log("\n".join(prefix + line for line in (text + AFTERMATH).splitlines()))
    assert failure.code == code
    assert words in str(failure)


def test_a_logged_prompt_is_no_cause():
    assert diagnose_log(f"INFO 01-02 03:04:05 [logger.py:1] Received request 1: prompt: '{OOM}'") is None


def raised(types, message):
    return [{"chain": [{"types": types, "message": message}], "functions": []}]


@pytest.mark.parametrize(
    ("evidence", "code"),
    [
        ({"errors": raised(["OutOfMemoryError", "RuntimeError"], OOM)}, "gpu_out_of_memory"),
        ({"errors": raised(["AcceleratorError", "RuntimeError"], "CUDA error: misaligned address")}, "gpu_fault"),
        ({"errors": raised(["TimeoutError", "OSError"], "RPC call to sample_tokens timed out.")}, "engine_hung"),
        ({"errors": raised(["MemoryError"], "")}, "host_out_of_memory"),
        ({"exit_codes": [-signal.SIGKILL], "oom_killed": True}, "host_out_of_memory"),
        ({"exit_codes": [-signal.SIGKILL]}, "engine_dead"),
        ({"exit_codes": [-signal.SIGABRT], "output": ["  what():  CUDA error: device-side assert"]}, "gpu_fault"),
    ],
)
def test_kinds_of_death_are_told_apart(evidence, code):
    assert diagnose_death(Evidence(was_ready=True, **evidence), CurrentSettings()).code == code


def test_a_signal_is_named():
    assert diagnose_death(Evidence(was_ready=True, exit_codes=[-signal.SIGFPE]), CurrentSettings()).details == {
        "signal": "SIGFPE"
    }


HOSTILE = text_of("\n", " ", "(1/0 GiB)", "..", "{how}", "9" * 30, *(text for text, _, _ in LOGS))


@given(HOSTILE)
def test_fuzz_a_requests_words_never_steer_the_diagnosis_or_reach_a_caller(words):
    for errors in (raised(["ValueError"], words), raised(["RuntimeError"], f"Bad value: {words}")):
        evidence = Evidence(was_ready=True, errors=errors, output=words.split("\n"), exit_codes=[1])
        assert (
            diagnose_death(evidence, CurrentSettings()).message
            == f"The engine died of {errors[0]['chain'][0]['types'][0]}."
        )


@given(HOSTILE)
def test_fuzz_any_log_gives_a_failure_or_none(text):
    failure = diagnose_log(text)
    assert failure is None or json.loads(failure.to_json())["fix"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_a_file(tmp_path, encoding):
    (tmp_path / "log").write_text(OOM + AFTERMATH, encoding, newline="\r\n")
    assert json.loads(cli("diagnose", str(tmp_path / "log"), "--json").stdout)["details"]["requested_mib"] == 1536


def test_the_command_reads_standard_input_and_admits_when_it_finds_nothing():
    assert cli("diagnose", "-", stdin=OOM).stdout.startswith("gpu_out_of_memory: ")
    assert cli("diagnose", "-", stdin="All is well.").returncode == 1


def test_a_log_from_a_web_page_on_a_terminal_that_knows_only_ascii():
    pasted = f"torch.OutOfMemoryError: {OOM} Caf\N{LATIN SMALL LETTER E WITH ACUTE}".replace(" ", "\N{NO-BREAK SPACE}")
    done = cli("diagnose", "-", stdin=pasted, env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "OutOfMemoryError: CUDA out of memory" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("ValueError: max_tokens_per_mm_item (2496) is larger than max_num_batched_tokens (2048)", "invalid_config"),
        ("RuntimeError: This kernel only supports fp16", "invalid_config"),
        ("  File 'x.py', line 1, in load_weights\nAssertionError: 3 != 4", "unsupported_model"),
        ("KeyError: 'layers.0.mlp.scale'", "unsupported_model"),
        ("ConnectionResetError: reset by peer", "download_failed"),
        ("OSError: [Errno 98] Address already in use", "engine_dead"),
        ("RuntimeError: Gloo connectFullMesh failed", "engine_dead"),
        ("Application startup complete.\nIndexError: list index out of range", "engine_dead"),
    ],
)
def test_where_no_rule_matches_the_first_exception_is_quoted_and_its_type_and_phase_decide(text, code):
    failure = diagnose_log(text + (AFTERMATH if "startup complete" in text else FAILED_START))
    assert failure.code == code
    assert text.splitlines()[-1] in failure.message
    assert "ENFORCE_EAGER" not in failure.fix


@pytest.mark.parametrize(
    ("settings", "text", "absent"),
    [
        ("enforce_eager=True", "RuntimeError: CUDA error: misaligned address", "ENFORCE_EAGER"),
        ("tensor_parallel_size=1", "TimeoutError: RPC call to execute_model timed out.", "NCCL"),
        ("quantization=awq", f"in load_model\ntorch.OutOfMemoryError: {OOM}", "QUANTIZATION|4-bit"),
        ("kv_cache_dtype=fp8", "ValueError: To serve at least one request with", "KV_CACHE_DTYPE"),
        ("'gpu_memory_utilization': 0.97", "ValueError: No available memory for the cache blocks.", "UTILIZATION"),
    ],
)
def test_no_fix_names_what_is_already_so_or_cannot_help(settings, text, absent):
    assert re.search(absent, diagnose_log(text).fix)
    assert not re.search(absent, diagnose_log(f"INFO 01-02 03:04:05 [core.py:1] config: {settings}\n{text}").fix)


def test_a_serving_engines_exception_is_quoted_without_the_requests_words():
    link = {
        "types": ["ValueError"],
        "message": "The stop Zanzibar of 'gone' is bad at step 12",
        "literals": "The stop is bad",
    }
    evidence = Evidence(True, [{"chain": [link], "functions": []}], requests=[{"prompt": "The bad\nzanzibar"}])
    assert (
        diagnose_death(evidence, CurrentSettings()).message
        == "The engine died of ValueError: The stop … of … is bad at step …."
    )


@pytest.mark.parametrize("ids", ["[9707, 11, 1879]", "tensor([9707,   11])", "9707", "{9707: 11}", "id=9707."])
def test_token_ids_are_hidden_and_sizes_are_not(ids):
    link = {"types": ["ValueError"], "message": f"Bad {ids} in 1.50 GiB or 512 MiB", "literals": "Bad in or"}
    failure = diagnose_death(
        Evidence(True, [{"chain": [link], "functions": []}], requests=[{"prompt": "Hello"}]), CurrentSettings()
    )
    assert re.findall(r"\d[\d.]*", failure.message) == ["1.50", "512"]


@pytest.mark.parametrize(
    "wrap",
    [json.dumps, lambda rows: "\n".join(map(json.dumps, rows)), lambda rows: json.dumps({"logs": rows}, indent=1)],
)
def test_a_json_export(wrap):
    rows = [{"dt": 1, "message": "Loading"}, {"dt": 2, "message": f"torch.OutOfMemoryError: {OOM}"}]
    assert diagnose_log(wrap(rows)).details["requested_mib"] == 1536


def test_a_models_name_is_no_cause():
    text = "non-default args: {'model': 'CUDA out of memory'}\nStarting to load model CUDA out of memory..."
    assert diagnose_log(text) is None


def test_the_rules_see_little_of_a_large_log(monkeypatch):
    seen, by_rule = [], pasted_log.by_rule
    monkeypatch.setattr(pasted_log, "by_rule", lambda text, options: seen.append(len(text)) or by_rule(text, options))
    noise = "".join(f"WARNING 01-02 03:04:05 [a.py:1] step {number} was slow\n" for number in range(100_000))
    assert diagnose_log(f"{noise}torch.OutOfMemoryError: {OOM}\n{noise}").code == "gpu_out_of_memory"
    assert max(seen) < 300_000


SERVED = '(APIServer pid=1) INFO:     127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" 200 OK'
FRONT_END = "(APIServer pid=1) ERROR 01-02 03:04:05"
CORE = "(EngineCore pid=2) ERROR 01-02 03:04:09 [core.py:1]"
TOO_LONG = f"{FRONT_END} [serving.py:1] ValueError: This model's maximum context length is 2048 tokens."
CUT_CALL = f"{FRONT_END} [hermes_tool_parser.py:1] json.decoder.JSONDecodeError: Unterminated string starting at: 1"
CRASH = f"{CORE} EngineCore encountered a fatal error.\n{CORE} IndexError: list index out of range"


@pytest.mark.parametrize(("error", "fix"), [(TOO_LONG, "shorter prompt"), (CUT_CALL, "max_tokens")])
@pytest.mark.parametrize("log", ["{served}\n{error}", "{error}\n{served}"])
def test_a_requests_error_is_no_death_and_does_not_hide_a_later_one(log, error, fix):
    healthy = log.format(served=SERVED, error=error)
    failure = diagnose_log(healthy)
    assert (failure.code, failure.retryable, fix in failure.fix) == ("invalid_request", False, True)
    assert diagnose_log(f"{healthy}\n{CRASH}").message == "The engine died of IndexError: list index out of range."


def test_an_exception_that_the_engine_survived_is_not_its_cause_of_death():
    assert "IndexError" in diagnose_log(f"KeyError: 'role'\n{SERVED}\n{CRASH}").message
    assert diagnose_log(SERVED) is None


@pytest.mark.parametrize(
    "prefix",
    ["", "    ", "2026-01-02T03:04:05.123456789Z ", "vllm-1  | ", "vllm-1  | 2026-01-02 03:04:05,123 ", "\t"],
)
def test_an_excerpt_of_a_crash_is_read_behind_any_prefix(prefix):
    lines = ["    raise AssertionError(", "AssertionError: The workspace is locked", "AsyncLLM output_handler failed."]
    failure = diagnose_log("\n".join(prefix + line for line in lines))
    assert (failure.message, failure.retryable) == ("The engine died of AssertionError: The workspace is locked.", True)


SERVING = "10:00:00 INFO worker: Ready after 20.1 s\n10:00:01 INFO worker: job 'a' completed: route='/v1/models'\n"
OUT_OF_MEMORY = """ERROR 01-02 03:04:05 [core.py:9] EngineCore encountered a fatal error.
ERROR 01-02 03:04:05 [core.py:9] torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.
"""


@pytest.mark.parametrize(
    "line",
    [
        "10:00:02 WARNING worker: Every request with tools fails. Set TOOL_CALL_PARSER=auto on the endpoint.",
        'ERROR 01-02 03:04:05 [serving.py:9] "auto" tool choice requires --enable-auto-tool-choice to be set',
    ],
)
def test_tools_that_always_fail_name_the_parser(line):
    assert "TOOL_CALL_PARSER=auto" in diagnose_log(SERVING + line).fix


def test_a_crash_that_has_healed_is_told_as_such():
    healed = SERVING + OUT_OF_MEMORY + "10:00:09 INFO worker: Ready again after 5.0 s: weights 1 s.\n"
    failure = diagnose_log(healed)
    assert (failure.code, "serves again" in failure.message) == ("gpu_out_of_memory", True)
    assert "serves again" not in diagnose_log(healed + OUT_OF_MEMORY).message
