"""Every shape and route, through the real SDK, real vLLM and SmolLM2."""

import asyncio
import json
import re
import threading
import time
from datetime import datetime

import anthropic
import openai
import pytest
import runpod
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support import CPU_FEATURES, FEATURES_ON, SMOLLM2
from tests.support.endpoint import chat, completion, deployed, events_in, failure_of, text_in
from tests.support.manual import guide, run_example
from tests.support.processes import cli, wait_until

TOKEN = "hf_" + "n0tReal" * 5
HELLO = [{"role": "user", "content": "Say hello."}]
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Rome"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


@pytest.fixture(scope="module")
def endpoint(smollm2_folder, lora_adapter):
    env = {
        "MODEL_NAME": SMOLLM2,
        "HF_TOKEN": TOKEN,
        "MAX_MODEL_LEN": "2048",
        "MAX_CONCURRENCY": "3",
        "DEFAULT_MAX_TOKENS": "40",
        "LOG_FORMAT": "json",
        "RUNPOD_LOG_LEVEL": "DEBUG",
        "TOOL_CALL_PARSER": "hermes",
        "LORA_MODULES": json.dumps([{"name": "odd", "path": str(lora_adapter)}]),
        "STRUCTURED_OUTPUTS_CONFIG": '{"backend": "xgrammar", "disable_any_whitespace": true}',
        "RUNPOD_PING_INTERVAL": "1000",
    }
    with deployed(env) as endpoint:
        yield endpoint


def test_a_job_waits_in_the_queue_until_the_engine_can_answer(endpoint):
    job_id = endpoint.submit({"prompt": "Hi", "max_tokens": 1})
    wait_until(lambda: endpoint.status(job_id)["status"] != "IN_QUEUE")
    wait_until(lambda: "Ready after" in endpoint.worker.log, 2)  # a thread writes the log, a moment later
    assert endpoint.wait(job_id)["status"] == "COMPLETED"


