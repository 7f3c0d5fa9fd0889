"""All that passes between the worker and the engine's processes. Both sides import it, so it stays light.

The worker describes an engine in a `Spec`. The engine's processes answer with messages, one JSON line each, in a named
pipe. Requests are ordinary HTTP, with a header more for each feature that has been reported to be on.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

# Variables, as they also reach the processes that vLLM spawns.
PIPE_VARIABLE = "WORKER_MESSAGES_PIPE"
FEATURES_VARIABLE = "WORKER_FEATURES"  # those that are on
REHEARSAL_VARIABLE = "WORKER_IS_A_REHEARSAL"
KERNELS_VARIABLE = "WORKER_KERNELS_FOR"  # a KernelOrder, as JSON
MAX_PROMPTS_VARIABLE = "WORKER_MAX_PROMPTS"
GRAMMAR_MS_VARIABLE = "WORKER_GRAMMAR_MS_PER_TOKEN"
MODEL_NAME_VARIABLE = "WORKER_MODEL_NAME"
BREAKABLE_GRAPHS_VARIABLE = "VLLM_USE_BREAKABLE_CUDAGRAPH"  # vLLM's own: graphs around attention, with no compiler

OWN_HEADER = "x-workers-own"  # such a request passes by the operator's middleware

# The feature `pacing`. Each header gives the least seconds between two sends.
JOIN_HEADER = "x-join-outputs"
BATCH_HEADER = "x-batch-events"  # for a stream whose outputs must reach a parser one by one

# The feature `resume`. The request's body is preceded by an envelope, a JSON object whose length is in this header.
ENVELOPE_HEADER = "x-envelope-bytes"
PREFIX = "vllm_worker_"  # callers may not use it in `vllm_xargs`
TAPE = f"{PREFIX}tape"  # a key of the envelope, and the name of the events that bring new entries back
CANNOT_RESUME = f"{PREFIX}cannot_resume"
DIVERGED = f"{PREFIX}diverged"
PROMPT_TOKENS = "prompt_tokens"
RESUME_TOKEN_IDS = f"{PREFIX}resume_token_ids"  # in `extra_args`: the end of the prompt that is really the reply so far

# The feature `usage`. A request with a number in this header is reported on under that number.
USAGE_HEADER = "x-usage-number"

HEADERS = (OWN_HEADER, JOIN_HEADER, BATCH_HEADER, ENVELOPE_HEADER, USAGE_HEADER)  # no caller may send them

# vLLM logs an exception with these words only when the engine is going down.
FATAL_MESSAGES = (
    "EngineCore encountered a fatal",
    "EngineCore failed to start",
    "WorkerProc ",
    "AsyncLLM output_handler",
)
# But a model worker says the same when one of these calls fails, which a running engine survives.
SURVIVED_CALLS = frozenset(("add_lora", "remove_lora", "pin_lora"))


@dataclass(frozen=True)
class KernelOrder:
    """Asks for a model's Triton kernels on one kind of card. The kernels that need a size of 0 are left out."""

    architecture: int  # the card's, such as 89
    model_type: str = ""
    vocabulary: int = 0
    key_heads: int = 0  # of linear attention, on one card
    value_heads: int = 0


@dataclass(frozen=True)
class Spec:
    """One engine to start."""

    arguments: list[str]  # as for vllm serve
    env: dict[str, str]
    features: list[str]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Spec":
        return cls(**json.loads(path.read_text()))


@dataclass(frozen=True)
class Imported:
    """vLLM is imported, by the fork server or by a spawned engine."""


@dataclass(frozen=True)
class Forked:
    pid: int  # also the id of the engine's process group


@dataclass(frozen=True)
class SteppedAside:
    feature: str
    reason: str


@dataclass(frozen=True)
class Facts:
    """The engine is listening, and this is what vLLM settled on."""

    max_model_len: int
    max_num_seqs: int
    kv_tokens: int
    generates: bool
    tasks: tuple[str, ...] = ()
    kv_bytes: int = 0  # on each GPU, or 0 if that is not known
    features: tuple[str, ...] = ()
    vocabulary: int = 0
    embedding_size: int = 0
    breakable_graph_tokens: int = 0  # of the largest step that has such a graph, or 0 if none has


@dataclass(frozen=True)
class Used:
    """The tokens of one request so far."""

    number: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Raised:
    """An exception has ended one of the engine's processes, or is about to."""

    error: dict[str, Any]  # as diagnosis.tracebacks.FatalException describes it


@dataclass(frozen=True)
class CoreDied:
    codes: tuple[int, ...]  # the exit codes of the engine process's children


@dataclass(frozen=True)
class Exited:
    code: int


@dataclass(frozen=True)
class Gone:
    """No process of the engine is left."""


Message = Imported | Forked | SteppedAside | Facts | Used | Raised | CoreDied | Exited | Gone
_BY_NAME = {kind.__name__: kind for kind in get_args(Message)}


def send(message: Message) -> None:
    """Any process of the engine may call it."""
    import fcntl  # Windows, where `fit` imports this file, has none

    line = json.dumps([type(message).__name__, asdict(message)])
    with Path(os.environ[PIPE_VARIABLE]).open("w") as pipe:
        fcntl.flock(pipe, fcntl.LOCK_EX)  # a long line is not written in one piece
        pipe.write(f"\n{line}\n")  # the first line break ends what a killed process has left


def decode(line: str) -> Message | None:
    try:
        name, fields = json.loads(line)
    except ValueError:
        return None
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    message: Message = _BY_NAME[name](**values)
    return message


def is_portable(entry: str) -> bool:
    """Says whether an entry of vLLM's model-registry cache that was made with no GPU holds where there is one."""
    return not entry.startswith("vllm-models-")  # there, each platform has classes of its own
