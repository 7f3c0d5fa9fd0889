"""Copies on disk, in the Hub's cache layout: baked images, network volumes and RunPod's cached models.

Beside each snapshot that it has checked, the worker keeps a record: the repo's listing, and the size of each file that
was found right. With it, a start needs neither the Hub nor a hash.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from vllm_worker.config.references import Reference
from vllm_worker.config.settings import Settings
from vllm_worker.logs import warn_once
from vllm_worker.model.files import wanted_files
from vllm_worker.units import MIB

_VOLUME_CACHE = "huggingface-cache/hub"  # existing volumes depend on this path
RUNPOD_VOLUME = Path("/runpod-volume")


def download_roots(settings: Settings, env: Mapping[str, str]) -> list[Path]:
    """Returns the folders that a download may go to, the best first."""
    named = [Path(env[name]) for name in ("DOWNLOAD_DIR", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") if name in env]
    volume = [settings.base_path / _VOLUME_CACHE] if settings.base_path and settings.base_path.is_dir() else []
    home = Path(env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface")
    return [root.expanduser() for root in (*named, *volume, home / "hub")]


def search_roots(settings: Settings, env: Mapping[str, str]) -> list[Path]:
    # The incumbent's images use HF_HOME itself as the cache, and RunPod's cached models ignore BASE_PATH.
    others = [Path(env["HF_HOME"])] if "HF_HOME" in env else []
    return [settings.baked_model_dir, *download_roots(settings, env), *others, RUNPOD_VOLUME / _VOLUME_CACHE]


def first_writable(roots: list[Path]) -> Path | None:
    for root in roots:
        try:
            root.mkdir(parents=True, exist_ok=True)
            _try_to_place_a_file(root)
        except OSError as error:
            warn_once(str(root), f"Nothing is downloaded to {root}, as it cannot be written ({error.strerror}).")
        else:
            return root
    return None


def _try_to_place_a_file(root: Path) -> None:
    """The Hub's client needs either renames or symbolic links."""
    with tempfile.TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as folder:
        file = Path(folder, "file")
        file.touch()
        try:
            file.rename(Path(folder, "renamed"))
        except OSError:
            Path(folder, "link").symlink_to(file)


def repo_folder(repo_id: str) -> str:
    return "models--" + repo_id.replace("/", "--")


def snapshots(reference: Reference, roots: list[Path]) -> Iterator[Path]:
    """Yields the folders that hold the wanted revision, complete or not."""
    for root in roots:
        with contextlib.suppress(OSError):
            for repo in sorted(root.iterdir()):
                if repo.name.lower() == repo_folder(reference.name).lower():  # RunPod may lower-case it
                    yield from revision_folders(repo, reference.revision)


def revision_folders(repo: Path, revision: str | None) -> list[Path]:
    present = sorted((repo / "snapshots").glob("*"))
    ref = repo / "refs" / (revision or "main")
    if ref.is_file():
        return [path for path in present if path.name == ref.read_text(errors="replace").strip()]
    if revision and re.fullmatch(r"[0-9a-fA-F]{7,64}", revision):
        return [path for path in present if path.name.startswith(revision.lower())]
    # RunPod's cached models can lack the ref. A snapshot that has another ref or a record was asked for by name.
    is_unnamed = len(present) == 1 and not any(repo.glob("refs/*")) and not _record_path(present[0]).exists()
    return present if is_unnamed and revision in (None, "main") else []


def write_ref(repo: Path, revision: str | None, commit: str) -> None:
    """The ref is written last and atomically, so that another worker finds only whole downloads through it."""
    if revision == commit:
        return
    write_atomically(repo / "refs" / (revision or "main"), commit)


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(6).hex()}")
    draft.write_text(text)
    shutil.move(draft, path, shutil.copyfile)  # which copies on a volume that cannot rename


SMALL_FILE_BYTES = 64 * MIB  # hashed in less time than vLLM's imports take

Condition = Literal["whole", "damaged", "unknown"]


def condition(snapshot: Path, present: list[str], weights: list[str], *, by_hash: bool = False) -> Condition:
    listing, checked = _read_record(snapshot)
    if not all(is_there(snapshot / name, checked[name]) for name in wanted_files(checked, weights)):
        return "damaged"
    unchecked = [name for name in present if name not in checked and _file_bytes(snapshot / name) <= SMALL_FILE_BYTES]
    with ThreadPoolExecutor(8) as pool:
        if not all(pool.map(has_right_bytes, (snapshot / name for name in (present if by_hash else unchecked)))):
            return "damaged"
    if not listing and (snapshot / ".gitattributes").exists():  # only a download of the whole repo brings that
        return "whole"
    return "whole" if listing and checked.keys() >= set(wanted_files(listing, weights)) else "unknown"


def is_there(file: Path, size_bytes: int | None) -> bool:
    return file.is_file() and size_bytes in (None, _file_bytes(file))


def has_right_bytes(file: Path, listed_hash: str | None = None, known_sha256: str | None = None) -> bool:
    """A blob is named for its hash: SHA-256 for large files, and Git's for the rest. True if there is none."""
    expected = listed_hash or (file.readlink().name if file.is_symlink() else "")
    if expected == known_sha256:
        return True
    gits_header = b"blob %d\0" % _file_bytes(file)
    if re.fullmatch(r"[0-9a-f]{40}", expected):
        return _digest(file, "sha1", gits_header) == expected
    if not re.fullmatch(r"[0-9a-f]{64}", expected):
        return True
    if _digest(file, "sha256") == expected:
        return True
    # Git's own ids are as long in a repository of its SHA-256 format.
    return _file_bytes(file) <= SMALL_FILE_BYTES and _digest(file, "sha256", gits_header) == expected


def _digest(file: Path, algorithm: str, header: bytes = b"") -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.new(algorithm, header, usedforsecurity=False)).hexdigest()


def record(snapshot: Path, listing: Collection[str], *, checked: Collection[str]) -> None:
    sizes = _read_record(snapshot)[1] | {name: _file_bytes(snapshot / name) for name in checked}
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


def _file_bytes(file: Path) -> int:
    return file.stat().st_size


_WATCH_S = 1  # some network volumes grant every lock, so a file must also stand still
_LONG_FROZEN_S = 600
FROZEN_AFTER_S = 20


def remove_abandoned(root: Path) -> None:
    """Removes the unfinished files of killed workers from every repo under the root, as they all take its room."""
    unwanted = {file: size_bytes(file) for file in root.glob("models--*/blobs/*.incomplete") if not _is_wanted(file)}
    if unwanted:
        time.sleep(_WATCH_S)
    for file, earlier_bytes in unwanted.items():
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
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()


def bytes_in(folder: Path) -> int:
    return sum(map(size_bytes, folder.glob("*")))
