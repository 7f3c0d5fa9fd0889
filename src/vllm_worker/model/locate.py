"""Finds what a reference names: a complete copy on disk if there is one, else on the Hub."""

import contextlib
import errno
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.references import Reference
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.logs import log
from vllm_worker.model import cache
from vllm_worker.model.files import wanted_files
from vllm_worker.model.source import Folder, ObjectStore, Source, unreadable

# Gives the weight files that a source should have. Raises Failure if the source cannot serve.
Needs = Callable[[Source], list[str]]

WRONG_PATH_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


@dataclass(frozen=True)
class Located:
    source: Source
    weight_files: list[str]
    copy: Path | None = None  # the snapshot on disk that a download should mend

    @property
    def files(self) -> list[str]:
        return wanted_files(self.source.files, self.weight_files)


def locate(
    reference: Reference, needs: Needs, deployment: Deployment, roots: list[Path], *, distrust: bool = False
) -> Located:
    """With `distrust`, a copy's bytes are checked against their hashes, which takes as long as reading it."""
    if reference.in_object_store:
        return Located(ObjectStore(reference.name), [])
    if reference.is_path:
        return _check(_folder(reference), needs, reference)
    is_offline = deployment.env.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    token = deployment.settings.hf_token.get_secret_value() if deployment.settings.hf_token else None
    broken = None
    for snapshot in cache.snapshots(reference, roots):
        try:
            copy = _check(Folder.scan(snapshot, reference.name), needs, reference)
        except Failure as failure:
            if failure.retryable:
                raise
            continue  # a partial copy, which the download will complete
        except OSError as error:
            _raise_unless_of_a_wrong_path(error, str(snapshot))
            continue
        condition = cache.condition(snapshot, copy.files, copy.weight_files, by_hash=distrust)
        if condition == "whole" or is_offline:
            return copy
        if condition == "unknown":
            return _completed(copy, snapshot, needs, reference, token)
        broken = broken or snapshot
    if is_offline:
        message = f"There is no complete copy of {quoted(reference.name, 200)} on disk, and HF_HUB_OFFLINE is set."
        raise Failure(Code.MODEL_NOT_FOUND, message, f"Unset HF_HUB_OFFLINE, or check {reference.variable}.")

    from vllm_worker.model.hub import Repo  # slow to import, and a whole copy does without it

    if broken:
        log.warning("The copy of %s in %s is damaged, and is mended from the Hub.", reference.name, broken)
    repo = (broken and Repo.open_briefly(reference, broken.name, token)) or Repo.open(reference, token)
    return replace(_check(repo, needs, reference), copy=broken if broken and broken.name == repo.commit else None)


def _completed(copy: Located, snapshot: Path, needs: Needs, reference: Reference, token: str | None) -> Located:
    """Only the Hub's listing shows whether a copy with no record lacks a file. Without the Hub, it serves as it is."""
    from vllm_worker.model.hub import Repo

    repo = Repo.open_briefly(reference, snapshot.name, token)
    if repo is None:
        return copy
    if reference.revision is None:  # with a record and no ref, it would from now on be taken for a pinned commit
        with contextlib.suppress(OSError):
            cache.write_ref(snapshot.parents[1], None, snapshot.name)
    wanted = wanted_files(repo.files, copy.weight_files)
    lacking = [name for name in wanted if not cache.is_there(snapshot / name, repo.sizes[name])]
    if not lacking:
        cache.record(snapshot, repo.files, checked=wanted)
        return copy
    log.warning("The copy of %s lacks %d files, such as %s.", reference.name, len(lacking), quoted(lacking[0]))
    try:
        return replace(_check(repo, needs, reference), copy=snapshot)
    except Failure as failure:  # such as a gated repo, and no token
        log.warning("It is served as it is. %s", failure)
        return copy


def _folder(reference: Reference) -> Folder:
    try:
        path = Path(reference.name).expanduser().absolute()
        if path.is_file() and path.suffix == ".gguf":
            return Folder.scan(path.parent, reference.name)
        if path.is_file() and path.name == "config.json":
            path = path.parent
        if path.is_dir():
            # A repo's folder in the cache layout stands for its main snapshot.
            return Folder.scan(next(iter(cache.revision_folders(path, reference.revision)), path), reference.name)
    except OSError as error:
        _raise_unless_of_a_wrong_path(error, quoted(reference.name, 200))
    except (ValueError, RuntimeError):
        pass
    fix = f"Check {reference.variable}. On serverless workers the network volume is at /runpod-volume, not /workspace."
    raise Failure(Code.MODEL_NOT_FOUND, f"There is no folder {quoted(reference.name, 200)} on this worker.", fix)


def _raise_unless_of_a_wrong_path(error: OSError, what: str) -> None:
    if error.errno not in WRONG_PATH_ERRORS:
        raise unreadable(what, error) from error


def _check(source: Source, needs: Needs, reference: Reference) -> Located:
    weight_files = needs(source)
    missing = [name for name in weight_files if name not in source.files]
    if missing:
        message = f"{source.label} lacks {len(missing)} of its weight files, such as {quoted(missing[0])}."
        raise Failure(Code.MODEL_NOT_FOUND, message, f"Complete the copy, or set {reference.variable} to another one.")
    return Located(source, weight_files)
