"""A repository's files, wherever they are."""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vllm_worker.failures import Code, Failure, quoted

MAX_JSON_BYTES = 64 * 2**20
_DEEPEST_LEVEL = 6
_POINTER = b"version https://git-lfs"
_MAX_POINTER_BYTES = 1024


class Source(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def files(self) -> frozenset[str]: ...

    def size_bytes(self, name: str) -> int: ...

    def read(self, name: str, start: int, length: int) -> bytes:
        """Returns at most `length` bytes."""


@dataclass(frozen=True)
class Folder:
    path: Path
    label: str
    files: frozenset[str]

    @classmethod
    def scan(cls, path: Path, label: str) -> "Folder":
        return cls(path, label, frozenset(_names_under(path, _DEEPEST_LEVEL)))

    def size_bytes(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            with (self.path / name).open("rb") as file:
                file.seek(start)
                return file.read(length)
        except OSError as error:
            raise unreadable(f"{quoted(name)} of {self.label}", error) from error


def _names_under(folder: Path | str, levels: int) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file():  # which a link whose blob is gone is not
                yield entry.name
            elif levels > 1 and entry.is_dir() and not entry.name.startswith("."):
                with contextlib.suppress(OSError):
                    yield from (f"{entry.name}/{name}" for name in _names_under(entry.path, levels - 1))


@dataclass(frozen=True)
class Subfolder:
    """One folder of a source, as if it were all."""

    whole: Source
    folder: str

    @property
    def label(self) -> str:
        return f"{self.whole.label.rstrip('/')}/{self.folder}"

    @functools.cached_property
    def files(self) -> frozenset[str]:
        return names_in(self.folder, self.whole.files)

    def size_bytes(self, name: str) -> int:
        return self.whole.size_bytes(f"{self.folder}/{name}")

    def read(self, name: str, start: int, length: int) -> bytes:
        return self.whole.read(f"{self.folder}/{name}", start, length)


def names_in(folder: str, names: Iterable[str]) -> frozenset[str]:
    prefix = f"{folder}/" if folder else ""
    return frozenset(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def is_on_disk(source: Source) -> bool:
    return isinstance(source.whole if isinstance(source, Subfolder) else source, Folder)


@dataclass(frozen=True)
class ObjectStore:
    """A URL that vLLM's own loaders read. The worker sees none of its files."""

    label: str
    files: frozenset[str] = frozenset()

    def size_bytes(self, name: str) -> int:
        raise KeyError(name)

    def read(self, name: str, start: int, length: int) -> bytes:
        raise KeyError(name)


def read_json(source: Source, name: str) -> dict[str, Any]:
    """Returns an empty object if there is no such file."""
    if name not in source.files:
        return {}
    try:
        content = json.loads(source.read(name, 0, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        refuse_a_pointer(source, name)
        raise damaged(source, name, "is not valid JSON") from error
    if not isinstance(content, dict):
        raise damaged(source, name, "is not a JSON object")
    return content


def read_text(source: Source, name: str) -> str:
    try:
        return source.read(name, 0, MAX_JSON_BYTES).decode()
    except UnicodeDecodeError as error:
        raise damaged(source, name, "is not text in UTF-8") from error


def refuse_a_pointer(source: Source, name: str) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    if source.size_bytes(name) <= _MAX_POINTER_BYTES and source.read(name, 0, len(_POINTER)) == _POINTER:
        message = f"{quoted(name)} of {source.label} is a Git LFS pointer, and not the file itself."
        raise DamagedFileError(Code.UNSUPPORTED_MODEL, message, "Run git lfs pull there, or download the repo with hf.")


class DamagedFileError(Failure):
    pass


def damaged(source: Source, name: str, what: str) -> Failure:
    return DamagedFileError(
        Code.UNSUPPORTED_MODEL,
        f"{quoted(name)} of {source.label} {what}.",
        "Replace or delete the damaged copy, or set MODEL_NAME to another checkpoint.",
    )


def unreadable(what: str, error: OSError) -> Failure:
    """An error of the system says nothing about the model, nor about other hosts."""
    fix = "Retry on another worker. If all fail, check the volume and the file's permissions."
    return Failure(Code.INTERNAL_ERROR, f"{what} cannot be read ({error.strerror}).", fix, may_pass_elsewhere=True)


class WithheldFileError(Failure):
    pass


def withheld(name: str, repo: str) -> Failure:
    message = f"The Hub lists {quoted(name)} of {repo}, but answers 404 for it."
    fix = "If HF_ENDPOINT names a mirror, have it fetch that file, or unset it."
    return WithheldFileError(Code.MODEL_NOT_FOUND, message, fix, {"file": name})
