"""Brings the parts of a deployment onto disk."""

import contextlib
import shutil
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from vllm_worker.failures import Failure
from vllm_worker.logs import log
from vllm_worker.model import cache
from vllm_worker.model.files import support_files
from vllm_worker.model.locate import Located
from vllm_worker.model.source import Folder
from vllm_worker.units import GIB, MIB, gib

if TYPE_CHECKING:
    from vllm_worker.model.hub import Repo

_PARALLEL_FILES = 8
_TICK_S = 0.5
_LOG_EVERY_TICKS = 10
_ABANDONED_AFTER_S = 900  # a live download writes far more often


@dataclass
class Downloader:
    roots: list[Path]
    stall_timeout_s: float
    fetched_bytes: int = 0

    def check_space(self, parts: list[Located]) -> None:
        remote = [part for part in parts if not isinstance(part.source, Folder)]
        if not remote:
            return
        root = self._root()
        for part in remote:
            _remove_abandoned(_repo_path(root, part) / "blobs")
        needed = sum(_missing_bytes(root, part) for part in remote)
        free = shutil.disk_usage(root).free
        if needed > free:
            raise Failure(
                "disk_full",
                f"The download needs {gib(needed)} GiB, but {root} has {gib(free)} GiB free.",
                f"Enlarge the container disk or the network volume by {(needed - free) // 10**9 + 5} GB.",
                {"needed_gib": gib(needed), "free_gib": gib(free)},
            )

    def folder_of(self, part: Located) -> Path:
        """Downloads the part if it is not on disk yet."""
        if isinstance(part.source, Folder):
            return part.source.path
        repo, root = cast("Repo", part.source), self._root()
        self.fetched_bytes += _missing_bytes(root, part)
        # Small files first: a copy counts as complete once its weights are there.
        self._fetch(repo, support_files(repo), root, 0)
        self._fetch(repo, part.weight_files, root, sum(map(repo.size_bytes, part.weight_files)))
        cache.write_ref(_repo_path(root, part), repo.reference.revision, repo.commit)
        return _snapshot(root, part)

    def _fetch(self, repo: "Repo", names: list[str], root: Path, total_bytes: int) -> None:
        # Progress is read from the disk, so that it also shows while another worker holds the lock and downloads.
        blobs = root / cache.repo_folder(repo.repo_id) / "blobs"
        pool = ThreadPoolExecutor(_PARALLEL_FILES)
        pending = {pool.submit(repo.fetch, name, root) for name in names}
        first = last = _bytes_in(blobs)
        ticks = idle_ticks = 0
        try:
            while pending:
                done, pending = wait(pending, _TICK_S, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                now = _bytes_in(blobs)
                ticks, idle_ticks, last = ticks + 1, (idle_ticks + 1) * (now == last and not done), now
                if idle_ticks * _TICK_S >= self.stall_timeout_s:
                    raise self._stalled(repo)
                if total_bytes and ticks % _LOG_EVERY_TICKS == 0:
                    speed = (now - first) / MIB / (ticks * _TICK_S)
                    log.info(
                        "Downloading %s: %.1f of %.1f GiB, %.0f MiB/s", repo.label, now / GIB, total_bytes / GIB, speed
                    )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _stalled(self, repo: "Repo") -> Failure:
        message = f"The download of {repo.label} made no progress for {self.stall_timeout_s:g} s."
        fix = "Retry. If the network is merely slow, raise VLLM_STARTUP_TIMEOUT."
        return Failure("startup_timeout", message, fix, {"phase": "download"})

    def _root(self) -> Path:
        if root := cache.first_writable(self.roots):
            return root
        message = f"No cache folder can be written: tried {', '.join(map(str, self.roots))}."
        raise Failure("disk_full", message, "Set BASE_PATH to a folder that is writable and has room.")


def _repo_path(root: Path, part: Located) -> Path:
    return root / cache.repo_folder(cast("Repo", part.source).repo_id)


def _snapshot(root: Path, part: Located) -> Path:
    return _repo_path(root, part) / "snapshots" / cast("Repo", part.source).commit


def _missing_bytes(root: Path, part: Located) -> int:
    return sum(
        part.source.size_bytes(name) for name in part.weight_files if not (_snapshot(root, part) / name).exists()
    )


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with contextlib.suppress(OSError):  # renamed meanwhile
            total += file.stat().st_size
    return total


def _remove_abandoned(blobs: Path) -> None:
    """A worker that is killed leaves partial files under names that nobody resumes."""
    for file in blobs.glob("*.incomplete"):
        with contextlib.suppress(OSError):
            if time.time() - file.stat().st_mtime > _ABANDONED_AFTER_S:
                file.unlink()
