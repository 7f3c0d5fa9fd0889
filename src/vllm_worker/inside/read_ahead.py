"""Brings the files that a start needs into the page cache, many at a time. It changes nothing in vLLM.

Python reads 6,000 modules one after the other, and faults its libraries in page by page. On a host that has not run the
image lately, each of those waits for the disk. The list is made when the engine is installed.
"""

import contextlib
import json
import mmap
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from vllm_worker import lifetime

Ranges = list[tuple[int, int]]  # each is an offset and a length
Entry = tuple[str, Ranges]  # with no range, only its metadata is needed

_READERS = 8  # for each list
_PIECE_BYTES = 2**19  # the kernel caps one request to read ahead
_GAP_BYTES = 2**17  # reading through a gap of this size costs less than another request
_WHOLE = [(0, 0)]


def main(list_path: str) -> None:
    lifetime.die_with_parent()
    for entries in json.loads(Path(list_path).read_bytes()):
        pieces = iter([(path, piece) for path, ranges in entries for piece in ranges or [None]])
        for _ in range(_READERS):
            threading.Thread(target=_read, args=(pieces,)).start()


def _read(pieces: Iterator[tuple[str, tuple[int, int] | None]]) -> None:
    for name, piece in pieces:
        with contextlib.suppress(OSError):
            path = Path(sys.prefix, name)
            if piece is None:
                path.stat()
                continue
            with path.open("rb", buffering=0) as file:
                offset, length = piece
                os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_WILLNEED)
                # Waiting for its end keeps the requests in order, so that none that is needed now queues behind all.
                os.pread(file.fileno(), 1, offset + max(0, length - 1))


def record(list_path: Path) -> None:
    """Lists what this process has imported, and the parts of its libraries that it has touched."""
    lists = [[(_portable(path), ranges) for path, ranges in entries] for entries in (_libraries(), _modules())]
    list_path.write_text(json.dumps(lists))


def _portable(path: str) -> str:
    return path.removeprefix(f"{sys.prefix}/")


def _modules() -> Iterator[Entry]:
    for folder in map(Path, sys.path):
        yield from ((str(file), _WHOLE) for file in folder.glob("*-info/entry_points.txt"))
    for module in list(sys.modules.values()):
        spec = object.__getattribute__(module, "__dict__").get("__spec__") if module else None  # lazy ones stay asleep
        if spec and spec.has_location and spec.cached:
            yield from ((spec.origin, []), (spec.cached, _WHOLE))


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
