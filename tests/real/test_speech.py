"""Whisper on real vLLM. espeak-ng speaks."""

import base64
import re
import struct
import subprocess
from functools import partial

import openai
import pytest
from aiohttp import web

from tests.support.endpoint import deployed, in_thread, over_http, serving
from tests.support.manual import guide, run_example
from tests.support.processes import cli

MODEL = "openai/whisper-tiny"
ENV = {"MODEL_NAME": MODEL, "VLLM_MAX_AUDIO_DECODE_DURATION_S": "10"}


def speak(path, text):
    subprocess.run(["espeak-ng", "-s", "140", "-w", path, text], check=True)
    return path


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return speak(tmp_path_factory.mktemp("speech") / "speech.wav", "The weather is very nice today.")


@pytest.fixture(scope="module")
def endpoint():
    with deployed(ENV | {"ALLOW_PRIVATE_MEDIA_URLS": "true"}) as endpoint:
        yield endpoint


def job(file):
    return {"route": "/v1/audio/transcriptions", "body": {"file": file, "language": "en"}}


def inline(path):
    return f"data:audio/wav;base64,{base64.b64encode(path.read_bytes()).decode()}"


def test_the_guide_and_smoke(endpoint, speech):
    for text in guide("speech"):
        assert "nice today" in run_example(text, endpoint.url, cwd=speech.parent)
    assert cli("smoke", endpoint.url).returncode == 0


def test_a_file_by_its_url_and_through_a_restart(endpoint, speech):
    async def serve(request):
        return web.Response(body=speech.read_bytes(), content_type="audio/wav")

    endpoint.output({"route": "/health"})
    endpoint.worker.engine_core().kill()
    with in_thread(serving(serve)) as url:
        assert "nice today" in endpoint.output(job(url))["text"]


def test_what_is_no_audio_or_too_long_is_refused(endpoint, speech, tmp_path):
    for file in (None, str(speech), "data:audio/wav;base64,a", "data:audio/wav;base64,AAAA"):
        assert endpoint.failure(job(file))["code"] == "invalid_request"
    too_long = endpoint.failure(job(inline(speak(tmp_path / "long.wav", "One more sentence. " * 12))))
    assert "VLLM_MAX_AUDIO_DECODE_DURATION_S" in too_long["message"]


def assert_every_format(client, speech):
    transcribe = partial(client.audio.transcriptions.create, model=MODEL, file=speech, language="en")
    timed = transcribe(response_format="verbose_json", timestamp_granularities=["segment", "word"])
    assert "nice today" in timed.segments[0].text
    assert "no words" in timed.warnings[0]
    assert transcribe(response_format="text") == f"{timed.text.strip()}\n"
    cue = r"00:00:00{0}000 --> 00:00:0\d{0}\d{{3}}\n.*nice today.\n\n"
    assert re.fullmatch(f"1\n{cue.format(',')}", transcribe(response_format="srt"))
    assert re.fullmatch(f"WEBVTT\n\n{cue.format('[.]')}", transcribe(response_format="vtt"))


def test_every_format_through_the_queue(endpoint, speech):
    assert_every_format(endpoint.openai, speech)


@pytest.mark.thorough
def test_openais_client_over_http(speech):
    with over_http(ENV) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        assert_every_format(client, speech)
        events = client.audio.transcriptions.create(model=MODEL, file=speech, language="en", stream=True)
        assert "nice today" in "".join(choice["delta"]["content"] for event in events for choice in event.choices)
        assert "nice today" in client.audio.translations.create(model=MODEL, file=speech, response_format="text")
        with pytest.raises(openai.BadRequestError, match="private"):
            client.post("/audio/transcriptions", cast_to=object, body={"file": url})
        assert cli("smoke", url).returncode == 0


def test_text_is_an_object_for_a_route_job(endpoint, speech):
    as_text = job(inline(speech))
    as_text["body"]["response_format"] = "text"
    assert "nice today" in endpoint.output(as_text)["text"]


@pytest.mark.feature("guards")
@pytest.mark.parametrize("value", [float("nan"), 3e38])
def test_audio_that_is_not_finite_is_refused(endpoint, tmp_path, value):
    samples = struct.pack("<f", value) * 16_000
    header = struct.pack(
        "<4sI4s4sIHHIIHH", b"RIFF", 36 + len(samples), b"WAVE", b"fmt ", 16, 3, 1, 16_000, 64_000, 4, 32
    )
    (tmp_path / "a.wav").write_bytes(header + struct.pack("<4sI", b"data", len(samples)) + samples)
    assert "NaN" in endpoint.failure(job(inline(tmp_path / "a.wav")))["message"]
