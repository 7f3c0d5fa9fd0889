"""The unfinished files of downloads. A worker that is killed leaves them under names that nobody resumes."""

import contextlib
import time
from pathlib import Path

from filelock import FileLock, Timeout

_WATCH_S = 1  # some network volumes grant every lock, so a file must also stand still


def remove_abandoned(root: Path) -> None:
    """Of every repo under the root, as they all take its room."""
    unlocked = {file: size_bytes(file) for file in root.glob("models--*/blobs/*.incomplete") if not _is_locked(file)}
    if unlocked:
        time.sleep(_WATCH_S)
    for file, earlier_bytes in unlocked.items():
        if size_bytes(file) == earlier_bytes:
            with contextlib.suppress(OSError):
                file.unlink()


def under_way(repo: Path) -> list[Path]:
    return list(repo.glob("blobs/*.incomplete"))


def bytes_under_way(repo: Path) -> int:
    return sum(map(size_bytes, under_way(repo)))


def size_bytes(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:  # renamed meanwhile
        return 0


def _is_locked(file: Path) -> bool:
    """The Hub client holds this lock while it writes, and the kernel frees that of a dead process."""
    repo, blob_name = file.parents[1], file.name.partition(".")[0]
    try:
        with FileLock(repo.parent / ".locks" / repo.name / f"{blob_name}.lock", blocking=False):
            return False
    except Timeout:
        return True
    except (OSError, NotImplementedError):
        return False
