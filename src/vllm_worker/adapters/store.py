"""Finds an adapter in LORA_SOURCES, checks it and fetches it.

vLLM reads an adapter again whenever its slots have dropped it, and dies if the files have changed or gone. So it only
ever gets a private copy, of nothing but the config and the safetensors.
"""

import contextlib
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.config.references import Reference
from vllm_worker.config.values import parse_list
from vllm_worker.failures import Code, Failure, Fault, quoted
from vllm_worker.model.adapter_weights import CONFIG, WEIGHTS, Layout, made_ready
from vllm_worker.model.adapters import lora_rank, misfit, other_base, unsupported_feature
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.model.download import Downloader
from vllm_worker.model.locate import Located
from vllm_worker.model.source import Folder, Source, read_json
from vllm_worker.model.weights import read_tensors

_NAME = re.compile(r"(?P<path>\w[\w.-]*(/\w[\w.-]*){0,4})([:@](?P<revision>\w[\w.-]*))?", re.ASCII)
_LONGEST_NAME = 300


@dataclass(frozen=True)
class AdapterStore:
    deployment: Deployment
    checkpoint: Checkpoint
    options: Options
    layout: Layout | None

    def find(self, name: str) -> Source | None:
        """Returns None if no source has it. Blocks, and raises Failure."""
        parts = _NAME.fullmatch(name) if len(name) <= _LONGEST_NAME and ".." not in name else None
        if parts is None:
            return None
        for source in parse_list(self.deployment.settings.lora_sources or ""):
            is_folder = source.startswith(("/", "./", "~"))
            found = _in_folder(Path(source).expanduser(), name) if is_folder else self._on_hub(source, parts)
            if found:
                return found
        return None

    def fetch(self, name: str, source: Source, folder: Path) -> Path:
        if isinstance(source, Folder):
            copy = folder / "copy"
            copy.mkdir(parents=True)
            for file in (CONFIG, WEIGHTS):
                shutil.copyfile(source.path / file, copy / file)
        else:
            downloader = Downloader([folder], self.deployment.settings.vllm_startup_timeout)
            copy = downloader.folder_of(Located(source, [WEIGHTS]))
        try:
            return made_ready(copy, folder / "renamed", self.layout, self.options)
        except ValueError as reason:
            raise unusable(name, str(reason)) from None

    def _on_hub(self, typed_owner: str, parts: re.Match[str]) -> Source | None:
        from vllm_worker.model.hub import Repo  # slow to import

        owner = typed_owner.rstrip("/*").rpartition("/")[2] if "://" in typed_owner else typed_owner.rstrip("/*")
        path = parts["path"].lower()
        if path.count("/") != 1 or owner.lower() not in (path, path.partition("/")[0]):
            return None
        token = self.deployment.settings.hf_token
        reference = Reference(parts["path"], "LORA_SOURCES", revision=parts["revision"])
        try:
            repo = Repo.open(reference, token.get_secret_value() if token else None)
        except Failure as failure:
            if failure.code == Code.MODEL_NOT_FOUND:
                return None
            raise
        if repo.repo_id.lower().partition("/")[0] != path.partition("/")[0]:  # it has moved to another owner
            return None
        return cast(
            Source,
            replace(repo, sizes={name: size for name, size in repo.sizes.items() if name in (CONFIG, WEIGHTS)}),
        )

    def check(self, name: str, source: Source) -> str | None:
        """Reads no weights. Raises Failure, or may return a warning."""
        if not source.files >= {CONFIG, WEIGHTS}:
            raise unusable(name, f"it needs {CONFIG} and {WEIGHTS}, as only safetensors are loaded")
        config = read_json(source, CONFIG)
        most_rank = self.options.get("max_lora_rank", 0)
        reason = unsupported_feature(config)
        if lora_rank(config) > most_rank:
            reason = reason or f"its rank is {lora_rank(config)}, and MAX_LORA_RANK is {most_rank}"
        tensors = {} if reason else {tensor.name: tensor.shape for tensor in read_tensors(source, [WEIGHTS])}
        reason = reason or misfit(tensors, self.checkpoint.shape, most_rank)
        if reason:
            raise unusable(name, reason)

        model = self.deployment.model
        # The name of a folder says nothing about the model in it.
        base = other_base(config, [] if model.is_path else [model.name, *self.deployment.served_names])
        return base and f"The adapter {quoted(name)} fits this model, but {base}."


def version_of(source: Source) -> object:
    if isinstance(source, Folder):
        stats = [(source.path / name).stat() for name in sorted(source.files)]
        return source.path, [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return getattr(source, "commit", None)


def size_bytes(source: Source) -> int:
    return source.size_bytes(WEIGHTS)


def _in_folder(root: Path, name: str) -> Folder | None:
    """A link that leads out of the source is not followed."""
    with contextlib.suppress(OSError, RuntimeError):
        present = {file for file in (CONFIG, WEIGHTS) if (root / name / file).is_file()}
        if CONFIG in present and all((root / name / file).resolve().is_relative_to(root.resolve()) for file in present):
            return Folder(root / name, name, frozenset(present))
    return None


def unusable(name: str, reason: str) -> Failure:
    fix = "Name a LoRA adapter of this endpoint's model, or merge this one into its model."
    return Failure(Code.INVALID_REQUEST, f"The adapter {quoted(name)} cannot be served: {reason}.", fix, param="model")


def as_the_requests(name: str, failure: Failure) -> Failure:
    """What would be the deployment's fault for a model is one request's for an adapter."""
    if failure.code == Code.DISK_FULL:
        return replace(failure, may_pass_elsewhere=True)
    return unusable(name, failure.message.rstrip(".")) if failure.fault is Fault.DEPLOYMENT else failure