def test_a_prompt_job_has_both_sets_of_keys(endpoint):
    reply = endpoint.output({"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0})
    (choice,) = reply["choices"]
    assert "Paris" in choice["text"]
    assert choice["tokens"] == [choice["text"]]
    assert (choice["finish_reason"], reply["model"]) == ("length", SMOLLM2)
    assert [reply["usage"][key] for key in ("input", "prompt_tokens", "output", "completion_tokens")] == [5, 5, 4, 4]


def test_apply_chat_template_makes_the_prompt_a_user_turn(endpoint):
    params = {"sampling_params": {"max_tokens": 8, "temperature": 0}, "stream": "false"}
    as_messages = endpoint.output({"messages": HELLO} | params)["choices"][0]
    templated = endpoint.output({"prompt": "Say hello.", "apply_chat_template": True} | params)["choices"][0]
    assert templated["tokens"] == as_messages["tokens"] == [as_messages["message"]["content"]]


@pytest.mark.parametrize("shape", [{"prompt": "Once upon a time"}, {"messages": HELLO}])
def test_a_plain_stream_is_objects_that_add_up_to_the_unstreamed_reply(endpoint, shape):
    job = shape | {"max_tokens": 10, "temperature": 0}
    whole = endpoint.output(job)
    chunks = list(endpoint.chunks(job_id := endpoint.submit(job | {"stream": True})))
    assert len(chunks) > 1
    assert ["".join(chunk["choices"][0]["tokens"][0] for chunk in chunks)] == whole["choices"][0]["tokens"]
    assert chunks[-1]["usage"]["output"] == whole["usage"]["output"]
    (result,) = endpoint.wait(job_id)["output"]
    assert result["choices"][0]["tokens"] == whole["choices"][0]["tokens"]


def test_every_object_of_a_plain_stream_has_all_choices(endpoint):
    job = {"prompt": "Hi", "stream": True, "sampling_params": {"n": 2, "max_tokens": 5, "ignore_eos": True}}
    chunks = list(endpoint.chunks(endpoint.submit(job)))
    assert all([choice["index"] for choice in chunk["choices"]] == [0, 1] for chunk in chunks)
    assert chunks[-1]["usage"]["output"] == 10


@pytest.mark.parametrize("shape", [chat, completion])
def test_a_greedy_stream_equals_the_unstreamed_reply(endpoint, shape):
    prompt = "Repeat this: 日本語 🙂 héllo 日本語 🙂 héllo 日本語"
    (whole,) = endpoint.output(shape(prompt, max_tokens=24))["choices"]
    job_id = endpoint.submit(shape(prompt, max_tokens=24, stream=True))
    events = events_in(endpoint.chunks(job_id))
    assert text_in(events) == (whole.get("text") or whole["message"]["content"])
    assert events[-1] == "[DONE]"
    assert all(choice.get("token_ids") is None for event in events[:-1] for choice in event["choices"])
    assert text_in(events_in(endpoint.wait(job_id)["output"])) == text_in(events)


def test_the_default_length_applies(endpoint):
    assert endpoint.output({"prompt": "Hi", "ignore_eos": True})["usage"]["output"] == 40


def test_old_spellings_are_translated(endpoint):
    params = {"max_new_tokens": 5, "guided_choice": ["yes", "no"], "logprobs": 2, "best_of": 1}
    reply = endpoint.output({"messages": HELLO, "sampling_params": params, "max_batch_size": 50})
    assert reply["choices"][0]["tokens"][0] in ("yes", "no")
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 2
    assert reply["warnings"] == ["max_batch_size has no effect."]


def test_bare_and_generic_routes(endpoint, schema):
    assert [model["id"] for model in endpoint.output({"openai_route": "/v1/models"})["data"]] == [SMOLLM2, "odd"]
    assert endpoint.output({"route": "/version"}) == {"version": schema.version}
    assert endpoint.output({"route": "/health", "method": "get"}) == {"status": "ok"}
    tokens = endpoint.output({"route": "/tokenize", "body": {"prompt": "héllo"}})["tokens"]
    assert endpoint.output({"route": "/detokenize", "body": {"tokens": tokens}})["prompt"] == "héllo"


def test_the_adapter_is_served(endpoint):
    base, adapted = (endpoint.output(completion(model=name)) for name in (SMOLLM2, "odd"))
    assert adapted["model"] == "odd"
    assert adapted["choices"][0]["text"] != base["choices"][0]["text"]


@pytest.mark.parametrize(
    ("job_input", "code", "cause"),
    [
        ("just text", "invalid_request", "is a string, not an object"),
        (None, "invalid_request", "is null"),
        ({"text": "hi"}, "invalid_request", "Its keys: 'text'"),
        ({"prompt": "hi", "temprature": 0}, "invalid_request", "Did you mean temperature?"),
        ({"prompt": "hi", "max_tokens": "many"}, "invalid_request", "max_tokens"),
        ({"prompt": "hi", "temperature": -1}, "invalid_request", "temperature"),
        ({"prompt": " word" * 3000}, "invalid_request", "2048"),
        ({"prompt": ""}, "invalid_request", "prompt"),
        ({"messages": "PRIVATE WORDS", "n": 1000}, "invalid_request", "MAX_CHOICES"),
        ({"messages": ["PRIVATE WORDS"]}, "invalid_request", "messages"),
        (chat(model="gpt-4"), "invalid_request", "gpt-4"),
        ({"route": "/v1/embeddings", "body": {"input": "hi"}}, "invalid_request", "does not serve /v1/embeddings"),
        ({"route": "/sleep"}, "route_not_allowed", "/sleep"),
        ({"prompt": ["a", "b"], "apply_chat_template": True}, "invalid_request", "prompt cannot be a batch"),
        ({"route": "/v1/responses", "body": {"input": "a", "background": True}}, "invalid_request", "/run"),
        ({"route": "/v1/responses", "body": {"previous_response_id": "a"}}, "invalid_request", "whole conversation"),
        ({"openai_route": "/v1/models/../../invocations"}, "route_not_allowed", "is not served"),
    ],
)
def test_bad_input_fails_with_its_cause(endpoint, job_input, code, cause):
    failure = endpoint.failure(job_input)
    assert (failure["code"], failure["retryable"]) == (code, False)
    assert cause in failure["message"] + failure["fix"]
    assert "PRIVATE" not in json.dumps(failure)


def test_a_stream_that_fails_says_so_in_the_stream_too(endpoint):
    job_id = endpoint.submit(chat(stream=True, max_tokens=10**6))
    (event,) = events_in(endpoint.chunks(job_id))
    assert event["error"] == failure_of(endpoint.wait(job_id))
    assert event["error"]["code"] == "invalid_request"


def test_openai_client(endpoint):
    create = endpoint.openai.chat.completions.create
    reply = create(model=SMOLLM2, messages=HELLO, max_tokens=4, n=2, logprobs=True, top_logprobs=3)
    assert [len(choice.logprobs.content[0].top_logprobs) for choice in reply.choices] == [3, 3]
    usage = {"include_usage": True}
    chunks = list(create(model=SMOLLM2, messages=HELLO, max_tokens=3, stream=True, stream_options=usage))
    assert chunks[-1].usage.completion_tokens == 3
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as refused:
        create(model=SMOLLM2, messages=HELLO, temperature=-1, stream=True)
    assert (refused.value.code, refused.value.param) == ("invalid_request", "temperature")


def test_openai_tool_call_and_json_schema(endpoint):
    ask = {"model": SMOLLM2, "messages": HELLO, "max_tokens": 80, "temperature": 0}
    tools = {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER["function"]["parameters"]}}
    (call,) = endpoint.openai.chat.completions.create(**ask, **tools).choices[0].message.tool_calls
    with endpoint.openai.chat.completions.stream(**ask, **tools) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    structured = endpoint.openai.chat.completions.create(**ask, response_format=schema).choices[0].message.content
    assert call.function.name == streamed.function.name == "weather"
    for text in (call.function.arguments, streamed.function.arguments, structured):
        assert json.loads(text)["city"] in ("Paris", "Rome")


async def test_async_openai_client_on_the_responses_route(endpoint):
    ask = {"model": SMOLLM2, "input": "Say hello.", "max_output_tokens": 16, "temperature": 0}
    async with openai.AsyncOpenAI(base_url=f"{endpoint.url}/openai/v1", api_key="unused") as client:
        whole = await client.responses.create(**ask)
        events = [event async for event in await client.responses.create(**ask, stream=True)]
    assert whole.output_text
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text


def test_anthropic_client(endpoint):
    ask = {"model": SMOLLM2, "messages": HELLO, "max_tokens": 10, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=f"{endpoint.url}/openai", api_key="unused") as client:
        whole = client.messages.create(**ask)
        with client.messages.stream(**ask) as stream:
            assert "".join(stream.text_stream) == whole.content[0].text != ""
        assert client.messages.count_tokens(model=SMOLLM2, messages=HELLO).input_tokens == whole.usage.input_tokens
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(**ask | {"model": "other"})


def test_runpod_client(endpoint, monkeypatch):
    monkeypatch.setattr(runpod, "endpoint_url_base", f"{endpoint.url}/v2")
    client = runpod.Endpoint("local", api_key="unused")
    job = {"prompt": "One, two, three,", "max_tokens": 6, "temperature": 0}
    (whole,) = client.run_sync(job)
    pieces = [chunk["choices"][0]["tokens"][0] for chunk in client.run(job | {"stream": True}).stream()]
    assert ["".join(pieces)] == whole["choices"][0]["tokens"]
    assert client.health()["jobs"]["completed"] >= 2


def test_smoke_command(endpoint):
    done = cli("smoke", f"{endpoint.url}/v2/local/runsync", "--key", "unused")
    assert (done.returncode, done.stdout.count("ok ")) == (0, 9), done.stdout
    assert "'odd' did not stop" in done.stdout


def running(endpoint):
    return endpoint.engine_gauge("num_requests_running")


def test_concurrency_is_honoured_and_a_cancel_stops_only_its_job(endpoint):
    ids = [endpoint.submit(chat(**ENDLESS, stream=bool(number % 2))) for number in range(4)]
    wait_until(lambda: running(endpoint) == 3 and set(ids[:3]) <= endpoint.pinged_ids)
    assert endpoint.status(ids[3])["status"] == "IN_QUEUE"
    for job_id in (ids[3], ids[0], ids[1]):
        endpoint.http.post(f"/cancel/{job_id}")
    wait_until(lambda: running(endpoint) == 1)
    assert endpoint.status(ids[2])["status"] == "IN_PROGRESS"
    endpoint.http.post(f"/cancel/{ids[2]}")
    wait_until(lambda: running(endpoint) == 0)


def test_a_cancel_during_an_upload_stops_the_engine(endpoint, monkeypatch):
    uploading = []

    async def never_answer(request, handler):
        if "/job-stream/" in request.path:
            uploading.append(request.path)
            await asyncio.sleep(3600)
        return await handler(request)

    monkeypatch.setattr(endpoint, "interfere", never_answer)
    job_id = endpoint.submit(chat(**ENDLESS, stream=True))
    wait_until(lambda: uploading and running(endpoint) == 1)
    endpoint.http.post(f"/cancel/{job_id}")
    wait_until(lambda: running(endpoint) == 0)


def test_a_job_that_times_out_stops_the_engine(endpoint):
    job_id = endpoint.submit(chat(**ENDLESS), policy={"executionTimeout": 1000})
    assert endpoint.wait(job_id)["status"] == "TIMED_OUT"
    wait_until(lambda: running(endpoint) == 0)


def refusing(path, answers):
    """Lets the first post through, then gives the next ones these statuses. None drops the connection."""
    answers = ["pass", *answers] if path == "/job-stream/" else list(answers)

    async def interfere(request, handler):
        answer = answers.pop(0) if answers and path in request.path else "pass"
        if answer is None:
            request.transport.close()
        return await handler(request) if answer == "pass" else web.Response(status=answer or 500)

    return interfere


@pytest.mark.parametrize(
    ("path", "answers"), [("/job-stream/", [429, 500, 503]), ("/job-done/", [502, None]), ("/job-take", [500, None])]
)
def test_refused_uploads_are_repeated(endpoint, monkeypatch, path, answers):
    expected = endpoint.output(completion())["choices"][0]["text"]
    monkeypatch.setattr(endpoint, "interfere", refusing(path, answers))
    endpoint.output({"route": "/health"})  # ends the poll that was already open
    job_id = endpoint.submit(completion(stream=True))
    assert text_in(events_in(endpoint.chunks(job_id))) == expected
    assert endpoint.wait(job_id)["status"] == "COMPLETED"


@pytest.mark.parametrize("answer", [400, 504, None])
def test_a_stream_with_a_hole_never_completes(endpoint, monkeypatch, answer):
    monkeypatch.setattr(endpoint, "interfere", refusing("/job-stream/", [answer]))
    job_id = endpoint.submit(completion(stream=True))
    assert events_in(endpoint.chunks(job_id))[-1]["error"]["retryable"]
    assert failure_of(endpoint.wait(job_id))["retryable"]
    assert endpoint.http.post(f"/retry/{job_id}").json()["status"] == "IN_QUEUE"
    assert endpoint.wait(job_id)["status"] == "COMPLETED"


@pytest.mark.parametrize(("status", "code"), [(413, "result_too_large"), (400, "internal_error")])
def test_a_result_that_runpod_refuses_fails_its_job(endpoint, monkeypatch, status, code):
    monkeypatch.setattr(endpoint, "interfere", refusing("/job-done/", [status]))
    assert endpoint.failure(completion())["code"] == code


def test_the_planned_kv_cache_is_within_a_block_of_the_real_one(endpoint):
    endpoint.output({"route": "/health"})
    planned, measured = re.findall(r"\d+", endpoint.worker.log.rpartition("KV tokens")[2].replace(",", ""))[:2]
    assert f"KV cache size: {int(measured):,} tokens" in endpoint.worker.log
    assert abs(int(planned) - int(measured)) <= 128


def test_a_result_says_who_served_it_and_returns_its_metadata(endpoint):
    for stream in (False, True):
        reply = endpoint.output({"prompt": "Hi", "max_tokens": 2, "stream": stream, "metadata": {"tenant": [1]}})
        assert reply["metadata"] == {"tenant": [1]}
        assert reply["worker"].items() >= {"id": "local-worker", "gpu": "CPU", "replays": 0}.items()
        assert reply["worker"]["features"] == [name for name in CPU_FEATURES if name in FEATURES_ON]
        assert reply["worker"]["total_ms"] >= reply["worker"].get("first_token_ms", 0) >= stream


def test_every_line_of_the_log_is_json_and_a_jobs_line_has_its_facts(endpoint):
    served, refused = (endpoint.submit(completion(model="odd", temperature=heat, stream=True)) for heat in (0, -1))
    endpoint.worker.wait_for_log(f'"job": "{served}"'), endpoint.worker.wait_for_log(f'"job": "{refused}"')
    lines = [json.loads(line) for line in endpoint.worker.log.splitlines()]
    assert {line["source"] for line in lines} >= {"worker", "vllm", "runpod"}
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    by_job = {line.get("job"): line for line in lines}
    assert by_job[served].items() >= {"model": "odd", "reply_id": f"cmpl-{served}", "replays": 0}.items()
    counted = (by_job[served].get("tokens_in"), by_job[served].get("tokens_out"))
    assert counted == ((4, 12) if "resume" in FEATURES_ON else (None, None))  # this stream has no usage
    assert by_job[served]["finish_reason"] == "length"
    assert by_job[refused]["param"] == "temperature"
    assert "temperature must be" in by_job[refused]["reason"]


def line_of(endpoint, job_id):
    endpoint.worker.wait_for_log(f'"job": "{job_id}"')
    return next(json.loads(line) for line in endpoint.worker.log.splitlines() if f'"job": "{job_id}"' in line)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model": "Zanzibar"}, "The model … does not exist."),
        ({"messages": None}, "messages: Field required"),
        ({"top_p": 7}, "top_p must be in"),
        ({"max_tokens": 5000}, "2048"),
    ],
)
def test_a_refusal_is_logged_in_vllms_words(endpoint, fields, reason):
    assert reason in line_of(endpoint, endpoint.submit(chat(**fields)))["reason"]


