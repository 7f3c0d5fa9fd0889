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
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

from vllm_worker.config.references import Reference
from vllm_worker.config.settings import Settings
from vllm_worker.logs import warn_once
from vllm_worker.units import MIB

_VOLUME_CACHE = "huggingface-cache/hub"  # existing volumes depend on this path
RUNPOD_VOLUME = Path("/runpod-volume")
OUR_FOLDER = "vllm-worker"  # in a repo's folder
_NEW_NAME = f"{OUR_FOLDER}/moved-to"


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
            wanted = {repo_folder(reference.name).lower(), _new_folder_of(reference.name, root).lower()}
            for repo in sorted(root.iterdir()):
                if repo.name.lower() in wanted:  # RunPod may lower-case it
                    yield from revision_folders(repo, reference.revision)


def note_move(root: Path, old_id: str, new_id: str) -> None:
    """The Hub redirects the old name of a repo, and its copy lies under the new one."""
    write_atomically(root / repo_folder(old_id.lower()) / _NEW_NAME, new_id)


def _new_folder_of(repo_id: str, root: Path) -> str:
    note = root / repo_folder(repo_id.lower()) / _NEW_NAME
    return repo_folder(note.read_text(errors="replace") if note.is_file() else repo_id)


def is_a_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-fA-F]{7,64}", revision or ""))


def keep_aside(snapshot: Path, name: str) -> Path:
    """Takes a file out of a snapshot. It differs from the Hub's, and may be somebody's work."""
    file = snapshot / name
    kept = snapshot.parents[1] / OUR_FOLDER / "kept" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}" / name
    kept.parent.mkdir(parents=True)
    content = file.resolve()
    if content.is_relative_to(snapshot.parents[2].resolve()):
        shutil.move(content, kept, shutil.copyfile)
    else:  # a link to a file of the user's elsewhere
        kept.symlink_to(content)
    file.unlink(missing_ok=True)
    return kept


def revision_folders(repo: Path, revision: str | None) -> list[Path]:
    present = sorted((repo / "snapshots").glob("*"))
    ref = repo / "refs" / (revision or "main")
    if ref.is_file():
        return [path for path in present if path.name == ref.read_text(errors="replace").strip()]
    if revision and is_a_commit(revision):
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


def condition(
    snapshot: Path, present: list[str], wanted_among: Callable[[Collection[str]], list[str]], *, by_hash: bool = False
) -> Condition:
    listing, checked = _read_record(snapshot)
    if not all(is_there(snapshot / name, checked[name]) for name in wanted_among(checked)):
        return "damaged"
    unchecked = [name for name in present if name not in checked and _file_bytes(snapshot / name) <= SMALL_FILE_BYTES]
    with ThreadPoolExecutor(8) as pool:
        if not all(pool.map(has_right_bytes, (snapshot / name for name in (present if by_hash else unchecked)))):
            return "damaged"
    if not listing and _is_of_the_whole_repo(snapshot):
        return "whole"
    return "whole" if listing and checked.keys() >= set(wanted_among(listing)) else "unknown"


def listing_of(snapshot: Path, present: Collection[str]) -> Collection[str] | None:
    """Returns the names of all the repo's files, if they can be known without the Hub."""
    return _read_record(snapshot)[0] or (present if _is_of_the_whole_repo(snapshot) else None)


def _is_of_the_whole_repo(snapshot: Path) -> bool:
    return (snapshot / ".gitattributes").exists()  # only such a download brings it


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
    return snapshot.parents[1] / OUR_FOLDER / f"{snapshot.name}.json"


def _read_record(snapshot: Path) -> tuple[list[str], dict[str, int]]:
    try:
        content = json.loads(_record_path(snapshot).read_bytes())
        return list(content["listing"]), dict(content["checked"])
    except (OSError, ValueError, KeyError, TypeError):
        return [], {}


def _file_bytes(file: Path) -> int:
    return file.stat().st_size
