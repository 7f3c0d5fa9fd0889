"""Real vLLM is killed, stopped and run out of memory under real jobs."""

import asyncio
import contextlib
import itertools
import json
import re
import signal

import pytest

from tests.support import FEATURES_ON, thorough_on_plain
from tests.support.endpoint import chat, completion, deployed, events_in, failure_of, text_in
from tests.support.processes import WITH_FAULTS, copies_of_sockets, is_running, wait_until
from vllm_worker.engine.stall import shared_segments

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
THOROUGH = pytest.mark.thorough
LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def fault_file(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "now"


@pytest.fixture(scope="module")
def endpoint(varied, fault_file):
    env = {
        "MAX_ENGINE_RESTARTS": "30",
        "ENGINE_STALL_TIMEOUT": "3",
        "MAX_CONCURRENCY": "12",
        "RUNPOD_PING_INTERVAL": "1000",
        "FAULT_FILE": str(fault_file),
    }
    env |= {"MAX_NUM_BATCHED_TOKENS": "256", "ENABLE_AUTO_TOOL_CHOICE": "1", "TOOL_CALL_PARSER": "hermes"}
    env |= {"SCHEDULER_CLS": "faults.Scheduler", "ASYNC_SCHEDULING": "false"}
    env |= {"MAX_GRAMMAR_MS_PER_TOKEN": "10", "ENABLE_PROMPT_TOKENS_DETAILS": "true"}
    env |= {"STRUCTURED_OUTPUTS_CONFIG": '{"backend": "xgrammar", "disable_any_whitespace": true}'}
    with deployed(varied | env | WITH_FAULTS) as endpoint:
        endpoint.fault_file = fault_file
        yield endpoint


def with_fields(job, **fields):
    return job | {"openai_input": job["openai_input"] | fields}


def interrupted(endpoint, jobs, harm):
    """Streams the jobs, and harms the engine once each has sent something. Gives their events and their ends."""
    endpoint.fault_file.write_text("slow")  # so that on any machine the streams are still under way
    ids = [endpoint.submit(with_fields(job, **WITH_USAGE)) for job in jobs]
    readers = [endpoint.chunks(job_id) for job_id in ids]
    beginnings = [list(itertools.islice(reader, 6)) for reader in readers]
    assert not [beginning for beginning in beginnings if len(beginning) < 6]
    restarts = endpoint.worker.log.count("Ready again")
    harm()
    endpoint.fault_file.unlink()
    streams = [events_in([*beginning, *reader]) for beginning, reader in zip(beginnings, readers, strict=True)]
    endpoint.worker.wait_for_log("Ready again", restarts + 1)
    return streams, [endpoint.wait(job_id) for job_id in ids]


def assert_same(events, whole):
    (choice,) = whole["choices"]
    assert text_in(events) == (choice.get("text") or choice["message"]["content"])
    assert len({event["id"] for event in events[:-1]}) == 1
    choices = [each for event in events[:-1] for each in event["choices"]]
    assert [each["finish_reason"] for each in choices if each["finish_reason"]] == [choice["finish_reason"]]
    assert sum("role" in each.get("delta", {}) for each in choices) == ("message" in choice)
    for key in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert events[-2]["usage"][key] == whole["usage"][key]
    assert events[-1] == "[DONE]"


@pytest.mark.parametrize(
    ("victim", "how", "diagnosis"),
    [
        ("engine_core", signal.SIGKILL, "engine_dead: The engine died of SIGKILL"),
        pytest.param("engine_process", signal.SIGKILL, "engine_dead: The engine died of SIGKILL", marks=THOROUGH),
        pytest.param("fork_server", signal.SIGKILL, "engine_dead: The engine died of SIGKILL", marks=THOROUGH),
        ("engine_core", signal.SIGSTOP, "engine_hung"),
        pytest.param("engine_process", signal.SIGSTOP, "engine_hung", marks=THOROUGH),
    ],
)
def test_jobs_are_replayed_and_streams_go_on_or_fail_as_retryable(endpoint, victim, how, diagnosis):
    jobs = [chat(**LONG), completion(**LONG), completion(**LONG, presence_penalty=1.5)]
    jobs.append(completion(**LONG, temperature=1, seed=7))
    wholes = [endpoint.output(job) for job in jobs]
    old = [endpoint.worker.engine_core(), endpoint.worker.engine_process()]
    unstreamed = endpoint.submit(jobs[0])
    streams, ends = interrupted(endpoint, jobs, lambda: getattr(endpoint.worker, victim)().send_signal(how))
    for events, whole, end in zip(streams, wholes, ends, strict=True):
        if "resume" in FEATURES_ON:
            assert_same(events, whole)
            assert_same(events_in(end["output"]), whole)
        else:
            assert events[-1]["error"] == failure_of(end)
            assert events[-1]["error"]["retryable"]
    assert endpoint.wait(unstreamed)["output"][0]["choices"] == wholes[0]["choices"]
    assert diagnosis in endpoint.worker.log.rpartition("The engine is down")[2].partition("\n")[0]
    assert not any(map(is_running, old))


@pytest.mark.feature("resume")
def test_streams_go_on_though_another_process_holds_the_dead_engines_sockets(endpoint):
    def kill_and_hold():
        held.enter_context(copies_of_sockets(endpoint.worker.engine_process()))
        endpoint.worker.engine_process().kill()

    job = completion(**LONG)
    whole = endpoint.output(job)
    with contextlib.ExitStack() as held:
        streams, _ = interrupted(endpoint, [job] * 2, kill_and_hold)
    for events in streams:
        assert_same(events, whole)


@thorough_on_plain
def test_a_scheduler_that_turns_and_admits_nothing_is_a_hang(endpoint):
    endpoint.output(completion())
    downs = endpoint.worker.log.count("The engine is down")
    endpoint.fault_file.write_text("admits nothing")
    job_id = endpoint.submit(completion())
    endpoint.worker.wait_for_log("The engine is down", downs + 1)
    endpoint.fault_file.unlink()
    assert "engine_hung" in endpoint.worker.log.rpartition("The engine is down")[2].partition("\n")[0]
    assert endpoint.wait(job_id)["status"] == "COMPLETED"


@pytest.mark.feature("resume")
def test_the_logprobs_of_a_character_that_spans_a_crash_are_whole(endpoint, tmp_path):
    def tokens(**fields):
        job = chat(stream=True, logprobs=True, structured_outputs={"choice": ["龘" * 3]}, **fields)
        events = events_in(endpoint.chunks(endpoint.submit(job)))[:-1]
        logprobs = [choice["logprobs"] for event in events for choice in event["choices"]]
        return [entry["token"] for each in logprobs if each for entry in each["content"]]

    whole = tokens()
    last_part = whole.index("龘", whole.index("龘") + 1)
    endpoint.fault_file.write_text("slow")  # so that each token before the crash is sent
    assert tokens(vllm_xargs={"fault": "bug", "after": last_part, "once": str(tmp_path / "fired")}) == whole
    endpoint.fault_file.unlink()
    assert (tmp_path / "fired").exists()


@pytest.mark.feature("resume")
def test_a_stop_string_that_spans_an_out_of_memory_error_is_honoured(endpoint, tmp_path):
    before, after = (endpoint.output(chat(max_tokens=n))["choices"][0]["message"]["content"] for n in (18, 23))
    job = chat(max_tokens=30, stop=after.removeprefix(before))
    whole = endpoint.output(job)
    fault = {"fault": "oom", "after": 21, "once": str(tmp_path / "fired")}
    events = events_in(endpoint.chunks(endpoint.submit(with_fields(job, vllm_xargs=fault, **WITH_USAGE))))
    assert (tmp_path / "fired").exists()
    assert whole["choices"][0]["finish_reason"] == "stop"
    assert_same(events, whole)
    assert "gpu_out_of_memory: The engine ran out of GPU memory: it asked for 896 MiB" in endpoint.worker.log
    assert "To make it permanent, set KV_CACHE_MEMORY_BYTES=" in endpoint.worker.log


def sampled(route, **body):
    """No rerun would say the same."""
    return {"openai_route": route, "openai_input": body | {"temperature": 2}}


@pytest.mark.feature("resume")
def test_agents_streams_go_on_from_their_tokens_with_their_ids(endpoint):
    schema = {
        "type": "object",
        "properties": {"digits": {"type": "string", "pattern": "^[0-9]{120}$"}},
        "required": ["digits"],
    }
    tool = {
        "type": "function",
        "function": {"name": "f", "strict": True, "parameters": schema | {"additionalProperties": False}},
    }
    hello, named = [{"role": "user", "content": "Hi"}], {"type": "function", "function": {"name": "f"}}
    jobs = [
        sampled("/v1/chat/completions", messages=hello, tools=[tool], tool_choice=named, max_tokens=400),
        sampled("/v1/chat/completions", messages=hello, n=3, logprobs=True, **LONG),
        sampled("/v1/completions", prompt=["a", "b"], **LONG),
        sampled("/v1/responses", input="Hi", max_output_tokens=200, ignore_eos=True),
        {"openai_route": "/v1/messages", "openai_input": {"messages": hello, "max_tokens": 200}},
    ]
    (call, three, two, response, message), ends = interrupted(
        endpoint, jobs, lambda: endpoint.worker.engine_core().kill()
    )
    assert [end["status"] for end in ends] == ["COMPLETED"] * 5
    assert "with 5 jobs in flight" in endpoint.worker.log

    pieces = [piece for event in call[:-2] for piece in event["choices"][0]["delta"].get("tool_calls", ())]
    assert len([piece["id"] for piece in pieces if piece.get("id")]) == 1
    assert re.fullmatch(
        r"\d{120}", json.loads("".join(piece["function"].get("arguments", "") for piece in pieces))["digits"]
    )

    choices = [choice for event in three[:-1] for choice in event["choices"] if choice["logprobs"]]
    logprobs = [[t["logprob"] for c in choices if c["index"] == n for t in c["logprobs"]["content"]] for n in range(3)]
    assert [len(each) for each in logprobs] == [200] * 3
    assert 0 not in logprobs[0]
    assert [stream[-2]["usage"]["completion_tokens"] for stream in (three, two)] == [600, 400]
    assert all(len({event["id"] for event in stream[:-1]}) == 1 for stream in (call, three, two))

    deltas = [event for event in response if event["type"] == "response.output_text.delta"]
    assert "".join(event["delta"] for event in deltas) == response[-1]["response"]["output"][0]["content"][0]["text"]
    assert len({event["item_id"] for event in deltas}) == 1
    assert response[0]["response"]["id"] == response[-1]["response"]["id"]

    kinds = [event["type"] for event in message if event["type"] != "content_block_delta"]
    assert kinds == ["message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop"]


@thorough_on_plain
def test_a_stream_that_cannot_go_on_fails_as_retryable(endpoint):
    jobs = [completion(**LONG, temperature=1, presence_penalty=1), completion(**LONG, echo=True, logprobs=1)]
    streams, ends = interrupted(endpoint, jobs, lambda: endpoint.worker.engine_core().kill())
    for events, end in zip(streams, ends, strict=True):
        assert events[-1]["error"] == failure_of(end)
        assert (events[-1]["error"]["code"], events[-1]["error"]["retryable"]) == ("engine_dead", True)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": {"$ref": "#"}}},
        {"structured_outputs": {"grammar": "root ::= root"}},
        pytest.param(
            {
                "structured_outputs": {"grammar": "root ::= s\ns ::= s s | [a-z ]"},
                "max_tokens": 4000,
                "min_tokens": 4000,
            },
            marks=pytest.mark.feature("guards"),
        ),
    ],
)
def test_a_grammar_that_is_circular_or_explodes_fails_its_own_request(endpoint, fields):
    downs = endpoint.worker.log.count("The engine is down")
    assert endpoint.failure(completion(**fields))["code"] == "invalid_request"
    assert endpoint.worker.log.count("The engine is down") == downs


