import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import json_values, text_of
from vllm_worker.config.settings import Settings
from vllm_worker.failures import Failure, Fault
from vllm_worker.jobs import fields, routes
from vllm_worker.jobs.calls import read_job
from vllm_worker.jobs.input_items import check_input_items
from vllm_worker.jobs.limits import check_limits
from vllm_worker.serving.sdk import parse_jobs

HELLO = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("job_input", "route", "body"),
    [
        ({"prompt": "Hi", "stream": "false"}, routes.COMPLETIONS, {"prompt": "Hi", "stream": False}),
        ({"messages": "Hi", "stream": "True"}, routes.COMPLETIONS, {"prompt": "Hi", "stream": True}),
        ({"prompt": "Hi", "messages": [], "stop": None}, routes.COMPLETIONS, {"prompt": "Hi", "stream": False}),
        ({"prompt": "Lost", "messages": HELLO}, routes.CHAT, {"messages": HELLO, "stream": False}),
        ({"prompt": "Hi", "apply_chat_template": "yes"}, routes.CHAT, {"messages": HELLO, "stream": False}),
        ({"openai_input": {"messages": HELLO}}, routes.CHAT, {"messages": HELLO}),
        ({"openai_route": " /openai/v1/Models/ ", "openai_input": {}}, "/v1/models", None),
        ({"route": "/v1//models"}, "/v1/models", None),
        ({"route": "/v1/messages?beta=true", "body": {"messages": HELLO}}, routes.MESSAGES, {"messages": HELLO}),
        ({"route": "v1/tokenize", "method": "post", "body": {"prompt": "Hi"}}, "/tokenize", {"prompt": "Hi"}),
    ],
)
def test_shapes(job_input, route, body):
    call = read_job(job_input)
    assert (call.route, call.body) == (route, body)


def test_a_parameter_that_loses_is_named():
    call = read_job({"prompt": "Hi", "max_tokens": 1, "sampling_params": {"max_tokens": 2}})
    assert (call.body["max_tokens"], call.warnings) == (2, ("sampling_params.max_tokens overrides max_tokens.",))


@pytest.mark.parametrize(
    "job_input",
    [
        *({"route": route} for route in ("/sleep", "/v1/load_lora_adapter", "/v1/models?x", "//host/v1/models")),
        {"route": "/v1/models", "method": "DELETE"},
    ],
)
def test_only_listed_routes_are_served(job_input):
    with pytest.raises(Failure, match="route_not_allowed"):
        read_job(job_input)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("at_the_limit", "past_it", "words"),
    [
        (nested(100), nested(101), "100 levels"),
        ({"n": 128}, {"n": "129"}, "MAX_CHOICES"),
        ({"prompt": ["a"] * 1024, "n": 2}, {"prompt": ["a"] * 1025, "n": 2}, "MAX_PROMPTS"),
        ({"input": [1] * 5000}, {"documents": ["a"] * 2049}, "MAX_PROMPTS"),
        ({"a": "x" * 19_992}, {"a": "x" * 19_993}, "MAX_REQUEST_BYTES"),
        ({"prompt": "\U0001f642"}, {"prompt": "\udcff"}, "not UTF-8"),
        ({"vllm_xargs": {"a": 1}}, {"vllm_xargs": {"vllm_worker_pace_s": 9}}, "reserved"),
        ({"top_p": "0.5"}, {"top_p": " NaN"}, "NaN or infinite"),
        ({"logit_bias": {"1": "2"}}, {"logit_bias": {"1": "-inf"}}, "NaN or infinite"),
        ({"a": [{"b": 1e308}]}, {"a": [{"b": float("inf")}]}, "NaN or infinite"),
    ],
    ids=range(10),
)
def test_limits(at_the_limit, past_it, words):
    settings = Settings(max_request_bytes=20_000)
    check_limits(at_the_limit, settings, input_is_batch=True)
    with pytest.raises(Failure, match=words):
        check_limits(past_it, settings, input_is_batch=True)


KEYS = """prompt messages sampling_params stream apply_chat_template openai_route openai_input route body method n
best_of logprobs guided_json do_sample vllm_xargs""".split()  # noqa: SIM905
VALUES = json_values(KEYS, ["/v1/completions", "/v1/models", "POST", "true"])


@given(VALUES | st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=5))
def test_fuzz_any_input_is_a_call_or_the_requests_fault(schema, job_input):
    try:
        call = read_job(job_input)
        check_limits(call.body or {}, Settings(), input_is_batch=True)
        known = schema.request_fields.get(call.route, ())
        fields.check_beside(call, known, [])
        fields.without_unknown(call, fields.translated(call, call.body or {}, known, []), known, ())
    except Failure as failure:
        assert failure.fault is Fault.REQUEST
    else:
        assert call.route in routes.METHODS


@given(text_of("/", "v1", "openai", "models", "metrics", "..", "?", " "))
def test_fuzz_no_text_of_a_caller_reaches_a_url(typed):
    try:
        assert routes.allowed_route(typed) in routes.METHODS
    except Failure as failure:
        assert failure.code == "route_not_allowed"


def schema_of(**schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("at_the_limit", "past_it", "words"),
    [
        ({"messages": HELLO * 4096}, {"messages": HELLO * 4097}, "MAX_ITEMS"),
        ({"messages": HELLO}, {"messages": [1] * 100}, "messages.0 is not an object"),
        ({"prompt": [1] * 10**5}, {"prompt": [1, {}] * 10**4}, "MAX_ITEMS"),
        ({"messages": [{"content": [{}] * 4000}] * 8}, {"messages": [{"content": [{}] * 4000}] * 9}, "MAX_ITEMS"),
        ({"logit_bias": dict.fromkeys(map(str, range(10**5)), 1)}, {"allowed_token_ids": [1] * 10**6}, "VOCABULARY"),
        ({"stop": "a" * 16_000}, {"stop": ["a" * 220_000]}, "16,000"),
        (schema_of(minItems=10_000, maxItems=2**53), schema_of(minItems=100_000), "minItems"),
        (schema_of(enum=["a"] * 5000), {"structured_outputs": {"json": '{"minLength": 1e6}'}}, "minLength"),
        ({"tools": [{}] * 1024}, schema_of(properties=dict.fromkeys(map(str, range(1001)), 1)), "properties"),
        ({"structured_outputs": {"regex": "a" * 200_000}}, {"structured_outputs": {"regex": "a" * 200_001}}, "regex"),
    ],
    ids=range(10),
)
def test_limits_on_what_costs_more_than_its_size(at_the_limit, past_it, words):
    check_limits(at_the_limit, Settings(), input_is_batch=True)
    with pytest.raises(Failure, match=words) as raised:
        check_limits(past_it, Settings(), input_is_batch=True)

    for variable in re.findall(r"MAX_\w+", raised.value.fix):
        check_limits(past_it, Settings(**{variable.lower(): 10**7}), input_is_batch=True)


def test_an_item_reference_names_the_clients_two_ways_out():
    with pytest.raises(Failure, match=r"store: false.*\.chat\(\)"):
        check_input_items([{"type": "item_reference", "id": "msg_1"}])


@given(st.lists(st.sampled_from(["\ud83d", "\ude42", "\\", "ud83d", "a"])).map("".join))
def test_fuzz_half_a_character_becomes_the_replacement_and_all_else_stays(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_jobs(json.dumps({"input": text}).encode()) == [{"input": expected}]
