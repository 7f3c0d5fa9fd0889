"""Keeps requests and replies out of the warnings and errors of an engine that serves.

vLLM puts them into exceptions and into the arguments of its messages. So a message is kept only where it stands in
the source code at the place that it names. Frames, the types of exceptions and errors of the system are kept whole.
"""

import builtins
import functools
import linecache
import re
from collections import defaultdict
from pathlib import Path

from vllm_worker.engine.diagnosis import tracebacks

_RECORD = re.compile(r"[^\]]{0,100}?\b(?P<level>[A-Z]{4,8})\b\S* [^\]]{0,60}\[(?P<file>[\w/.]+):(?P<line>\d+)\]\S* ?")
_OF_A_PROCESS = re.compile(r"(\S{0,20}\([\w ]+ pid=\d+\)\S* )?")
_OF_XGRAMMAR = re.compile(r"\[[\d:]{8}\] \S+\.(cc|h):\d+: ")
_HEADINGS = "|".join(map(re.escape, [f"{tracebacks.BEGINNING}:", *tracebacks.NEXT_IN_THE_CHAIN]))
_OF_PYTHON = re.compile(rf"[ |+^~\d-]*[|+^~-]|[ |+]*((Exception Group )?({_HEADINGS}))?")
_BEFORE_THE_MESSAGE = re.compile(r"[ |]*([\w.]{0,80}(Error|Exception|Interrupt|Exit|Group)(: |$))?")
_OF_THE_SYSTEM = re.compile(r"CUDA (error|out of|driver)|NCCL |cuBLAS|cuDNN|Triton Error|\[enforce fail at alloc")
_SEE_NO_REQUEST = ("jit_monitor.py",)  # and at INFO, vLLM logs content only if the operator asks for it
_LINES_AROUND = 12
_SHORTEST_LATER_RUN = 3  # of words; after a value, fewer may be the value's own
_MAX_WORDS = 100
_HIDDEN = "…"

Place = tuple[str, int]  # a file, and a line in it


class Censor:
    def __init__(self, vllm_folder: Path | None) -> None:
        self._vllm_folder = vllm_folder
        self._frame: Place | None = None  # the latest
        self._is_in_bare_error = False  # uvicorn's and Python's own lines have no prefix
        self._has_hidden_a_line = False
        self._awaits_a_type = False  # frames have come, and their exception has not

    def safe(self, line: str) -> str | None:
        """Returns None for a line of which nothing is left, after another such line."""
        line = line.rstrip()
        record = _RECORD.match(line)
        if record:
            self._is_in_bare_error = False
            if record["level"] == "INFO" or Path(record["file"]).name in _SEE_NO_REQUEST:
                return line
            places = [(file, int(record["line"])) for file in self._files_by_name[Path(record["file"]).name]]
            return self._censored(record[0], line[record.end() :], places)

        prefix = _match(_OF_A_PROCESS, line)
        text = line.removeprefix(prefix)
        native = _OF_XGRAMMAR.match(text)
        self._is_in_bare_error = self._is_in_bare_error or bool(native) or tracebacks.BEGINNING in text
        if native:
            return prefix + native[0] + _HIDDEN
        return self._censored(prefix, text, []) if self._is_in_bare_error else line

    def _censored(self, prefix: str, text: str, places: list[Place]) -> str | None:
        frame = tracebacks.FRAME.fullmatch(text)
        if frame:
            self._frame = (frame["file"], int(frame["line"]))
            self._awaits_a_type = True
        if frame or _OF_PYTHON.fullmatch(text):
            return prefix + text

        lead = _match(_BEFORE_THE_MESSAGE, text)
        type_name = lead.strip(" |:")
        is_a_type = self._awaits_a_type or hasattr(builtins, type_name) or _OF_THE_SYSTEM.match(text, len(lead))
        if type_name and not is_a_type:  # a later line of a message only looks like one
            lead = ""
        self._awaits_a_type = self._awaits_a_type and not type_name
        message = text.removeprefix(lead)
        sources = [_source_at(*place) for place in (*places, self._frame) if place]
        kept = message if _OF_THE_SYSTEM.match(message) else _as_far_as_in(sources, message)

        had_hidden_a_line = self._has_hidden_a_line
        self._has_hidden_a_line = not (kept or lead.strip())
        if had_hidden_a_line and self._has_hidden_a_line:
            return None
        if message and not kept:
            return prefix + lead + _HIDDEN
        return prefix + lead + kept

    @functools.cached_property
    def _files_by_name(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file in self._vllm_folder.rglob("*.py") if self._vllm_folder else ():
            files[file.name].append(str(file))
        return files


def _match(pattern: re.Pattern[str], text: str) -> str:
    found = pattern.match(text)
    return found[0] if found else ""


@functools.lru_cache(maxsize=256)
def _source_at(file: str, line: int) -> str:
    """Joins the parts of a string that runs over several lines."""
    lines = (
        linecache.getlines(file)[max(0, line - _LINES_AROUND) : line + _LINES_AROUND] if file.endswith(".py") else []
    )
    source = "".join(lines)
    return " ".join((source + re.sub(r'"\s+f?"', "", source)).split())


def _as_far_as_in(sources: list[str], message: str) -> str:
    """Keeps each run of words that a source has. Returns an empty text if there is none."""
    all_words = message.split()
    words = all_words[:_MAX_WORDS]
    kept: list[str] = []
    start = 0
    while start < len(words):
        count = _run_length(sources, words[start:])
        if count == len(all_words):
            return message
        if count >= (_SHORTEST_LATER_RUN if start else 2):
            kept += words[start : start + count]
            start += count
            continue
        if kept[-1:] != [_HIDDEN]:
            kept.append(_HIDDEN)
        start += 1
    return "" if kept == [_HIDDEN] else " ".join(kept)


def _run_length(sources: list[str], words: list[str]) -> int:
    count = 0
    while count < len(words) and any(" ".join(words[: count + 1]) in source for source in sources):
        count += 1
    return count
