"""The templates here are made up. Each has only the marks by which its family is known."""

import json

import pytest

from tests.support.models import TINY, card, case_for, write_files
from vllm_worker.config import images
from vllm_worker.fit import parsers, report
from vllm_worker.fit.verdict import make_plan

AUTO = {"TOOL_CALL_PARSER": "auto", "REASONING_PARSER": "auto"}
TURN = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}"
JSON_CALLS = '{% if tools %}<tool_call>{"name": 1, "arguments": 2}{% endif %}' + TURN
XML_CALLS = "{% if tools %}<tool_call><function=f><parameter=p>{% endif %}" + TURN
THINKS_UNLESS_OFF = "{% if enable_thinking is false %}<think></think>{% endif %}"
THINKS_IF_ON = "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"


@pytest.fixture
def chosen(tmp_path, schema):
    def choose(template, env=AUTO, files=None, size_gib=1, **config):
        write_files(tmp_path, ({"chat_template.jinja": template.encode()} if template else {}) | (files or {}))
        plan = make_plan(case_for(tmp_path, TINY | config, size_gib, card(24), schema.as_in_image(), **env))
        assert plan.options.get("enable_auto_tool_choice", False) == ("tool_call_parser" in plan.options)
        return [report.to_json(plan)["chosen"].get(name) for name in AUTO]

    return choose


@pytest.mark.parametrize(
    ("template", "parsers"),
    [
        (JSON_CALLS, ["hermes", None]),
        (JSON_CALLS + THINKS_UNLESS_OFF, ["hermes", "qwen3"]),
        (JSON_CALLS + "<think>", ["hermes", "deepseek_r1"]),
        (XML_CALLS + THINKS_IF_ON, ["qwen3_coder", None]),
        ("{{ messages[0].content.split('</think>')[-1] }}" + JSON_CALLS, ["hermes", None]),
        ("{{ tools }}[gMASK]<tool_call><arg_key><think>{{ enable_thinking }}", ["glm47", "glm47"]),
        ("{{ tools }}<tool_call><arg_key>", [None, None]),
        ("{{ tools }}<role><tool_call><arg_key><think>", ["ling3", "ling3"]),
        ("{{ tools }}]<]minimax[>[<tool_call><mm:think>", ["minimax_m3", "minimax_m3"]),
        ('{{ tools }}<function name="f"><param name="p">', ["minicpm5", None]),
        ("{{ tools }}<ifm|tool_call><ifm|think>", ["k2_horizon", "k2_horizon"]),
        ("<tools> go in <tool_call> with arguments " + TURN, [None, None]),
        (TURN + "{{ 1 / 0 }}<think>", [None, None]),
        (None, [None, None]),
    ],
)
def test_auto_goes_by_the_template(chosen, template, parsers):
    assert chosen(template) == parsers


def test_by_other_files_and_also_on_a_refusal(chosen):
    assert chosen(None, model_type="gpt_oss", size_gib=100) == ["openai", "openai_gptoss"]
    named = [{"name": "default", "template": TURN}, {"name": "tool_use", "template": JSON_CALLS}]
    assert chosen(None, files={"tokenizer_config.json": json.dumps({"chat_template": named}).encode()})[0] == "hermes"
    assert chosen(None, files={"tekken.json": b"{}", "tokenizer_config.json": b"{}"}) == ["mistral", None]


def test_no_parser_whose_tokens_the_vocabulary_lacks(chosen):
    assert chosen(TURN + "{# </think> #}<think>", files={"tokenizer.json": b'{"vocab": {}}'}) == [None, None]


@pytest.mark.parametrize(
    ("template", "env", "tool_parser"),
    [
        (JSON_CALLS, {}, "hermes"),
        (XML_CALLS, {}, None),  # it would cut a reply that mentions its tag
        (XML_CALLS, {"ENABLE_AUTO_TOOL_CHOICE": "true"}, "qwen3_coder"),
        (JSON_CALLS, {"ENABLE_AUTO_TOOL_CHOICE": "false"}, None),
        (TURN, AUTO | {"ENABLE_AUTO_TOOL_CHOICE": "true"}, None),
    ],
)
def test_unset_parsers(chosen, template, env, tool_parser):
    assert chosen(template + ("" if "REASONING_PARSER" in env else THINKS_UNLESS_OFF), env) == [tool_parser, None]


def test_the_log_points_to_auto_and_tools_that_nothing_can_read_are_refused(tmp_path, schema):
    write_files(tmp_path, {"chat_template.jinja": (TURN + THINKS_UNLESS_OFF).encode()})
    assert "REASONING_PARSER=auto" in make_plan(case_for(tmp_path, TINY, 1, card(24), schema)).notes[0]
    refused = make_plan(case_for(tmp_path, TINY, 1, card(24), schema, ENABLE_AUTO_TOOL_CHOICE="1"))
    assert refused.failure.message == "ENABLE_AUTO_TOOL_CHOICE needs TOOL_CALL_PARSER."


@pytest.mark.parametrize(("beginning", "parsers"), parsers._BY_ARCHITECTURE.items())
def test_a_family_with_parsers_of_its_own_is_known_by_its_architecture(chosen, beginning, parsers):
    architecture = min((name for name in images.NEXT.architectures if name.startswith(beginning)), key=len)
    template = JSON_CALLS + "{# <think> </think> #}"
    assert chosen(template, architectures=[architecture]) == [parsers.tool, parsers.reasoning]


@pytest.mark.parametrize(("stated", "is_warned_of"), [("hermes", True), ("qwen3_xml", False), ("qwen3_coder", False)])
def test_a_stated_parser_that_contradicts_the_files_stays_with_a_warning(tmp_path, schema, stated, is_warned_of):
    write_files(tmp_path, {"chat_template.jinja": XML_CALLS.encode()})
    plan = make_plan(case_for(tmp_path, TINY, 1, card(24), schema, TOOL_CALL_PARSER=stated))
    assert plan.options["tool_call_parser"] == stated
    assert any("call for qwen3_coder" in note for note in plan.notes) == is_warned_of


def test_a_parser_that_is_newer_than_the_rules_is_taken_from_vllms_recipe(tmp_path):
    newer = {name: found for name, found in images.NEXT.parsers.items() if set(found) - parsers.known_parsers()}
    assert any(name.startswith("Qwen4") for name in newer)
    write_files(tmp_path, {"chat_template.jinja": (XML_CALLS + THINKS_UNLESS_OFF).encode()})
    for architecture, expected in newer.items():
        metadata = case_for(tmp_path, TINY | {"architectures": [architecture]}, 1, card(24)).metadata
        assert parsers.parsers_for(metadata, XML_CALLS) == parsers.Parsers(*expected)
