"""From a job's input to what vLLM is asked, or to a refusal before it is asked anything."""

from dataclasses import replace

import pytest
from aiohttp import web

from tests.support.endpoint import chat, completion
from tests.support.scripted import FACTS, scripted
from vllm_worker.failures import Problem
from vllm_worker.jobs import routes
from vllm_worker.model.chat_format import TurnEnd

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
EMBEDDER = replace(FACTS, generates=False, tasks=("embed",), embedding_size=384)
ABSENT = object()


def at(route, **body):
    return {"openai_route": route, "openai_input": body}


def plain(**fields):
    return {"prompt": "Hi"} | fields


SENT = [
    (chat(guided_json={"type": "object"}), {}, {"structured_outputs": {"json": {"type": "object"}}}),
    (chat(guided_choice=["a"]), {}, {"structured_outputs": {"choice": ["a"]}, "guided_choice": ABSENT}),
    (completion(guided_regex="a+"), {}, {"structured_outputs": {"regex": "a+"}}),
    (chat(stop_sequences=["."], max_tokens=None, max_new_tokens=5), {}, {"stop": ["."], "max_tokens": 5}),
    (at(routes.RESPONSES, input="Hi", max_tokens=5), {}, {"max_output_tokens": 5}),
    (at(routes.MESSAGES, messages=HELLO, max_tokens=5, stop=["."]), {}, {"stop_sequences": ["."]}),
    (chat(enable_thinking=False), {}, {"chat_template_kwargs": {"enable_thinking": False}}),
    (chat(safety_identifier="a", modalities=["text"], seed=None), {}, {"modalities": ABSENT, "seed": ABSENT}),
    (chat(novelty=1), {"IGNORED_REQUEST_FIELDS": "other, novelty"}, {"novelty": ABSENT}),
    (chat(), {}, {"model": "m", "cache_salt": ABSENT}),
    (chat(request_id="a\nb"), {}, {"request_id": "a\\nb"}),
    (plain(max_new_tokens=5, stop_sequences=["a"], early_stopping=False), {}, {"max_tokens": 5, "stop": ["a"]}),
    (plain(do_sample=False), {}, {"temperature": 0}),
    (plain(logprobs=True, top_logprobs=2), {}, {"logprobs": 2}),
    ({"messages": HELLO, "logprobs": 2}, {}, {"logprobs": True, "top_logprobs": 2}),
    (plain(), {"DEFAULT_MAX_TOKENS": "77"}, {"max_tokens": 77}),
    (plain(max_tokens=3), {"DEFAULT_MAX_TOKENS": "77"}, {"max_tokens": 3}),
    (at(routes.CHAT, messages=HELLO), {"DEFAULT_MAX_TOKENS": "77"}, {"max_tokens": ABSENT}),
    (at(routes.CHAT, messages=HELLO), {"OPENAI_DEFAULT_MAX_TOKENS": "55"}, {"max_tokens": 55}),
    (chat(chat_template="{{ messages }}"), {"TRUST_REQUEST_CHAT_TEMPLATE": "1"}, {"chat_template": "{{ messages }}"}),
    (completion([0, 999]), {"SKIP_TOKENIZER_INIT": "1"}, {"prompt": [0, 999]}),
    (at(routes.EMBEDDINGS, input=[[1, 2]]), {"ALLOW_EMBEDDING_TOKEN_IDS": "1"}, {"input": [[1, 2]]}),
    (at(routes.EMBEDDINGS, input="a", dimensions=384), {"facts": EMBEDDER}, {"dimensions": ABSENT}),
    (at(routes.EMBEDDINGS, input="a", dimensions=64), {"facts": EMBEDDER}, {"dimensions": 64}),
    (at(routes.EMBEDDINGS, input="a"), {"facts": EMBEDDER}, {"truncate_prompt_tokens": ABSENT}),
    (
        at(routes.EMBEDDINGS, input="a"),
        {"facts": EMBEDDER, "TRUNCATE_LONG_INPUTS": "1"},
        {"truncate_prompt_tokens": -1},
    ),
    (chat(stop="."), {"metadata": {"turn_end": TurnEnd((), "<|end|>")}}, {"stop": [".", "<|end|>"]}),
    (completion(), {"metadata": {"turn_end": TurnEnd((), "<|end|>")}}, {"stop": ABSENT}),
    (chat(model="b"), {"metadata": {"tune": "t"}, "OPENAI_SERVED_MODEL_NAME_OVERRIDE": "a,b"}, {"model": "a"}),
]
NO_PARSER = Problem("TOOL_CALL_PARSER", "The model cannot call tools.", "Force a call.")
REFUSED = [
    (chat(novelty=1), {}, "IGNORED_REQUEST_FIELDS"),
    (chat(temprature=1), {}, "Did you mean temperature"),
    (at(routes.TOKENIZE, prompt="a", novelty=1), {}, "'novelty' is not a parameter"),
    (chat(max_new_tokens=5), {}, "max_tokens is given twice"),
    (plain(best_of=3), {}, "'best_of'"),
    (plain(n=1, num_return_sequences=2), {}, "n is given twice"),
    (chat() | {"max_tokens": 5}, {}, "'max_tokens' stands beside"),
    (chat() | {"sampling_params": {"top_k": 1}}, {}, "'sampling_params' stands beside"),
    (chat() | {"stream": True}, {}, "'stream' stands beside"),
    (chat(n=10_000), {}, "MAX_CHOICES"),
    (plain(num_return_sequences=10_000), {}, "MAX_CHOICES"),
    (chat("x" * 3000), {"MAX_REQUEST_BYTES": "2000"}, "MAX_REQUEST_BYTES"),
    (chat(stop_token_ids=list(range(3000))), {}, "VLLM_MAX_STOP_TOKEN_IDS"),
    (chat(chat_template="{{ messages }}"), {}, "TRUST_REQUEST_CHAT_TEMPLATE"),
    (chat(chat_template_kwargs={"chat_template": "a"}), {}, "TRUST_REQUEST_CHAT_TEMPLATE"),
    (chat(chat_template_kwargs={"max_length": 10**9}), {}, "the tokenizer's max_length"),
    (at("/v1/systemone", state="a", chat_template_kwargs={"chat_template": "a"}), {}, "chat template"),
    (completion([5, 1000]), {"SKIP_TOKENIZER_INIT": "1"}, "outside the model's vocabulary"),
    (completion([[5], [-1]]), {"SKIP_TOKENIZER_INIT": "1"}, "outside the model's vocabulary"),
    (at(routes.EMBEDDINGS, input=[[9906, 1917]]), {}, "check_embedding_ctx_length=False"),
    (at(routes.EMBEDDINGS, input=[9906]), {}, "ALLOW_EMBEDDING_TOKEN_IDS"),
    (at(routes.EMBEDDINGS, input="a", encoding_format="bytes"), {}, "base64"),
    (at(routes.RESPONSES, input=[{"role": 1}] * 3000), {}, "input.0 is not a valid"),
    (at(routes.RESPONSES, input=[{"role": "nobody"}] * 3000), {}, "Up to input.64"),
    (at(routes.RESPONSES, input=[{"role": "user", "content": [{"type": "x"}] * 3000}]), {}, "Up to input.0"),
    (at(routes.RESPONSES, input="a", previous_response_id="r"), {}, "keep no responses"),
    (at(routes.RESPONSES, input="a", background=True), {}, "keep no responses"),
    (at(routes.TOKENIZE, prompt="x" * 20_000), {"MAX_TOKENIZE_CHARACTERS": "100"}, "MAX_TOKENIZE_CHARACTERS"),
    (chat(tools=TOOLS), {"tools_refusal": NO_PARSER}, "cannot call tools"),
    (chat([{"type": "image_url", "image_url": {"url": "file:///etc/passwd"}}]), {}, "http"),
    (chat(model="base of m"), {"metadata": {"tune": "t"}}, "base of m"),
    (chat(model="stranger/adapter"), {"LORA_SOURCES": "acme"}, "stranger/adapter"),
]