@pytest.mark.feature("usage")
@pytest.mark.parametrize("stream", [False, True])
def test_a_job_that_is_cut_off_says_what_it_used(endpoint, stream):
    prompt = " word" * 300
    endpoint.output(completion(prompt, max_tokens=1))
    written = endpoint.engine_gauge("generation_tokens_total")
    job_id = endpoint.submit(completion(prompt, max_tokens=1700, ignore_eos=True, stream=stream))
    wait_until(lambda: endpoint.engine_gauge("generation_tokens_total") > written + 1)
    time.sleep(2.5)  # the engine reports once a second
    endpoint.http.post(f"/cancel/{job_id}")

    line = line_of(endpoint, job_id)
    assert (line["tokens_in"], line["tokens_cached"], line["finish_reason"]) == (300, 256, "abort")
    assert line["tokens_out"] > 1


def test_a_length_that_anthropics_api_requires_is_cut_to_the_context(endpoint):
    messages = [{"role": "user", "content": " word" * 2010}]
    body = {"messages": messages, "max_tokens": 32000}
    with anthropic.Anthropic(base_url=f"{endpoint.url}/openai", api_key="unused", timeout=120) as client:
        with client.messages.stream(model=SMOLLM2, **body) as stream:
            streamed = stream.get_final_message()
        for usage in (streamed.usage, client.messages.create(model=SMOLLM2, **body).usage):
            assert 0 < usage.output_tokens <= 2048 - 2010
    too_long = body | {"messages": [{"role": "user", "content": " word" * 2100}]}
    assert "2048" in endpoint.failure({"route": "/v1/messages", "body": too_long})["message"]
    assert endpoint.failure(chat(**body))["status"] == 400


