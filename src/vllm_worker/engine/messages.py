"""What the engine's processes tell the worker, one JSON line each. Both sides import this, so it stays light."""

import json
from dataclasses import asdict, dataclass
from typing import get_args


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
