"""Brings the parts of a deployment onto disk, and hashes them as they arrive."""

import contextlib
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from vllm_worker.failures import Cause, Code, Failure, quoted
from vllm_worker.logs import log, progress
from vllm_worker.model import cache, unfinished
from vllm_worker.model.files import shapes_answers
from vllm_worker.model.locate import Located
from vllm_worker.model.source import Folder, ObjectStore, WithheldFileError
from vllm_worker.units import GIB, MIB, gib

if TYPE_CHECKING:
    from vllm_worker.model.hub import Repo

_SAMPLE_S = 2
_PARALLEL_FILES = 8
_TICK_S = 0.5
_LOG_EVERY_TICKS = 10
_FETCHES_OF_A_BAD_FILE = 2
_TO_SERVE_EDITS = "To serve edited files, copy the model to a folder of its own and set MODEL_NAME to that."
_MOST_AT_A_TIME = 256 * MIB  # of each file, so that the caller gets back to watching


class RunningHashes:
    """A file stays open from its first sight, which follows it through the rename that completes it."""

    def __init__(self) -> None:
        self._by_inode: dict[int, tuple[BinaryIO, hashlib._Hash]] = {}
        self._lock = threading.Lock()

    def catch_up(self, repo: Path) -> None:
        with self._lock:
            for path in unfinished.under_way(repo):
                with contextlib.suppress(OSError):  # renamed meanwhile
                    inode = path.stat().st_ino
                    if inode not in self._by_inode:
                        self._by_inode[inode] = path.open("rb", buffering=0), hashlib.sha256()
                    _read_on(*self._by_inode[inode], _MOST_AT_A_TIME)
            self._forget_deleted()

    def finish(self, path: Path) -> str | None:
        """Returns the SHA-256 of a complete file, if it was seen on its way."""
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
    while file.tell() < end:
        piece = file.read(MIB)
        if not piece:
            return
        digest.update(piece)


