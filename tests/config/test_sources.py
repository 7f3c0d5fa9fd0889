import json

import pytest

from vllm_worker.config import template
from vllm_worker.config.deployment import read_deployment, worker_settings
from vllm_worker.config.schema import shipped_schema
from vllm_worker.config.values import closest
from vllm_worker.failures import Failure

TEMPLATE = "{% for m in messages %}{{ m.content }} é{% endfor %}"


@pytest.fixture
def read(schema):
    return lambda **env: read_deployment({"MODEL_NAME": "org/model"} | env, schema)


@pytest.fixture
def yaml_file(tmp_path):
    def write(text):
        (tmp_path / "serve.yaml").write_text(text)
        return str(tmp_path / "serve.yaml")

    return write


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("no-enable-prefix-caching: true", {"enable_prefix_caching": False}),
        ("enable-chunked-prefill: false", {"enable_chunked_prefill": False}),
        ("mamba-cache-mode: none\nquantization: none\nseed:", {"mamba_cache_mode": "none"}),
        ("tensor_parallel: 4", {"tensor_parallel_size": 4}),
        ("hf-overrides.a: 1", {"hf_overrides": {"a": 1}}),
    ],
)
def test_yaml_by_either_way_in(read, yaml_file, text, options):
    path = yaml_file(text)
    assert read(VLLM_CONFIG_FILE=path).options == read(VLLM_EXTRA_ARGS=f"--config {path}").options == options


@pytest.mark.parametrize("revision", ["0123456", "1.10", "1234e56"])
def test_a_revision_stays_text(read, yaml_file, revision):
    assert read(VLLM_CONFIG_FILE=yaml_file(f"revision: {revision}")).model.revision == revision


def test_the_worker_and_the_engine_see_the_same_settings(schema, yaml_file):
    env = {"MODEL_NAME": "org/model", "VLLM_CONFIG_FILE": yaml_file("max-concurrency: 2\nrequest-timeout: 5")}
    settings = worker_settings(env)
    assert (settings.max_concurrency, settings.request_timeout) == (2, 5)
    assert settings == read_deployment(env, schema).settings


@pytest.mark.parametrize(
    "words",
    ["--speculative-config.model org/draft", "--spec-model org/draft", """-sc '{"model": "org/draft"}'"""],
)
def test_a_draft_model_is_seen_in_every_spelling(read, words):
    deployment = read(VLLM_EXTRA_ARGS=words)
    assert (deployment.draft.name, deployment.options) == ("org/draft", {"speculative_config": {"model": "org/draft"}})


def test_an_ambiguous_beginning_is_refused_with_its_meanings(read):
    with pytest.raises(Failure, match=r"could mean .*--max-num-batched-tokens"):
        read(VLLM_EXTRA_ARGS="--max-num 4")


def test_no_hint_inverts_the_meaning(read):
    assert read(VLLM_EXTRA_ARGS="--disable-log-requests").options == {"enable_log_requests": False}
    assert closest("--disable-prefix-caching", ["--enable-prefix-caching"]) is None


def test_with_no_engine_the_shipped_flags_are_read():
    env = {"MODEL_NAME": "org/model", "PERFORMANCE_MODE": "throughput", "VLLM_EXTRA_ARGS": "-dcp 2 --new-flag 1"}
    deployment = read_deployment(env, shipped_schema())
    assert deployment.options == {"performance_mode": "throughput", "decode_context_parallel_size": 2}
    assert deployment.raw_arguments == ["--new-flag", "1"]


@pytest.mark.parametrize(
    "content",
    [
        TEMPLATE.encode("utf-8-sig"),
        json.dumps({"chat_template": TEMPLATE}).encode(),
        json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}).encode(),
    ],
)
def test_a_template_is_found_where_vllms_image_works(read, tmp_path, monkeypatch, content):
    monkeypatch.setattr(template, "IMAGE_WORKSPACE", tmp_path)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/x.jinja").write_bytes(content)
    assert read(CUSTOM_CHAT_TEMPLATE="examples/x.jinja").options == {"chat_template": TEMPLATE}


def test_a_template_that_vllm_ships(read):
    assert "<|im_start|>" in read(CHAT_TEMPLATE="template_chatml.jinja").options["chat_template"]


@pytest.mark.parametrize(("content", "words"), [("\n", "is empty"), ("<!DOCTYPE html>{{ a }}", "is a web page")])
def test_a_file_that_is_no_template_is_refused(read, tmp_path, content, words):
    (tmp_path / "t.jinja").write_text(content)
    with pytest.raises(Failure, match=words):
        read(CUSTOM_CHAT_TEMPLATE=str(tmp_path / "t.jinja"))


def test_planning_for_the_image_does_not_miss_its_files(schema):
    env = {"MODEL_NAME": "org/model", "CHAT_TEMPLATE": "examples/x.jinja"}
    assert "the worker will look for it" in read_deployment(env, schema.as_in_image()).notes[0]