def test_input_that_can_mean_only_one_thing_is_served(endpoint):
    expected = endpoint.output(chat("Look: \ufffd"))["choices"]
    cut = endpoint.http.post("/run", content=json.dumps({"input": chat("Look: \ud83d")})).json()
    assert endpoint.wait(cut["id"])["output"][0]["choices"] == expected

    nulls = dict.fromkeys(["n", "logprobs", "echo", "stream", "tools", "min_tokens", "skip_special_tokens"])
    assert endpoint.output(chat("Look: \ufffd", **nulls))["choices"] == expected
    assert endpoint.output(chat("Look: \ufffd", documents=[{"image_url": "no image"}]))["choices"] == expected


def test_metrics_come_through_the_queue_with_vllms_own(endpoint):
    names = {family.name for family in text_string_to_metric_families(endpoint.output({"route": "/metrics"}))}
    assert names >= {"vllm_worker_ready", "vllm:kv_cache_usage_perc", "vllm:time_to_first_token_seconds"}
    assert "vllm:num_preemptions" in names
    on = re.findall(r'vllm_worker_feature{name="(\w+)"} 1', endpoint.output({"route": "/metrics"}))
    assert on == [name for name in CPU_FEATURES if name in FEATURES_ON]
    (text,) = guide("monitoring")
    assert re.search(r"KV cache in use: \d+%", run_example(text, endpoint.url))


