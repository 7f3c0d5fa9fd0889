import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.endpoint import chat, events_in, text_in
from vllm_worker.config.settings import Settings
from vllm_worker.failures import Failure
from vllm_worker.jobs import replies, routes
from vllm_worker.jobs.calls import read_job
from vllm_worker.jobs.continuation import Continuation, DivergedError
from vllm_worker.jobs.merging import merged
from vllm_worker.jobs.output import MAX_CHUNK_BYTES, JobOutput
from vllm_worker.jobs.sse import Event, Parser


def delta(index=0, reply_id="first", token_ids=None, finish_reason=None, **fields):
    choice = {"index": index, "delta": fields, "token_ids": token_ids, "finish_reason": finish_reason}
    return Event({"id": reply_id, "choices": [choice]})


def cut(sequence, places):
    bounds = [0, *sorted(place % (len(sequence) + 1) for place in places), len(sequence)]
    return [sequence[start:end] for start, end in itertools.pairwise(bounds)]


PLACES = st.lists(st.integers(0, 1000), max_size=8)


@given(st.lists(st.tuples(st.text(), st.sampled_from([None, "ping"]))), PLACES, st.sampled_from([b"\n", b"\r\n"]))
def test_fuzz_events_survive_any_split(pieces, places, newline):
    events = [*(Event({"text": text}, name) for text, name in pieces), Event(None)]
    wire, parser = b": comment\n\n".join(event.encode() for event in events).replace(b"\n", newline), Parser()
    assert [event for chunk in cut(wire, places) for event in parser.feed(chunk)] == events


@given(st.lists(st.sampled_from([b"data:", b"event:", b"\n", b"\n\n", b"{}", b"[1]", b"\xff"]) | st.binary(max_size=3)))
def test_fuzz_other_bytes_give_events_or_a_value_error(fragments):
    try:
        events = Parser().feed(b"".join(fragments))
    except ValueError:
        return
    assert all(event.data is None or isinstance(event.data, dict) for event in events)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["content", "reasoning", "role"]), st.text(max_size=3))))
def test_fuzz_merging_keeps_each_choices_text_in_order(pieces):
    def read(events, index):
        deltas = [event.choices[0]["delta"] for event in events if event.choices[0]["index"] == index]
        return [(key, character) for each in deltas for key, text in each.items() for character in text]

    def make():
        return [delta(index, **{key: text}) for index, key, text in pieces]

    assert all(read(merged(make()), index) == read(make(), index) for index in range(3))


def call(arguments, index=0, **opening):
    return delta(tool_calls=[{"index": index, "function": {"arguments": arguments}} | opening])


def test_text_is_joined_and_so_are_the_arguments_of_one_call():
    events = [
        delta(content="a"),
        delta(content="b"),
        call("", id="x"),
        call("{"),
        call("}"),
        call("[", 1),
        call("]", 1),
    ]
    assert merged(events) == [delta(content="ab"), call("", id="x"), call("{}"), call("[]", 1)]


@pytest.mark.parametrize(
    "event_of",
    [
        lambda text: {"type": "response.function_call_arguments.delta", "item_id": "a", "delta": text},
        lambda text: {
            "type": "content_block_delta",
            "index": 1,
            "delta": {"type": "input_json_delta", "partial_json": text},
        },
    ],
)
def test_arguments_are_joined_in_the_other_apis(event_of):
    assert merged([Event(event_of("{")), Event(event_of("}"))]) == [Event(event_of("{}"))]


def test_a_backlog_is_split_into_chunks_that_runpod_takes():
    output = JobOutput(read_job(chat(stream=True)), Settings())
    text = '"\\\n\U0001f642' * 10_000
    bodies = output.chunks([*(delta(content=text) for _ in range(30)), Event(None)])
    assert len(bodies) > 1
    assert max(map(len, bodies)) <= MAX_CHUNK_BYTES
    assert text_in(events_in(json.loads(body)["output"] for body in bodies)) == text * 30
    assert text_in(events_in(json.loads(output.result(None))["output"])) == text * 30


def test_an_event_that_runpod_cannot_take_is_too_large():
    with pytest.raises(Failure, match="result_too_large"):
        JobOutput(read_job(chat(stream=True)), Settings()).chunks([delta(content="x" * MAX_CHUNK_BYTES)])


