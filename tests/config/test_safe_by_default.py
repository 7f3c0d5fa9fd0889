"""With no setting, nothing is open, and what was typed is what is read."""

import json

import jinja2
import pytest

from tests.support.hub import COMMIT
from vllm_worker.config import start_command
from vllm_worker.config.access import why_closed
from vllm_worker.config.deployment import all_variables, read_deployment, worker_settings
from vllm_worker.config.flags import from_values, to_arguments
from vllm_worker.failures import Failure

ON_A_POD = {"WORKER_MODE": "http", "HTTP_HOST": "0.0.0.0", "RUNPOD_POD_ID": "a"}


@pytest.fixture
def read(schema):
    return lambda **env: read_deployment({"MODEL_NAME": "org/model"} | env, schema)


@pytest.mark.parametrize(
    ("env", "is_closed"),
    [
        ({}, True),
        *(({"API_KEY": empty}, True) for empty in ("", '""', "none", "[]", '[""]')),
        ({"APIKEY": "k"}, True),
        ({"VLLM_EXTRA_ARGS": "--api-key ''"}, True),
        ({start_command.VARIABLE: 'bash -c "vllm serve M --api-key K"'}, True),
        ({"HTTP_HOST": "::"}, True),
        ({"API_KEY": "{{ RUNPOD_SECRET_typo }}", "RUNPOD_ENDPOINT_ID": "e"}, True),
        ({"API_KEY": "k"}, False),
        ({"VLLM_API_KEY": "k"}, False),
        ({start_command.VARIABLE: "vllm serve M --api-key K"}, False),
        ({"ALLOW_NO_API_KEY": "true"}, False),
        ({"RUNPOD_ENDPOINT_ID": "a load balancer"}, False),
        ({"WORKER_MODE": "queue"}, False),
        *(({"HTTP_HOST": host}, False) for host in ("127.0.0.1", "localhost", "::1")),
    ],
)
def test_http_is_closed_unless_it_is_opened(env, is_closed):
    closed = why_closed(worker_settings(ON_A_POD | env), all_variables(ON_A_POD | env))
    assert bool(closed) == is_closed
    assert not closed or "API_KEY" in closed.fix


@pytest.mark.parametrize("name", ["API_KEY", "HF_TOKEN", "ANYTHING"])
def test_a_secret_that_runpod_has_not_filled_in_is_no_value(read, name):
    with pytest.raises(Failure, match=f"invalid_config: {name} refers to the secret typo"):
        read(**{name: "{{ RUNPOD_SECRET_typo }}"})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("MODEL_REVISON", "MODEL_REVISION"), ("APIKEY", "API_KEY"), ("CUSTOM_CHAT_TEMPLAT", "CUSTOM_CHAT_TEMPLATE")],
)
def test_a_near_miss_of_a_key_a_pin_or_a_template_is_refused_while_the_real_one_is_unset(read, typed, meant):
    with pytest.raises(Failure, match=f"Did you mean {meant}"):
        read(WORKER_MODE="http", **{typed: "abc"})
    assert read(WORKER_MODE="http", **{typed: "abc", meant: "{{ messages }}"}).notes


@pytest.mark.parametrize(
    ("env", "is_refused"),
    [
        ({"MODEL_NAME": "org/other"}, True),
        ({"MODEL_REVISION": "v2"}, True),
        ({"MODEL_NAME": "org/baked@v2"}, True),
        ({}, False),
        ({"MODEL_NAME": "Org/Baked", "MODEL_REVISION": "main"}, False),
        ({"MODEL_REVISION": COMMIT}, False),
    ],
)
def test_a_baked_model_does_not_answer_for_another(schema, tmp_path, env, is_refused):
    (tmp_path / "variables.json").write_text('{"MODEL_NAME": "org/baked"}')
    (tmp_path / "models--org--baked/snapshots" / COMMIT).mkdir(parents=True)
    env |= {"BAKED_MODEL_DIR": str(tmp_path)}
    if is_refused:
        with pytest.raises(Failure, match=r"invalid_config: .* baked in"):
            read_deployment(env, schema)
    else:
        assert read_deployment(env, schema).model.name == "org/baked"


def test_a_name_stays_a_name(read, schema):
    names = read(SERVED_MODEL_NAME="bot,--trust-remote-code").served_names
    flag, *words = to_arguments({"served_model_name": names}, schema)
    assert (flag, from_values(words)) == ("--served-model-name", ["bot", "--trust-remote-code"])
    assert not any(word.startswith("-") for word in words)


def test_a_template_in_another_encoding_is_refused(read, tmp_path):
    (tmp_path / "t.jinja").write_bytes("caf\u00e9 {{ messages }}".encode("cp1252"))
    with pytest.raises(Failure, match="Save it as UTF-8"):
        read(CUSTOM_CHAT_TEMPLATE=str(tmp_path / "t.jinja"))


def test_a_template_on_one_line_gets_its_new_lines(read):
    typed = r"{% for m in messages %}{{ m.role + '\n' }}\n{{ m.content }}{% endfor %}"
    template = jinja2.Template(read(CUSTOM_CHAT_TEMPLATE=typed).options["chat_template"], trim_blocks=True)
    assert template.render(messages=[{"role": "user", "content": "Hi"}]) == "user\n\nHi"


@pytest.mark.parametrize("name", ["no", "12:30", "1.10", "007"])
def test_a_file_of_settings_is_read_as_it_is_typed(read, tmp_path, name):
    (tmp_path / "c.yaml").write_text(f"api-key: 1234_5678\nserved-model-name: {name}")
    deployment = read(VLLM_CONFIG_FILE=str(tmp_path / "c.yaml"))
    assert (list(deployment.settings.api_keys), deployment.served_names) == (["1234_5678"], [name])


@pytest.mark.parametrize(
    ("text", "said"), [("model: a/b\nseed: 1\nseed: 2", "Line 3 .* a second time"), ("model: a/b\n\tseed: 1", "line 2")]
)
def test_a_broken_file_of_settings_is_the_only_cause_that_is_named(schema, tmp_path, text, said):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(Failure, match=said) as raised:
        read_deployment({"VLLM_CONFIG_FILE": str(tmp_path / "c.yaml")}, schema)
    assert "MODEL_NAME is not set" not in raised.value.message


def test_a_flag_that_vllm_has_dropped_is_passed_over_or_to_be_removed(read):
    assert read(**{start_command.VARIABLE: "--enable-reasoning --seed 1"}).options["seed"] == 1
    with pytest.raises(Failure, match="Remove '--long-gone'"):
        read(**{start_command.VARIABLE: "--long-gone --seed 1"})


def test_thinking_can_be_switched_off(read):
    kwargs = json.dumps({"other": 1})
    options = read(ENABLE_THINKING="false", DEFAULT_CHAT_TEMPLATE_KWARGS=kwargs).options
    assert options["default_chat_template_kwargs"] == {"enable_thinking": False, "thinking": False, "other": 1}
