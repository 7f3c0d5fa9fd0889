"""Finds what a reference names: a complete copy on disk if there is one, else on the Hub."""

import contextlib
import errno
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.front_end import is_on
from vllm_worker.config.references import Reference
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.logs import log
from vllm_worker.model import cache
from vllm_worker.model.files import holds_a_model, model_folders, shapes_answers, wanted_files
from vllm_worker.model.source import Folder, ObjectStore, Source, Subfolder, names_in, unreadable

# Gives the weight files that a source should have. Raises Failure if the source cannot serve.
Needs = Callable[[Source], list[str]]

WRONG_PATH_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_MOST_CHOICES = 20


@dataclass(frozen=True)
class Located:
    whole: Source  # the repo, or the folder that was named
    weight_files: list[str]  # by their names in `source`
    folder: str = ""  # of the whole, in which the part lies
    commit: str | None = None
    copy: Path | None = None  # the snapshot on disk that a download should mend

    @functools.cached_property
    def source(self) -> Source:
        return Subfolder(self.whole, self.folder) if self.folder else self.whole

    @property
    def files(self) -> list[str]:
        """Those that are fetched, by their names in the whole."""
        return self.wanted_among(self.whole.files)

    def wanted_among(self, names: Collection[str]) -> list[str]:
        return self.in_the_whole(wanted_files(names_in(self.folder, names), self.weight_files))

    def in_the_whole(self, names: Collection[str]) -> list[str]:
        return [f"{self.folder}/{name}" if self.folder else name for name in names]


def locate(
    reference: Reference, needs: Needs, deployment: Deployment, roots: list[Path], *, distrust: bool = False
) -> Located:
    """With `distrust`, a copy's bytes are checked against their hashes, which takes as long as reading it."""
    if reference.in_object_store:
        return Located(ObjectStore(reference.name), [])
    if reference.is_path:
        folder = _folder(reference)
        return _check(folder, needs, reference, folder.files)

    is_offline = is_on(deployment.env, "HF_HUB_OFFLINE")
    token = deployment.settings.hf_token.get_secret_value() if deployment.settings.hf_token else None
    snapshots = list(cache.snapshots(reference, roots))
    can_have_moved = not (is_offline or cache.is_a_commit(reference.revision) or _is_baked(snapshots, deployment))
    if snapshots and can_have_moved:
        snapshots = _of_the_branchs_head(snapshots, reference, roots, token)

    broken = None
    for snapshot in snapshots:
        copy = _copy_in(snapshot, needs, reference)
        if copy is None:
            continue
        condition = cache.condition(snapshot, copy.files, copy.wanted_among, by_hash=distrust)
        if condition == "whole" or is_offline:
            return copy
        if condition == "unknown":
            return _completed(copy, snapshot, needs, reference, token)
        broken = broken or snapshot
    if is_offline:
        message = f"There is no complete copy of {quoted(reference.label, 200)} on disk, and HF_HUB_OFFLINE is set."
        raise Failure(Code.MODEL_NOT_FOUND, message, f"Unset HF_HUB_OFFLINE, or check {reference.variable}.")
    return _on_the_hub(reference, needs, token, broken)


def _is_baked(snapshots: list[Path], deployment: Deployment) -> bool:
    """An image's copy is its pin. worker-vllm's images keep theirs in the usual cache."""
    in_the_image = any(each.is_relative_to(deployment.settings.baked_model_dir) for each in snapshots)
    return in_the_image or deployment.is_baked


def _of_the_branchs_head(
    snapshots: list[Path], reference: Reference, roots: list[Path], token: str | None
) -> list[Path]:
    """A worker with no copy would get the head, so one with a copy must too. Without the Hub, the copy serves."""
    from vllm_worker.model.hub import Repo  # slow to import, and a pinned copy does without it

    head = Repo.open_briefly(reference, reference.revision, token)
    if head and head.commit != snapshots[0].name:
        try:
            head = Repo.open(reference, token)
        except Failure as failure:  # such as a gated repo, and no token
            log.warning(
                "%s has a newer commit than its copy, which is served all the same. %s", reference.name, failure
            )
            return snapshots
    if head is None or head.commit == snapshots[0].name:
        return snapshots
    return list(cache.snapshots(replace(reference, revision=head.commit), roots))


def _copy_in(snapshot: Path, needs: Needs, reference: Reference) -> Located | None:
    """Returns None for a partial copy, which a download will complete."""
    try:
        folder = Folder.scan(snapshot, reference.name)
        listing = cache.listing_of(snapshot, folder.files)
        return replace(_check(folder, needs, reference, listing), commit=snapshot.name)
    except Failure as failure:
        if failure.retryable:
            raise
    except OSError as error:
        _raise_unless_of_a_wrong_path(error, str(snapshot))
    return None


