"""vLLM's caches for one deployment, kept on the network volume between workers.

vLLM only ever works on the container's disk. The volume holds one zip for each GPU type, vLLM version and plan, which
is replaced by a rename and checked by its CRCs. So a damaged one costs no more than one compile.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vllm_worker.config.flags import Options
from vllm_worker.engine.protocol import is_portable
from vllm_worker.logs import log

KV_SIZES = "kv_sizes"  # in the compile cache, which is already one for each card, vLLM and plan


# The rest of vLLM's cache is about one host, or is in the image already.
TORCHS_FOLDER = "torch_compile_cache"
_COMPILED = (TORCHS_FOLDER, "deep_gemm", "flashinfer_autotune_cache", "triton", "flashinfer", "cuda", KV_SIZES)
FOLDER = "vllm-cache"  # on the volume, and beside a baked model
_FLASHINFER_CUBINS = Path.home() / ".cache/flashinfer/cubins"
_DAMAGE = (OSError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, NotImplementedError)
_ABANDONED_AFTER_S = 120  # a live writer adds to its draft far more often


@dataclass
class CompileCache:
    root: Path  # the engine's VLLM_CACHE_ROOT
    archive: Path | None
    _files_in_archive: frozenset[Path] = frozenset()
    _draft: Path | None = None
    baked: Path | None = None  # a copy of the archive, in the image
    _is_abandoned: bool = field(default=False, init=False)

    @classmethod
    def of(
        cls, local: Path, volume: Path | None, gpu: str, version: str, options: Options, baked_dir: Path | None = None
    ) -> "CompileCache":
        machine = re.sub(r"[^\w.]+", "-", f"{gpu}-vllm-{version}")
        # A busy GPU or an OOM changes these two, and vLLM's own keys leave them out.
        relevant = {k: v for k, v in options.items() if k not in ("gpu_memory_utilization", "kv_cache_memory_bytes")}
        plan = hashlib.sha256(json.dumps(relevant, sort_keys=True).encode()).hexdigest()[:16]
        name = Path(FOLDER, machine, f"{plan}.zip")
        archive = None
        if volume and volume.is_dir():
            archive = volume / name
        return cls(local / machine / plan, archive, baked=baked_dir and baked_dir / name)

    @property
    def is_shared(self) -> bool:
        """Says whether other workers use it too."""
        return bool(self.archive or (self.baked and self.baked.is_file()))

    @property
    def stored(self) -> Path | None:
        for path in (self.archive, self.baked):
            if path and path.is_file():
                return path
        return None

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """They gather the compilers' caches under the root, but for those that the user has placed."""
        ours = {"TRITON_CACHE_DIR": self.root / "triton", "FLASHINFER_WORKSPACE_BASE": self.root / "flashinfer"}
        ours["CUDA_CACHE_PATH"] = self.root / "cuda"  # on Blackwell, the driver compiles FlashAttention from PTX
        if _FLASHINFER_CUBINS.is_dir():  # the image's own must stay in sight
            ours["FLASHINFER_CUBIN_DIR"] = _FLASHINFER_CUBINS
        unset = {name: str(path) for name, path in ours.items() if not environ.get(name)}
        return unset | {"VLLM_CACHE_ROOT": str(self.root)}

    def link_kernels(self, prebuilt: Path) -> None:
        """Triton finds a kernel by one small file, which holds the paths of the others."""
        with contextlib.suppress(OSError):
            for group in prebuilt.glob("*/__grp__*"):
                link = self.root / "triton" / group.relative_to(prebuilt)
                link.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(group, link)

    def unlink_kernels(self, prebuilt: Path) -> None:
        """The links may also have come with the archive."""
        for link in self.root.glob("triton/*/__grp__*"):
            with contextlib.suppress(OSError):
                if str(prebuilt) in link.read_text():
                    link.unlink()

    def restore(self, registry_cache: Path) -> None:
        with contextlib.suppress(OSError):
            if not (self.root / registry_cache.name).exists():
                _copy_portable(registry_cache, self.root / registry_cache.name)
        source = self.stored
        if source is None:
            return
        _remove_abandoned(source.parent)
        try:
            self._extract(source)
            self._files_in_archive = self._files()
            log.info("Restored the compile cache from %s.", source)
        except _DAMAGE:
            if self._is_abandoned:
                return
            log.warning("The compile cache %s is damaged; compiling afresh.", source)
            self.discard()

    def abandon_restore(self) -> None:
        """Another thread is stuck in `restore`. Should it go on, it must not write under a running engine."""
        self._is_abandoned = True
        if self.archive:
            self.discard()

    def discard(self) -> None:
        for folder in _COMPILED:
            shutil.rmtree(self.root / folder, ignore_errors=True)
        self._files_in_archive = frozenset()

    def publish(self) -> None:
        files = self._files()
        if self.archive is None or files <= self._files_in_archive:
            return
        draft = self.archive.with_suffix(f".{os.urandom(6).hex()}.part")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(draft.parent)
            self._draft = draft
            with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
                for file in files:
                    archive.write(file, file.relative_to(self.root))
            shutil.move(draft, self.archive, shutil.copyfile)  # which copies on a volume that cannot rename
            self._files_in_archive = files
        except OSError as error:
            log.warning("The compile cache was not saved to the volume (%s).", error.strerror)
            self.abandon_draft()

    def abandon_draft(self) -> None:
        """Cleans up after an exit in the midst of `publish`."""
        if self._draft:
            with contextlib.suppress(OSError):
                self._draft.unlink()

    def _extract(self, source: Path) -> None:
        with zipfile.ZipFile(source) as archive:
            for member in archive.infolist():
                if self._is_abandoned:
                    return
                written_s = time.mktime((*member.date_time, 0, 0, -1))
                file = archive.extract(member, self.root)
                os.utime(file, (written_s, written_s))  # ninja rebuilds what looks newer

    def _files(self) -> frozenset[Path]:
        paths: list[Path] = []
        for folder in _COMPILED:
            for place, _, names in os.walk(self.root / folder):
                paths += [Path(place, name) for name in names]
        return frozenset(path for path in paths if _is_lasting(path))


def _copy_portable(source: Path, target: Path) -> None:
    shutil.copytree(
        source,
        target,
        ignore=lambda _, names: [name for name in names if not is_portable(name)],
        copy_function=shutil.copyfile,
    )


def _is_lasting(path: Path) -> bool:
    return path.is_file() and not path.parent.name.startswith("tmp.") and path.suffix not in (".log", ".lock")


def _remove_abandoned(folder: Path) -> None:
    """The drafts of workers that were killed."""
    for draft in folder.glob(f"*.{'[0-9a-f]' * 12}.part"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_S:
                draft.unlink()
