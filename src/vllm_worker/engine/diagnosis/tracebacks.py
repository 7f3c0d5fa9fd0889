"""Python's tracebacks as they stand in a log."""

import re
from typing import NotRequired, TypedDict

from vllm_worker.config.features import FEATURES

BEGINNING = "Traceback (most recent call last)"
NEXT_IN_THE_CHAIN = (
    "The above exception was the direct cause of the following exception:",
    "During handling of the above exception, another exception occurred:",
)
FRAME = re.compile(r'[ |]{0,80}File "(?P<file>[^"]+)", line (?P<line>\d+), in (?P<function>[\w<>.]+)')

_FILE_OF_A_FEATURE = re.compile(rf"vllm_worker/inside/(?:features/)?({'|'.join(FEATURES)})\.py$")
_PACKAGE_OF_A_FILE = re.compile(r"(?:-packages/|/(?=vllm_worker/inside/))(\w+)")
_CALL = re.compile(r"\b([a-z_]+)\(")


class Link(TypedDict):
    types: list[str]  # its class, and then its bases
    message: str
    literals: NotRequired[str]


class FatalException(TypedDict):
    """A fatal exception, as inside/features/__init__.py describes it."""

    chain: list[Link]  # it, and then its causes
    functions: list[str]
    files: NotRequired[list[str]]  # of those functions
    features: NotRequired[list[str]]  # those whose code it passed through, the innermost last
    package: NotRequired[str]  # whose code raised it


def read_traceback(lines: list[str], *, was_ready: bool) -> FatalException | None:
    """Reads a fatal record of vLLM's log, for an engine that does not report its exceptions itself."""
    chain: list[Link] = []
    frames: list[re.Match[str]] = []
    source: list[str] = []  # of the innermost frame
    state = "between"
    for line in lines:
        frame = FRAME.match(line)
        if state == "between" and line == f"{BEGINNING}:":
            state = "frames"
        elif state == "frames" and frame:
            frames.append(frame)
            source = []
        elif state == "frames" and line.startswith(" "):
            source.append(line)
        elif state == "frames":
            name, _, message = line.partition(": ")
            chain.insert(0, {"types": _types_of(name), "message": message, "literals": " ".join(source)})
            state = "message"
        elif state == "message" and line.startswith(NEXT_IN_THE_CHAIN):
            if was_ready:  # a request's words in the message can look like the rest of a chain
                break
            state = "between"
        elif state == "message":
            chain[0]["message"] += f"\n{line}"
    if not chain:
        return None
    features = [name for frame in frames for name in _FILE_OF_A_FEATURE.findall(frame["file"])]
    functions = [frame["function"] for frame in frames]
    error: FatalException = {"chain": chain, "functions": functions, "features": features}
    error["files"] = [frame["file"] for frame in frames]
    package = frames and _PACKAGE_OF_A_FILE.search(frames[-1]["file"])
    if package:
        error["package"] = package[1]
    return error


def _types_of(name: str) -> list[str]:
    """A log does not give the bases. torch's and Triton's own errors are RuntimeErrors."""
    module, _, kind = name.rpartition(".")
    return [kind, "RuntimeError"] if module.startswith(("torch", "triton")) else [kind]


def frames_of_the_last(lines: list[str]) -> tuple[str, ...]:
    """Returns each as a file and a function. It takes a traceback as people paste it: indented, or cut short."""
    traceback = "\n".join(lines).rpartition(BEGINNING)[2]
    found = list(FRAME.finditer(traceback))
    frames = [f"{frame['file']} {frame['function']}" for frame in found]
    if frames:  # in one that is cut short, the last line of source names the next frame
        last_call = _CALL.findall(traceback, found[-1].end())[:1]
        frames[-1] = " ".join([frames[-1], *last_call])
    return tuple(frames)