def test_the_guide_to_a_file_of_prompts_goes_on_where_it_stopped(endpoint, tmp_path):
    rows = [{"id": "done", "prompt": "Hi"}, {"id": "cut", "prompt": "Hi"}, {"id": "long", "prompt": "word " * 3000}]
    of_another_file = {"id": "cut", "prompt": "Bye"}
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "answers.jsonl").write_text(
        f'{json.dumps(rows[0])}\n{json.dumps(of_another_file)}\n{{"id": "cut", "ans'
    )
    (text,) = guide("prompts-file")

    run_example(text.replace("MAX_TOKENS = 2000", "MAX_TOKENS = 4"), endpoint.url, cwd=tmp_path)
    first, second, *later = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    assert (first, second) == (rows[0], of_another_file)
    assert sorted(map(list, later)) == [["id", "prompt", "answer", "is_cut_off"], ["id", "prompt", "error"]]
    assert [row["is_cut_off"] for row in later if "answer" in row] == [True]


def test_one_model_by_its_name(endpoint):
    assert endpoint.openai.models.retrieve(SMOLLM2).id == SMOLLM2
    assert endpoint.http.get("/v1/models").json()["data"][0]["id"] == SMOLLM2
    with pytest.raises(openai.NotFoundError):
        endpoint.openai.models.retrieve("org/other")