@pytest.mark.parametrize(("job_input", "env", "fields"), SENT)
async def test_what_vllm_is_asked(schema, job_input, env, fields):
    async with scripted(schema, **env) as world:
        result = await world.run(job_input)
    assert world.requests, result
    assert {name: world.body.get(name, ABSENT) for name in fields} == fields


@pytest.mark.parametrize(("job_input", "env", "said"), REFUSED)
async def test_what_is_refused_before_vllm_sees_it(schema, own_hub, job_input, env, said):
    async with scripted(schema, **env) as world:
        world.answer = lambda request: web.json_response(
            {"error": {"message": "no model stranger/adapter"}}, status=404
        )
        failure = await world.run(job_input)
    assert (failure["retryable"], said in f"{failure['message']} {failure['fix']}") == (False, True), failure
    assert own_hub.requests == []
    assert world.requests == [] or "LORA_SOURCES" in env


@pytest.mark.parametrize("choice", ["none", "required", TOOLS[0]])
async def test_a_model_with_no_parser_still_takes_tools_that_it_need_not_choose(schema, choice):
    async with scripted(schema, tools_refusal=NO_PARSER) as world:
        assert "choices" in await world.run(chat(tools=TOOLS, tool_choice=choice))


@pytest.mark.parametrize("job_input", [plain(do_sample=False, temperature=0.7), chat(do_sample=False, temperature=0.7)])
async def test_what_overrides_a_field_is_named(schema, job_input):
    async with scripted(schema) as world:
        assert (await world.run(job_input))["warnings"] == ["do_sample is false, which overrides temperature."]
