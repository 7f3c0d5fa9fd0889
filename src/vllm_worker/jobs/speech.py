"""The formats of a transcript that OpenAI's clients know and vLLM does not make."""

from typing import Any

from vllm_worker.jobs.calls import Body

NO_WORD_TIMES = "vLLM gives the times of segments only, so there are no words."
_SUBTITLES = ("srt", "vtt")


def for_vllm(body: Body) -> Body:
    return body | {"response_format": "verbose_json"} if body.get("response_format") in _SUBTITLES else body


def lacks_word_times(asked: Body, reply: Body) -> bool:
    return "word" in str(asked.get("timestamp_granularities")) and not reply.get("words")


def in_format(asked: Body, reply: Body) -> Any:
    match asked.get("response_format"):
        case "text":
            return reply["text"].strip() + "\n"
        case "srt":
            cues = [f"{number}\n{_cue(segment, ',')}" for number, segment in enumerate(reply["segments"] or (), 1)]
            return "".join(cues)
        case "vtt":
            return "".join(["WEBVTT\n\n", *(_cue(segment, ".") for segment in reply["segments"] or ())])
    return reply


def _cue(segment: Body, decimal_mark: str) -> str:
    text = " ".join(segment["text"].replace("-->", "->").split())  # an arrow or an empty line would begin a new cue
    return f"{_time(segment['start'], decimal_mark)} --> {_time(segment['end'], decimal_mark)}\n{text}\n\n"


def _time(time_s: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(1000 * time_s), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
