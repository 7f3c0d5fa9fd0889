"""Finds an adapter in LORA_SOURCES, checks it and fetches it.

vLLM reads an adapter again whenever its slots have dropped it, and dies if the files have changed or gone. So it only
ever gets a private copy, of nothing but the config and the safetensors.
"""

import re
import shutil
import stat
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.config.references import Reference
from vllm_worker.config.values import parse_list
from vllm_worker.failures import Code, Failure, Fault, quoted
from vllm_worker.model.adapter_weights import CONFIG, WEIGHTS, made_ready
from vllm_worker.model.adapters import MERGE
from vllm_worker.model.download import Downloader
from vllm_worker.model.locate import WRONG_PATH_ERRORS, Located
from vllm_worker.model.parts import Metadata, refusal_of_an_adapter
from vllm_worker.model.source import Folder, Source

if TYPE_CHECKING:
    from vllm_worker.model.hub import Repo

_NAME = re.compile(r"(?P<path>\w[\w.-]*(/\w[\w.-]*){0,4})([:@](?P<revision>\w[\w.-]*))?", re.ASCII)
_LONGEST_NAME = 300
_OF_ITS_FORMAT = ("tokenizer_config.json", "chat_template.jinja")


@dataclass(frozen=True)
class AdapterStore:
    deployment: Deployment
    metadata: Metadata
    options: Options

    def find(self, name: str) -> Source | None:
        """Returns None if no source has it. Blocks, and raises Failure or OSError."""
        parts = _parts_of(name)
        if parts is None:
            return None
        for source in self._sources:
            found: Source | None = None
            if _is_folder(source):
                found = _in_folder(Path(source).expanduser(), name)
            elif _is_owner_of(source, parts):
                found = self._on_hub(parts)
            if found:
                return found
        return None

    def may_ask_the_hub(self, name: str) -> bool:
        parts = _parts_of(name)
        return parts is not None and any(_is_owner_of(source, parts) for source in self._sources)

    @property
    def _sources(self) -> list[str]:
        return parse_list(self.deployment.settings.lora_sources or "")

    def fetch(self, name: str, source: Source, folder: Path) -> Path:
        if isinstance(source, Folder):
            copy = folder / "copy"
            copy.mkdir(parents=True)
            for file in (CONFIG, WEIGHTS):
                shutil.copyfile(source.path / file, copy / file)
        else:
            downloader = Downloader([folder], self.deployment.settings.vllm_startup_timeout)
            copy = downloader.folder_of(Located(_only(source, (CONFIG, WEIGHTS)), [WEIGHTS]))
        try:
            return made_ready(copy, folder / "renamed", self.metadata.layout, self.options)
        except ValueError as reason:
            raise unusable(name, str(reason)) from None

    def _on_hub(self, parts: re.Match[str]) -> Source | None:
        from vllm_worker.model.hub import Repo  # slow to import

        path = parts["path"].lower()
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
        return repo

    def check(self, name: str, source: Source) -> None:
        """Reads no weights. Raises Failure."""
        if not source.files >= {CONFIG, WEIGHTS}:
            raise unusable(name, f"it needs {CONFIG} and {WEIGHTS}, as only safetensors are loaded")
        refusal = refusal_of_an_adapter(source, self.deployment, self.metadata, self.options.get("max_lora_rank", 0))
        if refusal:
            raise unusable(name, *refusal)


def _only(source: Source, names: tuple[str, ...]) -> Source:
    repo = cast("Repo", source)
    return replace(repo, sizes={name: repo.sizes[name] for name in names})


def _parts_of(name: str) -> re.Match[str] | None:
    if len(name) > _LONGEST_NAME or ".." in name:
        return None
    return _NAME.fullmatch(name)


def _is_folder(source: str) -> bool:
    return source.startswith(("/", "./", "~"))


def _is_owner_of(source: str, parts: re.Match[str]) -> bool:
    """A source on the Hub is an owner, the URL of one, or a single repo."""
    path = parts["path"].lower()
    if _is_folder(source) or path.count("/") != 1:
        return False
    owner = source.rstrip("/*").lower()
    if "://" in owner:
        owner = owner.rpartition("/")[2]
    return owner in (path, path.partition("/")[0])


def version_of(source: Source) -> object:
    if isinstance(source, Folder):
        files = [(source.path / name).stat() for name in sorted(source.files)]
        return source.path, [(file.st_size, file.st_mtime_ns) for file in files]
    return getattr(source, "commit", None)


def size_bytes(source: Source) -> int:
    return source.size_bytes(WEIGHTS)


def _in_folder(root: Path, name: str) -> Folder | None:
    """A link that leads out of the source is not followed."""
    present = {file for file in (CONFIG, WEIGHTS, *_OF_ITS_FORMAT) if _is_file(root / name / file)}
    if present.isdisjoint((CONFIG, WEIGHTS)):
        return None
    if not all((root / name / file).resolve().is_relative_to(root.resolve()) for file in present):
        return None
    return Folder(root / name, name, frozenset(present))


def _is_file(path: Path) -> bool:
    """An error of the volume is raised, as it does not mean that the file is gone."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        if error.errno in WRONG_PATH_ERRORS:
            return False
        raise


def unusable(
    name: str, reason: str, fix: str = f"Name a LoRA adapter of this endpoint's model. Or: {MERGE}"
) -> Failure:
    return Failure(Code.INVALID_REQUEST, f"The adapter {quoted(name)} cannot be served: {reason}.", fix, param="model")


def as_the_requests(name: str, failure: Failure) -> Failure:
    """What would be the deployment's fault for a model is one request's for an adapter."""
    if failure.code == Code.DISK_FULL:
        return replace(failure, may_pass_elsewhere=True)
    return unusable(name, failure.message.rstrip(".")) if failure.fault is Fault.DEPLOYMENT else failure
