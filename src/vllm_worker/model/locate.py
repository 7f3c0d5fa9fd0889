"""Finds what a reference names: a complete copy on disk if there is one, else on the Hub."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.references import Reference
from vllm_worker.failures import Failure, quoted
from vllm_worker.model import cache
from vllm_worker.model.source import Folder, Source

# Gives the weight files that a source should have. Raises Failure if the source cannot serve.
Needs = Callable[[Source], list[str]]


@dataclass(frozen=True)
class Located:
    source: Source
    weight_files: list[str]


def locate(reference: Reference, needs: Needs, deployment: Deployment, roots: list[Path]) -> Located:
    if reference.is_path:
        return _check(_folder(reference), needs, reference)
    for snapshot in cache.snapshots(reference, roots):
        try:
            return _check(Folder.scan(snapshot, reference.name), needs, reference)
        except Failure:
            continue  # a partial copy, which the download will complete
    if deployment.env.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        message = f"There is no complete copy of {quoted(reference.name, 200)} on disk, and HF_HUB_OFFLINE is set."
        raise Failure("model_not_found", message, f"Unset HF_HUB_OFFLINE, or check {reference.variable}.")

    from vllm_worker.model.hub import Repo  # slow to import, and a copy on disk does without it

    token = deployment.settings.hf_token
    return _check(Repo.open(reference, token.get_secret_value() if token else None), needs, reference)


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
    except (OSError, ValueError, RuntimeError):
        pass
    fix = f"Check {reference.variable}. On serverless workers the network volume is at /runpod-volume, not /workspace."
    raise Failure("model_not_found", f"There is no folder {quoted(reference.name, 200)} on this worker.", fix)


def _check(source: Source, needs: Needs, reference: Reference) -> Located:
    weight_files = needs(source)
    if missing := [name for name in weight_files if name not in source.files]:
        message = f"{source.label} lacks {len(missing)} of its weight files, such as {quoted(missing[0])}."
        raise Failure("model_not_found", message, f"Complete the copy, or set {reference.variable} to another one.")
    return Located(source, weight_files)
