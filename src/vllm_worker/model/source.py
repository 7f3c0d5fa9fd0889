"""A repository's files, wherever they are."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vllm_worker.failures import Failure, quoted

_MAX_JSON_BYTES = 64 * 2**20


class Source(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def files(self) -> frozenset[str]: ...

    def size_bytes(self, name: str) -> int: ...

    def read(self, name: str, start: int, length: int) -> bytes:
        """At most `length` bytes."""


@dataclass(frozen=True)
class Folder:
    path: Path
    label: str
    files: frozenset[str]

    @classmethod
    def scan(cls, path: Path, label: str) -> "Folder":
        # Two levels hold all that vLLM reads. isfile() leaves out links whose blob is gone.
        found = (file for pattern in ("*", "*/*") for file in path.glob(pattern) if os.path.isfile(file))  # noqa: PTH113
        return cls(path, label, frozenset(file.relative_to(path).as_posix() for file in found))

    def size_bytes(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                file.seek(start)
                return file.read(length)
        except OSError as error:
            raise damaged(self, name, f"cannot be read ({error.strerror})") from error


def read_json(source: Source, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    if name not in source.files:
        return {}
    try:
        content = json.loads(source.read(name, 0, _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise damaged(source, name, "is not valid JSON") from error
    if not isinstance(content, dict):
        raise damaged(source, name, "is not a JSON object")
    return content


def damaged(source: Source, name: str, what: str) -> Failure:
    return Failure(
        "unsupported_model",
        f"{quoted(name)} of {source.label} {what}.",
        "Replace or delete the damaged copy, or set MODEL_NAME to another checkpoint.",
    )
