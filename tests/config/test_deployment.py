import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import json_values, text_of
from vllm_worker.config import worker_vllm
from vllm_worker.config.deployment import read_deployment, worker_settings
from vllm_worker.config.flags import is_reserved, to_arguments
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.config.settings import VARIABLES
from vllm_worker.failures import Failure


@pytest.fixture
def read(schema):
    return lambda **env: read_deployment({"MODEL_NAME": "org/model"} | env, schema)


@pytest.fixture
def refusal(read):
    def refused(**env):
        with pytest.raises(Failure) as raised:
            read(**env)
        assert raised.value.code == "invalid_config"
        return str(raised.value)

    return refused


@pytest.mark.parametrize("blank", ["", " ", "None", "none", "null", '""', "0"])
def test_what_a_form_sends_for_a_blank_number_means_unset(read, blank):
    numbers = "MAX_MODEL_LEN MAX_CPU_LORAS NUM_GPU_BLOCKS_OVERRIDE MAX_PARALLEL_LOADING_WORKERS ROPE_THETA MAX_LOG_LEN"
    ours = "MAX_CONCURRENCY REQUEST_TIMEOUT MAX_NUM_BATCHED_TOKENS NUM_SPECULATIVE_TOKENS NGRAM_PROMPT_LOOKUP_MAX"
    deployment = read(**dict.fromkeys(f"{numbers} {ours}".split(), blank))
    assert (deployment.options, deployment.settings) == ({}, read().settings)


def test_zero_stands_where_it_has_a_meaning(read):
    deployment = read(SEED="0", CPU_OFFLOAD_GB="0", MAX_JOB_REPLAYS="0")
    assert (deployment.options, deployment.settings.max_job_replays) == ({"seed": 0, "cpu_offload_gb": 0}, 0)


@pytest.mark.parametrize(
    ("name", "spellings", "value"),
    [
        ("TRUST_REMOTE_CODE", ["1", "true", "True", " YES ", "on", "'true'", "true\r\n"], True),
        ("ENFORCE_EAGER", ["0", "false", "No", "OFF"], False),
        ("MAX_MODEL_LEN", ["8192", " 8192 ", '"8192"', "8,192", "8K", "8192.0", "\u201c8192\u201d"], 8192),
        ("MAX_MODEL_LEN", ["auto", "AUTO", "-1"], -1),
        ("GPU_MEMORY_UTILIZATION", ["0.9", ".9", "90%", "0,9"], 0.9),
        ("DTYPE", ["bfloat16", "BF16", "BFloat16"], "bfloat16"),
        ("QUANTIZATION", ["AWQ"], "awq"),
        ("TOOL_CALL_PARSER", ["llama3_json", "Llama3-JSON"], "llama3_json"),
        ("LIMIT_MM_PER_PROMPT", ["image=1,video=0", '{"image": 1, "video": 0}'], {"image": 1, "video": 0}),
        ("MEDIA_IO_KWARGS", ['{"a": {"b": true}}', "{'a': {'b': True}}", """'{"a": {"b": true}}'"""], {"a": {"b": 1}}),
    ],
)
def test_values_as_people_type_them(read, name, spellings, value):
    assert [read(**{name: text}).options[name.lower()] for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"TRUST_REMOTE_CODE": "maybe"}, "Set TRUST_REMOTE_CODE to true or false"),
        ({"GPU_MEMORY_UTILIZATION": "90"}, "between 0 and 1"),
        ({"MAX_MODEL_LEN": "long"}, "a number of tokens, or auto"),
        ({"TENSOR_PARALLEL_SIZE": "-2"}, "1 or more"),
        ({"MAX_CONCURRENCY": "-1"}, "MAX_CONCURRENCY='-1'"),
        ({"HF_OVERRIDES": "{broken"}, "Set HF_OVERRIDES to valid JSON"),
        ({"ROPE_SCALING": "[4]"}, "Set ROPE_SCALING to a JSON object"),
        ({"REASONING_PARSER": "qwen"}, "did you mean qwen3?"),
        ({"CUSTOM_CHAT_TEMPLATE": "{% for m in messages %}\n{{ m }"}, "does not compile at line 2"),
        ({"CUSTOM_CHAT_TEMPLATE": "/no/such.jinja"}, "neither Jinja text nor a file"),
        ({"MODEL_NAME": "", "MODEL_NAM": "org/model"}, "Did you mean MODEL_NAME?"),
        ({"MODEL_NAME": "Llama 3 8B"}, "a repo id such as org/name"),
        ({"MODEL_NAME": "org/model:v1", "MODEL_REVISION": "v2"}, "Keep one of the two pins"),
        ({"LORA_MODULES": "org/adapter"}, "name=repo pairs"),
        ({"LORA_MODULES": "a=org/x,a=org/y"}, "different names"),
        ({"VLLM_EXTRA_ARGS": "--max-model-length 5"}, "did you mean --max-model-len?"),
        ({"VLLM_EXTRA_ARGS": "--seed '1"}, "no closing quotation"),
        ({"VLLM_CONFIG_FILE": "/no/such.yaml"}, "No such file"),
    ],
)
def test_a_bad_value_is_refused_with_its_fix(refusal, env, words):
    assert words in refusal(**env)


