"""All that passes between the worker and the engine's processes."""

import json
from dataclasses import asdict, dataclass
from typing import get_args

PREFIX = "vllm_worker_"  # callers may not use it in `vllm_xargs`
RESUME_TOKEN_IDS = f"{PREFIX}resume_token_ids"  # in `extra_args`: the end of the prompt that is really the reply so far
MAX_PROMPTS_VARIABLE = "WORKER_MAX_PROMPTS"
MODEL_NAME_VARIABLE = "WORKER_MODEL_NAME"

# A stream's body is preceded by an envelope, a JSON object whose length is in this header.
ENVELOPE_HEADER = "x-envelope-bytes"
PACE_S = f"{PREFIX}pace_s"
MAY_JOIN = f"{PREFIX}may_join"  # its outputs, as no parser needs them one by one
TAPE = f"{PREFIX}tape"  # also the name of the events that bring new entries back
CANNOT_RESUME = f"{PREFIX}cannot_resume"
DIVERGED = f"{PREFIX}diverged"
PROMPT_TOKENS = "prompt_tokens"

NOTICE_HEADER = "x-notice"  # see child/notice.py


@dataclass(frozen=True)
class Imported:
    """The fork server has imported vLLM."""

    can_fork: bool


@dataclass(frozen=True)
class Forked:
    pid: int  # also the id of the engine's process group


@dataclass(frozen=True)
class Facts:
    """The engine is listening, and this is what vLLM settled on."""

    max_model_len: int
    max_num_seqs: int
    kv_tokens: int
    generates: bool
    tasks: tuple[str, ...] = ()
    kv_bytes: int = 0  # on each GPU


@dataclass(frozen=True)
class Pulse:
    """EngineCore's loop has turned."""


@dataclass(frozen=True)
class Ending:
    """These requests are about to reach their max_tokens."""

    numbers: tuple[int, ...]


@dataclass(frozen=True)
class CoreDied:
    codes: tuple[int, ...]


@dataclass(frozen=True)
class Exited:
    code: int


@dataclass(frozen=True)
class Gone:
    """No process of the engine is left."""


Message = Imported | Forked | Facts | Pulse | Ending | CoreDied | Exited | Gone
_BY_NAME = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, asdict(message)]).encode() + b"\n"


def decode(line: str) -> Message:
    name, fields = json.loads(line)
    message: Message = _BY_NAME[name](**{key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()})
    return message