@dataclass
class Downloader:
    roots: list[Path]
    stall_timeout_s: float
    fetched_bytes: int = 0
    seconds_left: float | None = None  # of the weights that are under way, by their rate so far
    withheld: list[str] = field(default_factory=list)  # files that are listed, and not served

    def check_space(self, parts: list[Located]) -> None:
        remote = [part for part in parts if not isinstance(part.whole, Folder | ObjectStore)]
        placed = [(part, self._root(part)) for part in remote]  # finding a root writes to the volume
        for root in {root for _, root in placed}:
            unfinished.remove_abandoned(root)
            needed = sum(_Copy.of(part, root).missing_bytes() for part, its_root in placed if its_root == root)
            disk = shutil.disk_usage(root)
            free = disk.free
            if disk.total and needed > free:  # some mounts report no size at all
                raise Failure(
                    Code.DISK_FULL,
                    f"The download needs {gib(needed)} GiB, but {root} has {gib(free)} GiB free.",
                    f"Enlarge the container disk or the network volume by {(needed - free) // 10**9 + 5} GB.",
                    {"needed_gib": gib(needed), "free_gib": gib(free)},
                )

    def destination(self, part: Located) -> str:
        """Returns the path or URL that vLLM is given for the part."""
        if isinstance(part.source, ObjectStore):
            return part.source.label
        whole = part.whole.path if isinstance(part.whole, Folder) else _Copy.of(part, self._root(part)).snapshot
        return str(whole / part.folder)

    def place_of(self, part: Located, before_weights: Callable[[], object] = lambda: None) -> str:
        """Returns the destination, once the part is there."""
        return part.source.label if isinstance(part.source, ObjectStore) else str(self.folder_of(part, before_weights))

    def folder_of(self, part: Located, before_weights: Callable[[], object] = lambda: None) -> Path:
        """Downloads the part if it is not on disk yet. `before_weights` is called when only they are left."""
        if isinstance(part.whole, Folder):
            return part.whole.path / part.folder
        copy = _Copy.of(part, self._root(part))
        missing_bytes = copy.missing_bytes()
        self.fetched_bytes += missing_bytes
        pool = ThreadPoolExecutor(_PARALLEL_FILES)

        def fetch(names: list[str], *, hashing: bool) -> None:
            self._watch({pool.submit(copy.fetch, name) for name in names}, copy, missing_bytes, hashing)

        try:
            # Small files first: to earlier releases, a copy is complete once its weights are there.
            fetch([name for name in part.files if name not in copy.weights], hashing=False)
            self.seconds_left = None
            before_weights()
            fetch(copy.weights, hashing=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            copy.running_hashes.close()
        copy.finish()
        self.withheld += sorted(copy.withheld)
        unfinished.remove_abandoned(copy.folder.parent)
        return copy.snapshot / part.folder

    def _watch(self, pending: set[Future[None]], copy: "_Copy", total_bytes: int, hashing: bool) -> None:
        # Progress is read from the disk, so that it also shows while another worker holds the lock and downloads.
        first = last = copy.bytes_on_disk()
        ticks = 0
        idle_s = 0.0
        began_s = time.monotonic()
        while pending:
            done, pending = wait(pending, _TICK_S, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if hashing:
                copy.running_hashes.catch_up(copy.folder)
            now = copy.bytes_on_disk()
            idle_s = 0 if done or now != last or copy.hashing else idle_s + _TICK_S
            ticks += 1
            last = now
            if hashing and ticks * _TICK_S >= _SAMPLE_S:
                bytes_per_s = (now - first) / (time.monotonic() - began_s)
                self.seconds_left = max(0, total_bytes - (now - first)) / max(1, bytes_per_s)
            if pending:
                progress(repo=copy.repo.label, done_bytes=now - first, total_bytes=total_bytes)
            if idle_s >= self.stall_timeout_s:
                raise self._stalled(copy.repo)
            if pending and ticks % _LOG_EVERY_TICKS == 0:
                figures = ((now - first) / GIB, total_bytes / GIB, (now - first) / MIB / (time.monotonic() - began_s))
                log.info("Downloading %s: %.2f of %.2f GiB, %.0f MiB/s", copy.repo.label, *figures)

    def _stalled(self, repo: "Repo") -> Failure:
        message = f"The download of {repo.label} made no progress for {self.stall_timeout_s:g} s."
        fix = "Retry. If the network is merely slow, raise VLLM_STARTUP_TIMEOUT."
        return Failure(Code.STARTUP_TIMEOUT, message, fix, cause=Cause(phase="download"))

    def _root(self, part: Located) -> Path:
        own = [part.copy.parents[2]] if part.copy else []
        root = cache.first_writable([*own, *self.roots])
        if root:
            return root
        message = f"No cache folder can be written: tried {', '.join(map(str, self.roots))}."
        raise Failure(Code.DISK_FULL, message, "Set BASE_PATH to a folder that is writable and has room.")


@dataclass
class _Copy:
    """One part's place in a cache."""

    part: Located
    repo: "Repo"
    folder: Path
    hashing: set[str] = field(default_factory=set)
    withheld: set[str] = field(default_factory=set)
    running_hashes: RunningHashes = field(default_factory=RunningHashes)

    @classmethod
    def of(cls, part: Located, root: Path) -> "_Copy":
        repo = cast("Repo", part.whole)
        return cls(part, repo, root / cache.repo_folder(repo.repo_id))

    @property
    def snapshot(self) -> Path:
        return self.folder / "snapshots" / self.repo.commit

    @property
    def weights(self) -> list[str]:
        return self.part.in_the_whole(self.part.weight_files)

    def finish(self) -> None:
        reference = self.repo.reference
        cache.record(self.snapshot, self.repo.files - self.withheld, checked=set(self.part.files) - self.withheld)
        cache.write_ref(self.folder, reference.revision, self.repo.commit)
        if reference.name.lower() != self.repo.repo_id.lower():
            cache.note_move(self.folder.parent, reference.name, self.repo.repo_id)

    def bytes_on_disk(self) -> int:
        return unfinished.bytes_in(self.folder / "blobs")

    def missing_bytes(self) -> int:
        """What another worker has under way is on the disk already. A mirror is asked for the weights' sizes only."""
        missing = (name for name in self.part.files if not (self.snapshot / name).exists())
        sizes = (self.repo.size_bytes(n) if n in self.weights else self.repo.sizes[n] or 0 for n in missing)
        return max(0, sum(sizes) - unfinished.bytes_under_way(self.folder))

    def fetch(self, name: str) -> None:
        try:
            self._fetch(name)
        except WithheldFileError:
            if name in self.weights or shapes_answers(name.removeprefix(f"{self.part.folder}/")):
                raise
            self.withheld.add(name)

    def _fetch(self, name: str) -> None:
        file = self.snapshot / name
        if file.exists() and not self._is_right(name):
            kept = cache.keep_aside(self.snapshot, name)
            log.warning(
                "%s of %s differs from the Hub's, and is kept as %s. %s",
                quoted(name),
                self.repo.label,
                kept,
                _TO_SERVE_EDITS,
            )
        if file.exists():
            return
        for _ in range(_FETCHES_OF_A_BAD_FILE):
            self.repo.fetch(name, self.folder.parent)
            if self._is_right(name):
                return
            self.repo.give_up_xet()
            log.warning("%s of %s does not match the Hub's hash, and is fetched again.", quoted(name), self.repo.label)
            for path in (file.resolve(), file):
                path.unlink(missing_ok=True)
        message = f"{quoted(name)} of {self.repo.label} keeps arriving with other bytes than the Hub's hash says."
        fix = "Retry later. If HF_ENDPOINT names a mirror or a proxy, check that."
        raise Failure(Code.DOWNLOAD_FAILED, message, fix, {"cause": "hash"})

    def _is_right(self, name: str) -> bool:
        self.hashing.add(name)
        try:
            file = self.snapshot / name
            listed_hash = self.repo.hashes.get(name)
            size_bytes = self.repo.sizes[name] if listed_hash or not file.is_symlink() else None
            if not cache.is_there(file, size_bytes):
                return False
            return cache.has_right_bytes(file, listed_hash, self.running_hashes.finish(file))
        finally:
            self.hashing.discard(name)