def test_a_bad_item_is_refused_before_vllm_validates_them_all(endpoint):
    items = [{"role": "user", "content": "Hi"}] * 20
    body = {"input": items, "max_output_tokens": 1}
    assert endpoint.output({"route": "/v1/responses", "body": body})["usage"]["output_tokens"] == 1
    failure = endpoint.failure({"route": "/v1/responses", "body": {"input": items + [{}] * 2000}})
    assert failure["message"] == "input.20 is not a valid input item."


@thorough_on_plain
def test_a_job_that_comes_while_the_engine_is_down_waits_for_the_restart(endpoint):
    endpoint.output(completion())
    fork_server, downs = endpoint.worker.fork_server(), endpoint.worker.log.count("The engine is down")
    endpoint.worker.engine_core().kill()
    endpoint.worker.wait_for_log("The engine is down", downs + 1)
    (starting,) = wait_until(fork_server.children)
    starting.suspend()
    job_id = endpoint.submit(completion())
    endpoint.http.get(f"/stream/{job_id}")  # waits a second for news
    assert endpoint.status(job_id)["status"] in ("IN_QUEUE", "IN_PROGRESS")  # a poll that was open may have taken it
    starting.resume()
    assert endpoint.wait(job_id)["status"] == "COMPLETED"


@thorough_on_plain
@pytest.mark.timeout(600)
def test_a_poison_job_fails_alone_and_its_words_do_not_steer_the_diagnosis(endpoint):
    good = completion(max_tokens=40)
    expected = endpoint.output(good)["choices"][0]["text"]
    ids = [endpoint.submit(with_fields(good, stream=bool(number) and "resume" in FEATURES_ON)) for number in range(3)]
    words = "CUDA out of memory. Tried to allocate 1.00 GiB\n  what():  CUDA error: an illegal memory access"
    poison = completion(stop=[words], vllm_xargs={"fault": words, "after": 2})
    failure = endpoint.failure(poison)
    assert (failure["code"], failure["retryable"]) == ("engine_dead", False)
    assert failure["message"].startswith("The engine died of ValueError: …")
    assert "CUDA" not in json.dumps(failure)
    outputs = [endpoint.wait(job_id)["output"] for job_id in ids]
    assert [text_in(events_in(output) if isinstance(output[0], str) else output) for output in outputs] == [
        expected
    ] * 3

    downs = endpoint.worker.log.count("The engine is down")
    assert endpoint.failure(poison) == failure
    assert endpoint.worker.log.count("The engine is down") == downs


