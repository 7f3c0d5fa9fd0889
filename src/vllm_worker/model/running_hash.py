"""Hashes files while they download, so that the start does not wait for that after the last byte."""

import contextlib
import hashlib
import os
import threading
from pathlib import Path
from typing import BinaryIO

from vllm_worker.model import partials
from vllm_worker.units import MIB

_MOST_AT_A_TIME = 256 * MIB  # of each file, so that the caller gets back to watching


class RunningHashes:
    """A file stays open from its first sight, which follows it through the rename that completes it."""

    def __init__(self) -> None:
        self._by_inode: dict[int, tuple[BinaryIO, hashlib._Hash]] = {}
        self._lock = threading.Lock()

    def catch_up(self, repo: Path) -> None:
        with self._lock:
            for path in partials.under_way(repo):
                with contextlib.suppress(OSError):  # renamed meanwhile
                    if (inode := path.stat().st_ino) not in self._by_inode:
                        self._by_inode[inode] = path.open("rb", buffering=0), hashlib.sha256()
                    _read_on(*self._by_inode[inode], _MOST_AT_A_TIME)
            self._forget_deleted()

    def finish(self, path: Path) -> str | None:
        """The SHA-256 of a complete file, if it was seen on its way."""
        with self._lock:
            begun = self._by_inode.pop(path.stat().st_ino, None)
        if begun is None:
            return None
        with begun[0]:
            _read_on(*begun, path.stat().st_size)
        return begun[1].hexdigest()

    def close(self) -> None:
        with self._lock:
            while self._by_inode:
                self._by_inode.popitem()[1][0].close()

    def _forget_deleted(self) -> None:
        """An open file would keep its room on the disk."""
        for inode, (file, _) in list(self._by_inode.items()):
            with contextlib.suppress(OSError):
                if os.fstat(file.fileno()).st_nlink == 0:
                    self._by_inode.pop(inode)[0].close()


def _read_on(file: BinaryIO, digest: "hashlib._Hash", most_bytes: int) -> None:
    end = file.tell() + most_bytes
    while file.tell() < end and (piece := file.read(MIB)):
        digest.update(piece)
