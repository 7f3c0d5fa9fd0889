"""Whether a copy in the Hub's cache layout is whole.

Beside each snapshot that it has checked, the worker keeps a record: the repo's listing, and the size of each file that
was found right. With it, a start needs neither the Hub nor a hash.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from vllm_worker.model.cache import write_atomically
from vllm_worker.model.files import wanted_files
from vllm_worker.units import MIB

SMALL_FILE_BYTES = 64 * MIB  # hashed in less time than vLLM's imports take

Condition = Literal["whole", "damaged", "unknown"]


def condition(snapshot: Path, present: list[str], weights: list[str], *, by_hash: bool = False) -> Condition:
    listing, checked = _read_record(snapshot)
    if not all(is_there(snapshot / name, checked[name]) for name in wanted_files(checked, weights)):
        return "damaged"
    unchecked = [name for name in present if name not in checked and _size(snapshot / name) <= SMALL_FILE_BYTES]
    with ThreadPoolExecutor(8) as pool:
        if not all(pool.map(has_right_bytes, (snapshot / name for name in (present if by_hash else unchecked)))):
            return "damaged"
    if not listing and (snapshot / ".gitattributes").exists():  # only a download of the whole repo brings that
        return "whole"
    return "whole" if listing and checked.keys() >= set(wanted_files(listing, weights)) else "unknown"


def is_there(file: Path, size_bytes: int | None) -> bool:
    return file.is_file() and size_bytes in (None, _size(file))


def has_right_bytes(file: Path, listed_hash: str | None = None, known_sha256: str | None = None) -> bool:
    """A blob is named for its hash: SHA-256 for large files, and Git's for the rest. True if there is none."""
    expected = listed_hash or (file.readlink().name if file.is_symlink() else "")
    if expected == known_sha256:
        return True
    if re.fullmatch(r"[0-9a-f]{64}", expected):
        digest = hashlib.sha256()
    elif re.fullmatch(r"[0-9a-f]{40}", expected):
        digest = hashlib.sha1(b"blob %d\0" % _size(file), usedforsecurity=False)
    else:
        return True
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: digest).hexdigest() == expected


def record(snapshot: Path, listing: Collection[str], *, checked: Collection[str]) -> None:
    sizes = _read_record(snapshot)[1] | {name: _size(snapshot / name) for name in checked}
    with contextlib.suppress(OSError):  # a read-only volume
        write_atomically(_record_path(snapshot), json.dumps({"listing": sorted(listing), "checked": sizes}))


def _record_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / "vllm-worker" / f"{snapshot.name}.json"


def _read_record(snapshot: Path) -> tuple[list[str], dict[str, int]]:
    try:
        content = json.loads(_record_path(snapshot).read_bytes())
        return list(content["listing"]), dict(content["checked"])
    except (OSError, ValueError, KeyError, TypeError):
        return [], {}


def _size(file: Path) -> int:
    return file.stat().st_size