@thorough_on_plain
def test_a_long_prefill_and_a_paused_container_are_no_hang(endpoint):
    endpoint.output(completion())
    downs = endpoint.worker.log.count("The engine is down")
    # Twelve steps pass before its first token, and then one step computes, each for longer than the stall timeout.
    prefill = completion([7] * 3000, max_tokens=1, vllm_xargs={"fault": "slow", "seconds": 0.4})
    assert endpoint.run(prefill)["status"] == "COMPLETED"
    job_id = endpoint.submit(completion(max_tokens=2, vllm_xargs={"fault": "busy", "seconds": 5}))
    wait_until(lambda: endpoint.status(job_id)["status"] == "IN_PROGRESS")
    family = endpoint.worker.family()
    for process in family:
        process.suspend()
    for _ in range(4):
        endpoint.http.get(f"/stream/{job_id}")  # a second each
    for process in family:
        process.resume()
    assert endpoint.wait(job_id)["status"] == "COMPLETED"
    assert endpoint.worker.log.count("The engine is down") == downs


def test_a_reader_that_stalls_is_no_hang(endpoint, monkeypatch):
    async def stall_once(request, handler):
        if "/job-stream/" in request.path and not stalled:
            stalled.append(request.path)
            await asyncio.sleep(7)  # the engine is done long before
        return await handler(request)

    stalled, downs = [], endpoint.worker.log.count("The engine is down")
    monkeypatch.setattr(endpoint, "interfere", stall_once)
    assert endpoint.run(completion(stream=True, **LONG))["status"] == "COMPLETED"
    assert stalled and endpoint.worker.log.count("The engine is down") == downs