@pytest.mark.parametrize(("text", "has_its_text"), [("x", True), ('"' * 300, False), ("x" * 1000, False)])
@pytest.mark.parametrize("job_input", [chat(stream=True), {"messages": [], "stream": True}])
def test_a_stream_that_was_delivered_gets_a_shorter_copy_that_says_so(job_input, text, has_its_text):
    output = JobOutput(read_job(job_input), Settings(max_result_bytes=50_000))
    for _ in range(100):
        event = delta(content=text)
        event.choices[0]["logprobs"] = {"content": ["y" * 1000]}
        assert b"y" * 1000 in output.chunks([event])[0]
    output.chunks(
        [delta(finish_reason="stop"), Event({"choices": [], "usage": {"completion_tokens": 100}}), Event(None)]
    )
    result = output.result(None).decode()
    assert (len(result) < 50_000, "The stream has" in result, "completion_tokens" in result) == (True, True, True)
    assert (text * 100 in result) == has_its_text


def tool_stream(life, count):
    """What vLLM's app makes of the same tape in each life: the same but for its ids."""
    call = {"index": 0, "id": f"call-{life}", "function": {"name": "f"}}
    events = [delta(0, f"id-{life}", role="assistant"), delta(0, f"id-{life}", tool_calls=[call])]
    events += [delta(n % 2, f"id-{life}", content=f"{n} ") for n in range(count)]
    return [*events, Event({"type": "done", "response": {"output": [{"call_id": f"call-{life}"}]}}), Event(None)]


@given(st.integers(0, 9), st.lists(st.tuples(st.integers(1, 12), PLACES), max_size=3))
def test_fuzz_a_stream_goes_on_with_nothing_repeated_or_missing_and_its_ids_unchanged(count, deaths):
    continuation, received = Continuation(routes.CHAT, {}, paced=False), []
    for life, (events_before_death, places) in enumerate([*deaths, (None, [])]):
        continuation.rewind()
        events = tool_stream(life, count)
        for batch in cut(events if events_before_death is None else events[:-1][: events_before_death + 1], places):
            received += continuation.only_new(batch)
    assert received == tool_stream(0, count)


@pytest.mark.parametrize("again", [delta(content="Goodbye"), delta(content="Hello", finish_reason="stop"), Event(None)])
def test_a_second_run_that_says_something_else_is_noticed(again):
    continuation = Continuation(routes.CHAT, {"seed": 1}, paced=False)
    continuation.only_new([delta(content="Hello")])
    continuation.rewind()
    with pytest.raises(DivergedError):
        continuation.only_new([again])


@pytest.mark.parametrize(
    ("route", "body", "possible"),
    [
        (routes.CHAT, {"n": 2, "logprobs": True, "response_format": {"type": "json_object"}}, True),
        (routes.RESPONSES, {}, True),
        (routes.RESPONSES, {"include": ["message.output_text.logprobs"]}, False),
        (routes.COMPLETIONS, {"echo": True, "logprobs": 0}, False),
    ],
)
def test_which_streams_can_go_on(route, body, possible):
    continuation = Continuation(route, body, paced=False)
    assert continuation.is_possible  # nothing has been sent yet
    continuation.only_new([delta(content="Hi")])
    assert continuation.is_possible == possible


@pytest.mark.parametrize(
    "event",
    [
        Event({"error": {"message": "Traceback (most recent call last): secret", "code": 500}}),
        Event({"type": "error", "error": {"type": "internal_error"}}, "error"),
        Event({"type": "response.failed", "response": {"error": None}}),
        delta(finish_reason="abort"),
    ],
)
def test_an_error_inside_a_stream_is_never_a_success(event):
    failure = replies.error_of_event(event).failure
    assert failure.retryable
    assert "secret" not in failure.to_json()


def test_a_model_without_a_chat_template_names_the_variable():
    content = b'{"error": {"message": "As of transformers v4.44, default chat template is no longer allowed"}}'
    assert "CUSTOM_CHAT_TEMPLATE" in replies.error_of_response(routes.CHAT, 400, content).fix
