"""What the log says of a refusal."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_worker.failures import quoted
from vllm_worker.hiding import without_values

# An agent's prompt has every common word, and many phrases of error messages.
PROMPT = "If a file does not exist, the tool is required to say so. The model should set auto: the next field. Zanzibar"
REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": PROMPT}], "tool_choice": "auto", "stop": ["."]}


@pytest.mark.parametrize(
    "sentence",
    [
        '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set',
        "messages: Field required",
        "temperature must be non-negative, got -1.0.",
        "When using `tool_choice`, `tools` must be set.",
        "Stream options can only be defined when `stream` is on; see `stream_options`.",
        "encoding_format: Input should be 'float', 'base64' or 'bytes_only'; n: Input should be a valid integer",
        "This model's maximum context length is 512 tokens. However, you requested 900 (parameter=input_tokens).",
        "previous_response_id cannot be used: the next request may reach another worker, so workers keep no responses.",
    ],
)
def test_a_fixed_sentence_stays_whole(sentence):
    assert without_values(sentence, REQUEST) == sentence


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("The model `gpt-4o` does not exist.", "The model … does not exist."),
        ("Unknown word 'Zanzibar', so it is refused.", "Unknown word …, so it is refused."),
        ("Token ids [7, [8], 9] are out of range.", "Token ids … are out of range."),
        ("The template raised: next field. Zanzibar", "The template raised: …"),
        ("The template raised {'a': 'Zanz", "The template raised …"),
    ],
)
def test_the_callers_value_goes_and_the_rest_stays(message, logged):
    assert without_values(message, REQUEST) == logged


PIECES = st.lists(st.sampled_from(["Zanzibar", " ", "'", '"', "`", "\n", "\\", "]", "}", ": ", "; ", "é", "got "]))
WAYS = [str, repr, json.dumps, quoted, "`{}`".format, "'{}'".format, lambda text: str([text]), lambda text: text[:30]]


@given(PIECES, st.sampled_from(WAYS), st.sampled_from([1, 1, 1, 10_000]))
def test_fuzz_no_value_gets_through_however_it_is_written(pieces, write, messages):
    value = "".join([*pieces, "Zanzibar"])
    request = {"messages": [{"content": value}] * messages}
    assert "Zanzibar" not in without_values(f"It cannot be used: {write(value)}. Try again.", request)