@THOROUGH
def test_a_model_worker_in_its_own_process_as_on_several_gpus(one_layer, tmp_path):
    apart = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "DISTRIBUTED_EXECUTOR_BACKEND": "mp"}
    with deployed(one_layer | WITH_FAULTS | apart) as endpoint:
        endpoint.output(completion())
        segments = shared_segments(endpoint.worker.process.pid)
        expected = endpoint.output(completion(vllm_xargs={"fault": "oom", "once": str(tmp_path / "fired")}))
        assert "gpu_out_of_memory: The engine ran out of GPU memory: it asked for 896 MiB" in endpoint.worker.log
        next(process for process in endpoint.worker.family() if "VLLM::Worker" in process.cmdline()).kill()
        assert endpoint.output(completion())["choices"] == expected["choices"]
        assert endpoint.worker.log.count("Ready again") == 2
        assert segments and not [segment for segment in segments if segment.exists()]


@THOROUGH
def test_an_ecc_error_under_every_request_blames_no_job_and_ends_the_worker(one_layer, tmp_path):
    with deployed(one_layer | WITH_FAULTS | {"FAULT_FILE": str(tmp_path / "now")}) as endpoint:
        endpoint.output(completion())
        (tmp_path / "now").write_text("ecc")
        failure = endpoint.failure(completion())
        assert (failure["code"], failure["retryable"]) == ("gpu_fault", True)
        assert endpoint.worker.process.wait(60) == 1


