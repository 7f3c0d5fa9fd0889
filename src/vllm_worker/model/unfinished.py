"""Downloads that are under way in a cache that several workers share, and those that were abandoned."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from vllm_worker.model.cache import OUR_FOLDER

_WATCH_S = 1  # some network volumes grant every lock, so a file must also stand still
_LONG_FROZEN_S = 600
FROZEN_AFTER_S = 20
_MARKS = f"{OUR_FOLDER}/downloading"  # an empty file for each blob that a worker has begun


def remove_abandoned(root: Path) -> None:
    """Removes what killed workers have left unfinished under the root. Other programs' files have no mark, and stay."""
    marks = list(root.glob(f"models--*/{_MARKS}/*"))
    ours = [file for mark in marks for file in _unfinished_of(mark)]
    unwanted = {file: size_bytes(file) for file in ours if not _is_wanted(file)}
    if unwanted:
        time.sleep(_WATCH_S)
    for file, earlier_bytes in unwanted.items():
        if size_bytes(file) == earlier_bytes:
            with contextlib.suppress(OSError):
                file.unlink()


def _unfinished_of(mark: Path) -> list[Path]:
    return list(mark.parents[2].glob(f"blobs/{mark.name}.*incomplete"))


@contextlib.contextmanager
def _marked_as_ours(mark: Path) -> Iterator[None]:
    with contextlib.suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    yield
    with contextlib.suppress(OSError):
        if not _unfinished_of(mark):
            mark.unlink()


def under_way(repo: Path) -> list[Path]:
    return list(repo.glob("blobs/*.incomplete"))


def bytes_under_way(repo: Path) -> int:
    return sum(map(size_bytes, under_way(repo)))


def size_bytes(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:  # renamed meanwhile
        return 0


def _is_wanted(file: Path) -> bool:
    """The Hub client holds this lock while it writes, and the kernel frees that of a dead process."""
    repo = file.parents[1]
    blob_name = file.name.partition(".")[0]
    idle_s = 0.0
    try:
        idle_s = time.time() - file.stat().st_mtime
        if file.with_name(blob_name).exists() or idle_s > _LONG_FROZEN_S:
            return False
        with FileLock(repo.parent / ".locks" / repo.name / f"{blob_name}.lock", blocking=False, fallback_to_soft=False):
            return False
    except Timeout:
        return True
    except (OSError, NotImplementedError):  # a volume without locks
        return idle_s < FROZEN_AFTER_S


@contextlib.contextmanager
def turn_to_download(lock_file: str) -> Iterator[None]:
    """Stands in for the Hub client's lock, which only spares a second download, and has no time limit."""
    locks = Path(lock_file).parent
    blobs = locks.parents[1] / locks.name / "blobs"
    lock = FileLock(lock_file, timeout=FROZEN_AFTER_S, mode=0o664, fallback_to_soft=False)
    seen_bytes = None
    with contextlib.suppress(OSError, NotImplementedError):  # a volume without locks
        while not lock.is_locked and seen_bytes != bytes_in(blobs):  # FlashBoot may have frozen the holder
            seen_bytes = bytes_in(blobs)
            with contextlib.suppress(Timeout):
                lock.acquire()
    try:
        with _marked_as_ours(blobs.parent / _MARKS / Path(lock_file).stem):
            yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()


def bytes_in(folder: Path) -> int:
    return sum(map(size_bytes, folder.glob("*")))