@pytest.mark.parametrize(
    ("typed", "revision", "gguf_file"),
    [
        (" org/model/ ", None, None),
        ("hub.example.co/org/model", None, None),
        ("org/model:v1.0", "v1.0", None),
        ("org/model@refs/pr/7", "refs/pr/7", None),
        ("https://hub.example/org/model?library=vllm#use", None, None),
        ("https://hub.example/org/model/tree/main", None, None),
        ("https://hub.example/org/model/tree/refs%2Fpr%2F7", "refs/pr/7", None),
        ("https://hub.example/org/model/blob/v2/config.json", "v2", None),
        ("https://hub.example/org/model/resolve/main/m.Q4_0.gguf?download=true", None, "m.Q4_0.gguf"),
    ],
)
def test_model_names_as_people_paste_them(read, typed, revision, gguf_file):
    deployment = read(MODEL_NAME=typed)
    model = deployment.model
    assert (model.name, model.revision, model.gguf_file) == ("org/model", revision, gguf_file)
    assert deployment.served_names == [typed.strip(), "org/model"]


def test_a_gguf_quant_after_the_colon_is_no_revision(read):
    model = read(MODEL_NAME="org/model-GGUF:Q4_K_M").model
    assert (model.revision, model.gguf_file) == (None, "Q4_K_M")


@pytest.mark.parametrize(
    "text",
    [
        "a=org/x,b=/y",
        "a = org/x b=/y",
        '[{"name": "a", "path": "org/x"}, {"name": "b", "path": "/y"}]',
        '{"name": "a", "path": "org/x"}, {"name": "b", "path": "/y"}',
    ],
)
def test_the_forms_of_lora_modules(read, text):
    deployment = read(LORA_MODULES=text, ENABLE_LORA="false")
    assert [(adapter.name, adapter.reference.name) for adapter in deployment.adapters] == [("a", "org/x"), ("b", "/y")]
    assert deployment.options == {"enable_lora": True}


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ({"MAX_MODEL_LENGTH": "99"}, {"max_model_len": 99}),
        ({"max-model-len": "99"}, {"max_model_len": 99}),
        ({"TASK": "embed"}, {"runner": "pooling", "convert": "embed"}),
        ({"DISABLE_LOG_REQUESTS": "true"}, {"enable_log_requests": False}),
        ({"OPENAI_RESPONSE_ROLE": "bot"}, {"response_role": "bot"}),
        ({"VLLM_ATTENTION_BACKEND": "FLASHINFER"}, {"attention_backend": "FLASHINFER"}),
        ({"GUIDED_DECODING_BACKEND": "xgrammar"}, {"structured_outputs_config": {"backend": "xgrammar"}}),
        ({"ROPE_THETA": "5e5"}, {"hf_overrides": {"rope_parameters": {"rope_theta": 500000}}}),
        (
            {"SPECULATIVE_MODEL": "[ngram]", "NUM_SPECULATIVE_TOKENS": "3", "NGRAM_PROMPT_LOOKUP_MAX": "4"},
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}},
        ),
    ],
)
def test_stale_names_are_translated(read, env, options):
    assert read(**env).options == options


def test_stale_names_without_a_successor_share_one_line(read):
    deployment = read(SWAP_SPACE="4", DEVICE="auto", GUIDED_DECODING_BACKEND="outlines")
    (note,) = deployment.notes
    assert deployment.options == {}
    assert all(name in note for name in ("SWAP_SPACE", "DEVICE", "GUIDED_DECODING_BACKEND"))


@pytest.mark.parametrize("name", ["MAX_MODEL_LENGHT", "VLLM_MAX_MODEL_LEN"])
def test_a_near_miss_gets_a_hint(read, name):
    assert read(**{name: "1", "PATH": "/bin", "HOSTNAME": "x"}).notes == [
        f"'{name}' is not a setting. Did you mean MAX_MODEL_LEN?"
    ]