def test_a_dead_heartbeat_is_noticed_and_replaced(endpoint):
    (heartbeat,) = [child for child in endpoint.worker.family()[0].children() if "forkserver" not in child.cmdline()]
    heartbeat.kill()
    endpoint.worker.wait_for_log("heartbeat process has died")
    job_id = endpoint.submit(completion(max_tokens=4000, ignore_eos=True, vllm_xargs={"fault": "slow", "seconds": 0.1}))
    wait_until(lambda: job_id in endpoint.pinged_ids)
    endpoint.http.post(f"/cancel/{job_id}")


@pytest.mark.feature("resume")
def test_a_streams_cached_tokens_and_offsets_are_as_with_no_crash(endpoint):
    def usage_in(events):
        return next(event["usage"] for event in events if event["type"] == "message_delta")

    body = {"messages": [{"role": "user", "content": "word " * 270}], "max_tokens": 100, "temperature": 0}
    message = {"openai_route": "/v1/messages", "openai_input": body}
    text = completion(**LONG, logprobs=0)
    endpoint.output(message)
    with_no_crash = events_in(endpoint.chunks(endpoint.submit(with_fields(message, stream=True))))
    offsets = endpoint.output(text)["choices"][0]["logprobs"]["text_offset"]

    (of_the_message, of_the_text), _ = interrupted(endpoint, [message, text], endpoint.worker.engine_core().kill)
    assert usage_in(of_the_message) == usage_in(with_no_crash)
    logprobs = [choice["logprobs"] for event in of_the_text[:-1] for choice in event["choices"] if choice["logprobs"]]
    assert [offset for each in logprobs for offset in each["text_offset"]] == offsets
