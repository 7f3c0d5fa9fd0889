"""Brings the files that a start needs into the page cache, many at a time. It changes nothing in vLLM.

Python reads 6,000 modules one after the other, and faults its libraries in page by page. On a host that has not run the
image lately, each of those waits for the disk. The list is made when the engine is installed.
"""

import contextlib
import importlib
import json
import mmap
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from vllm_worker import lifetime

Ranges = list[tuple[int, int]]  # each is an offset and a length
Entry = tuple[str, Ranges]  # with no range, only its metadata is needed

_READERS = 8  # for each list
_PIECE_BYTES = 2**20
_GAP_BYTES = 2**17  # reading through a gap of this size costs less than another request
_LARGE_BYTES = 2**24
# What a start imports after the core and the GPU's worker.
_LATE_MODULES = (
    "vllm.v1.engine.async_llm",
    "cutlass.cute",
    "flashinfer",
    "vllm.entrypoints.openai.responses.api_router",
)
# What it imports only with a GPU or a model, which a build lacks.
_LATE_FOLDERS = (
    *(f"vllm/{name}" for name in ("v1", "entrypoints", "distributed", "renderers")),
    *(f"vllm/model_executor/{name}" for name in ("layers", "kernels", "model_loader", "warmup")),
    "compressed_tensors",
    "flashinfer/comm",
    "loguru",
    "model_hosting_container_standards",
    "triton/experimental",
    "websockets",
)


def main(list_path: str, record: str = "") -> None:
    lifetime.die_with_parent()
    if record:
        _record(Path(list_path))
        return
    for entries in json.loads(Path(list_path).read_bytes()):
        pieces = iter([(path, piece) for path, ranges in entries for piece in ranges or [None]])
        for _ in range(_READERS):
            threading.Thread(target=_read, args=(pieces,)).start()


def _read(pieces: Iterator[tuple[str, tuple[int, int] | None]]) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for name, piece in pieces:
        path = os.path.join(sys.prefix, name)  # noqa: PTH118, as pathlib would take a second of CPU in all
        with contextlib.suppress(OSError):
            if piece is None:
                os.stat(path)  # noqa: PTH116
                continue
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # or the kernel reads on past the piece
                os.sendfile(nowhere, file.fileno(), *piece)


def _record(list_path: Path) -> None:
    """Imports what a start does, and lists the files that it opened and the parts of libraries that it touched."""
    opened: dict[str, None] = {}

    def watch(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path):
            opened[str(arguments[0])] = None

    sys.addaudithook(watch)
    importlib.import_module("vllm_worker.inside.core")
    for name in (*importlib.import_module("vllm_worker.inside.features.cuda_start").GPU_MODULES, *_LATE_MODULES):
        with contextlib.suppress(Exception):  # it needs a driver, which a build lacks, or is not in this build
            importlib.import_module(name)
    with contextlib.suppress(Exception):
        pkgutil.resolve_name("triton.runtime.cache:triton_key")()  # it hashes all of Triton before the first kernel

    opened |= dict.fromkeys(map(str, _late_files(Path(importlib.import_module("vllm").__path__[0]).parent)))

    prefix = f"{Path(sys.prefix).resolve()}/"
    files = list(_files(list(opened), prefix))
    small = [(path, ranges) for path, ranges in files if len(ranges) * _PIECE_BYTES <= _LARGE_BYTES]
    large = [(path, ranges) for path, ranges in files if len(ranges) * _PIECE_BYTES > _LARGE_BYTES]
    lists = [
        [(path.removeprefix(prefix), ranges) for path, ranges in each] for each in ([*_libraries(), *large], small)
    ]
    list_path.write_text(json.dumps(lists))


def _late_files(packages: Path) -> Iterator[Path]:
    for folder in _LATE_FOLDERS:
        yield from packages.glob(f"{folder}/**/*.pyc")
        # Triton reads a kernel's source as it is imported.
        yield from (source for source in packages.glob(f"{folder}/**/*.py") if b"triton.jit" in source.read_bytes())
    yield from packages.glob("tokenizers/*.so")  # its import touches little of it


def _files(names: list[str], prefix: str) -> Iterator[Entry]:
    for name in names:
        path = Path(name).resolve()
        if str(path).startswith((prefix, sys.base_prefix)) and path.is_file():
            if path.parent.name == "__pycache__":  # Python first looks at the source's time
                yield str(path.parents[1] / f"{path.name.partition('.')[0]}.py"), []
            size = path.stat().st_size
            yield str(path), [(start, min(_PIECE_BYTES, size - start)) for start in range(0, size, _PIECE_BYTES)]


def _libraries() -> Iterator[Entry]:
    """Linux maps each new library below the last, so the highest address comes first."""
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for line in reversed(Path("/proc/self/maps").read_text().splitlines()):
            found = re.fullmatch(r"(\w+)-(\w+) \S+ (\w+) \S+ \d+ +(/.*\.so[.\d]*)", line)
            if found:
                start, end, offset = (int(number, 16) for number in found.groups()[:3])
                entries = os.pread(pagemap.fileno(), 8 * (end - start) // mmap.PAGESIZE, 8 * start // mmap.PAGESIZE)
                touched = [offset + page * mmap.PAGESIZE for page, top in enumerate(entries[7::8]) if top & 0x80]
                yield found[4], as_ranges(touched)


def as_ranges(page_offsets: list[int]) -> Ranges:
    ranges: Ranges = []
    for offset in page_offsets:
        start, length = ranges[-1] if ranges else (-_PIECE_BYTES, 0)
        if offset - (start + length) <= _GAP_BYTES and offset - start < _PIECE_BYTES:
            ranges[-1] = (start, offset + mmap.PAGESIZE - start)
        else:
            ranges.append((offset, mmap.PAGESIZE))
    return ranges