def test_tools_that_the_template_would_ignore_are_refused(endpoint):
    with pytest.raises(openai.BadRequestError, match="would not see the tools"):
        endpoint.openai.chat.completions.create(model=SMOLLM2, messages=HELLO, max_tokens=2, tools=[WEATHER])


def test_vllms_other_routes_for_a_language_model(endpoint):
    batch = endpoint.output({"route": "/v1/chat/completions/batch", "body": {"messages": [HELLO] * 2, "max_tokens": 1}})
    assert len(batch["choices"]) == 2
    scoring = {"query": "Is it red?", "items": ["Blood", "Grass"], "label_token_ids": [10, 11]}
    assert len(endpoint.output({"route": "/generative_scoring", "body": scoring})["data"]) == 2
    assert "does not serve" not in endpoint.failure({"route": "/v1/systemone", "body": {"a": 1}})["message"]


def test_no_prompt_reply_or_secret_leaks(endpoint):
    reply = endpoint.output(completion("Zanzibar marmalade is"))["choices"][0]["text"]
    for private in ("Zanzibar", "PRIVATE", reply, TOKEN):
        assert private not in endpoint.worker.log
    assert not any(TOKEN in " ".join(process.cmdline()) for process in endpoint.worker.family())
    assert "RUNPOD_AI_API_KEY" not in endpoint.worker.fork_server().environ()


def test_a_job_that_is_only_being_uploaded_needs_no_slot(endpoint):
    waiting, may_end = [], threading.Event()

    async def slow_ends(request, handler):
        if "/job-done/" in request.path:
            waiting.append(request.path)
            await asyncio.to_thread(may_end.wait)
        return await handler(request)

    endpoint.interfere = slow_ends
    try:
        ids = [endpoint.submit(completion(max_tokens=1)) for _ in range(7)]
        wait_until(lambda: len(waiting) == 6)  # twice MAX_CONCURRENCY
        assert endpoint.status(ids[-1])["status"] == "IN_QUEUE"
    finally:
        endpoint.interfere = None
        may_end.set()
    assert [endpoint.wait(job_id)["status"] for job_id in ids] == ["COMPLETED"] * 7