def _on_the_hub(reference: Reference, needs: Needs, token: str | None, broken: Path | None) -> Located:
    from vllm_worker.model.hub import Repo

    if broken:
        log.warning("The copy of %s in %s differs from the Hub's, and is mended.", reference.name, broken)
    repo = (broken and Repo.open_briefly(reference, broken.name, token)) or Repo.open(reference, token)
    found = _check(repo, needs, reference, repo.files)
    return replace(found, commit=repo.commit, copy=broken if broken and broken.name == repo.commit else None)


def _completed(copy: Located, snapshot: Path, needs: Needs, reference: Reference, token: str | None) -> Located:
    """Only the Hub's listing shows whether a copy with no record lacks a file. Without the Hub, it serves as it is."""
    from vllm_worker.model.hub import Repo

    repo = Repo.open_briefly(reference, snapshot.name, token)
    if repo is None or repo.commit != snapshot.name:
        return copy
    has_no_ref = not (snapshot.parents[1] / "refs/main").exists()
    if reference.revision is None and has_no_ref:  # with a record, it would from now on be taken for a pinned commit
        with contextlib.suppress(OSError):
            cache.write_ref(snapshot.parents[1], None, snapshot.name)
    wanted = copy.wanted_among(repo.files)
    lacking = [name for name in wanted if not cache.is_there(snapshot / name, repo.sizes[name])]
    if not lacking:
        cache.record(snapshot, repo.files, checked=wanted)
        return copy
    log.warning("The copy of %s lacks %d files, such as %s.", reference.name, len(lacking), quoted(lacking[0]))
    try:
        return replace(_check(repo, needs, reference, repo.files), commit=repo.commit, copy=snapshot)
    except Failure as failure:  # such as a gated repo, and no token
        needed = [name for name in names_in(copy.folder, lacking) if shapes_answers(name)]
        if needed:
            raise replace(failure, message=f"The copy on disk lacks {quoted(min(needed))}. {failure.message}") from None
        return copy


def _folder(reference: Reference) -> Folder:
    try:
        path = Path(reference.name).expanduser().absolute()
        if path.is_file() and path.suffix == ".gguf":
            return Folder.scan(path.parent, reference.name)
        if path.is_file() and path.name in ("config.json", "adapter_config.json"):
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


def _check(whole: Source, needs: Needs, reference: Reference, listing: Collection[str] | None) -> Located:
    """`listing` has the names of all its files, if they are known. A copy may hold only some."""
    found = Located(whole, [], _chosen_folder(whole, reference, listing))
    source = found.source
    weight_files = needs(source)
    missing = [name for name in weight_files if name not in source.files]
    if missing:
        message = f"{source.label} lacks {len(missing)} of its weight files, such as {quoted(missing[0])}."
        raise Failure(Code.MODEL_NOT_FOUND, message, f"Complete the copy, or set {reference.variable} to another one.")
    return replace(found, weight_files=weight_files)


def _chosen_folder(whole: Source, reference: Reference, listing: Collection[str] | None) -> str:
    """A trainer's output may have its model only in a folder. Of several, none is the obvious one."""
    if listing is None:
        return reference.folder
    names = names_in(reference.folder, listing)
    if not names and reference.folder:
        message = f"{whole.label} has no folder {quoted(reference.folder)}."
        raise _with_choices(Code.MODEL_NOT_FOUND, message, whole, model_folders(listing), reference)
    is_a_tokenizer = reference.variable == "TOKENIZER_NAME" and "tokenizer_config.json" in names
    if holds_a_model(names) or reference.gguf_file or is_a_tokenizer:
        return reference.folder

    folders = ["/".join(filter(None, (reference.folder, folder))) for folder in model_folders(names)]
    if folders[1:]:
        message = f"{reference.label} holds {len(folders)} models or adapters, each in a folder."
        raise _with_choices(Code.INVALID_CONFIG, message, whole, folders, reference)
    return folders[0] if folders else reference.folder


def _with_choices(code: Code, message: str, whole: Source, folders: list[str], reference: Reference) -> Failure:
    choices = [Subfolder(whole, folder).label for folder in folders] or [whole.label]
    fix = f"Set {reference.variable} to one of: {', '.join(choices[-_MOST_CHOICES:])}."
    return Failure(code, message, fix, {"choices": choices})