def test_every_flag_of_the_installed_vllm_is_a_variable(read, schema):
    shorthands = {"spec_method", "spec_model", "spec_tokens"}  # they become part of SPECULATIVE_CONFIG
    samples = {"switch": "1", "bool": "1", "int": "1", "float": "0.5", "json": "{}"}
    ours = {name.lower() for name in (*VARIABLES, *worker_vllm.FALLBACKS, *worker_vllm.IGNORED, "TOKENIZER_REVISION")}
    env = {
        name.upper(): next(iter(flag.choices), samples.get(flag.kind, "x"))
        for name, flag in schema.flags.items()
        if not is_reserved(name) and name not in ours | shorthands
    } | {"TOOL_CALL_PARSER": "hermes", "REASONING_PARSER": "qwen3", "OPTIMIZATION_LEVEL": "2"}
    assert len(env) > 250
    assert read(**env).options.keys() == {name.lower() for name, value in env.items() if value.lower() != "none"}


def test_the_engines_server_and_the_token_are_never_flags(read, schema):
    env = {"HOST": "0.0.0.0", "PORT": "80", "API_KEY": "k", "HF_TOKEN": "secret"}
    deployment = read(**env, VLLM_EXTRA_ARGS="--hf-token secret --host x --uds /s")
    assert to_arguments(deployment.options, schema) + deployment.raw_arguments == []


@pytest.mark.parametrize(
    ("env", "yaml", "keys"),
    [
        ({"VLLM_EXTRA_ARGS": "--api-key one two --seed 1"}, "", ["one", "two"]),
        ({"VLLM_EXTRA_ARGS": "--api_key=none"}, "", ["none"]),
        ({"VLLM_EXTRA_ARGS": "--api-key one", "VLLM_API_KEY": "a,b"}, "", ["a,b", "one"]),
        ({"API_KEY": '["one", "two"]'}, "", ["one", "two"]),
        ({"API_KEY": "one", "VLLM_API_KEY": "two"}, "", ["one", "two"]),
        ({"API_KEY": "one", "VLLM_EXTRA_ARGS": "--api-key="}, "api-key:", ["one"]),
        ({"API_KEY": "[odd"}, "", ["[odd"]),
        ({}, "api-key: 0123", ["0123"]),
        ({}, "api_key: [one, two]", ["one", "two"]),
        ({"MAX_NUM_SEQS": "broken"}, "api-key: one", ["one"]),
    ],
)
def test_a_key_is_honoured_wherever_it_is_given(schema, tmp_path, env, yaml, keys):
    (tmp_path / "flags.yaml").write_text(yaml)
    assert worker_settings(env | {"VLLM_CONFIG_FILE": str(tmp_path / "flags.yaml")}, schema).api_keys == keys


def test_a_key_flag_with_no_key_is_refused(read):
    with pytest.raises(Failure, match="gives no key"):
        read(VLLM_EXTRA_ARGS="--api-key --seed 1")


def test_a_value_never_becomes_a_flag(read, schema):
    assert to_arguments(read(RESPONSE_ROLE="--port 1; ls").options, schema) == ["--response-role=--port 1; ls"]


def test_later_sources_win(read, tmp_path):
    (tmp_path / "vllm.yaml").write_text("max-num-seqs: 1\nseed: 1\nmax_logprobs: 1\nhf-overrides: {a: 1}\n")
    deployment = read(
        VLLM_CONFIG_FILE=str(tmp_path / "vllm.yaml"),
        SEED="2",
        MAX_LOGPROBS="2",
        VLLM_EXTRA_ARGS="--max-logprobs 3 \\\n -tp=2 --no-enable-prefix-caching -O3",
    )
    assert deployment.options == {
        "max_num_seqs": 1,
        "hf_overrides": {"a": 1},
        "seed": 2,
        "max_logprobs": 3,
        "tensor_parallel_size": 2,
        "enable_prefix_caching": False,
        "optimization_level": "3",
    }


NAMES = sorted({*VARIABLES, *worker_vllm.FALLBACKS, *worker_vllm.TRANSLATED, *map(str.upper, WITHOUT_ENGINE.flags)})
VALUES = text_of("--seed", "--model", " ", "=", ",", "'", "{", "[", "{{", "1", "-", "1e999", "org/m", ":", "/", "~")


@given(st.dictionaries(st.sampled_from(NAMES), VALUES | json_values(["model", "name", "path"]).map(json.dumps)))
def test_fuzz_any_environment_is_read_or_refused(schema, env):
    env = {name: value.replace("\0", "") for name, value in env.items()}  # an environment cannot hold one
    assert worker_settings(env).request_timeout > 0
    try:
        deployment = read_deployment({"MODEL_NAME": "org/model"} | env, schema)
    except Failure as failure:
        assert failure.code == "invalid_config"
        assert failure.details["problems"]
    else:
        assert all(isinstance(word, str) for word in to_arguments(deployment.options, schema))


def test_a_name_that_people_try_gets_a_hint(read):
    assert read(TOOL_PARSER="hermes").notes == ["'TOOL_PARSER' is not a setting. Did you mean TOOL_CALL_PARSER?"]
