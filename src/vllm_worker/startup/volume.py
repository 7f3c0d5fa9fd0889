"""The network volume during a start: whether it works, and how to do without it."""

import asyncio
import errno
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.values import unquote, variable_name
from vllm_worker.failures import Code, Failure
from vllm_worker.model import cache
from vllm_worker.tasks import in_own_thread

HANG_AFTER_S = 30
_LOOK_EVERY_S = 3
_CACHE_VARIABLES = (
    *("BASE_PATH", "DOWNLOAD_DIR", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE"),
    *("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH"),
)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_BROKEN = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.EREMOTEIO, errno.EHOSTDOWN, errno.EACCES, errno.EROFS)


@dataclass(eq=False)
class VolumeError(Exception):
    what: str  # completes "The volume ..."

    def as_failure(self, consequence: str) -> Failure:
        """Another host may well reach the volume."""
        fix = "Retry on another worker. If all fail, check the network volume."
        return Failure(Code.INTERNAL_ERROR, f"The volume {self.what}, and {consequence}", fix, may_pass_elsewhere=True)


@dataclass(frozen=True)
class Volume:
    folders: tuple[Path, ...]  # BASE_PATH, and RunPod's own place if that is another

    @classmethod
    def of(cls, deployment: Deployment) -> "Volume":
        base_path = deployment.settings.base_path
        if base_path in (None, cache.RUNPOD_VOLUME):
            return cls((cache.RUNPOD_VOLUME,))
        assert base_path
        return cls((base_path, cache.RUNPOD_VOLUME))

    def contains(self, path: Path | str) -> bool:
        return any(Path(path).is_relative_to(folder) for folder in self.folders)

    def holds_the_model(self, deployment: Deployment) -> bool:
        """A copy of a repo does not count, as that can be downloaded again."""
        return any(self.contains(reference.name) for reference in deployment.references if reference.is_path)

    def left_out_of_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Leaves out the variables that put a cache on the volume."""
        kept = {}
        for name, value in environ.items():
            is_on_it = variable_name(name) in _CACHE_VARIABLES and self.contains(unquote(value))
            if not is_on_it:
                kept[name] = value
        return kept

    def left_out_of(self, deployment: Deployment) -> Deployment:
        settings = deployment.settings.model_copy(update={"base_path": None})
        return replace(deployment, settings=settings, env=self.left_out_of_variables(deployment.env))

    async def may_be_there(self) -> bool:
        """Returns False only if there is plainly no volume, so that the trouble must be another disk's."""
        try:
            async with asyncio.timeout(_LOOK_EVERY_S):
                return await in_own_thread(lambda: any(_exists(folder) for folder in self.folders))
        except (TimeoutError, OSError):
            return True

    async def watch(self) -> NoReturn:
        """Raises VolumeError once it hangs. A call that is stuck on it cannot be interrupted, only left behind."""
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            try:
                async with asyncio.timeout(HANG_AFTER_S):
                    await in_own_thread(self._touch)
            except TimeoutError:
                raise VolumeError(f"has not answered for {HANG_AFTER_S} s") from None

    def _touch(self) -> None:
        """Only the time counts here. An error matters if it also meets the start itself."""
        for folder in self.folders:
            file = folder / f".vllm-worker-{os.urandom(6).hex()}"
            try:
                _write_and_read(file)
            except OSError:
                continue


def _exists(folder: Path) -> bool:
    """Raises the errors that Path.exists would hide."""
    try:
        folder.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _write_and_read(path: Path) -> None:
    with path.open("w+b", buffering=0) as file:
        try:
            file.write(b"?")
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # or the kernel would answer the read itself
            os.pread(file.fileno(), 1, 0)
        finally:
            path.unlink()


def is_full(error: BaseException) -> bool:
    return isinstance(error, Failure) and error.code == Code.DISK_FULL


def trouble_in(error: BaseException) -> VolumeError | None:
    """Returns what this error of a start may say about the volume. An error of a read names no file."""
    if isinstance(error, VolumeError):
        return error
    if is_full(error):
        return VolumeError("is full")
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, OSError) and link.errno in (*_FULL, *_BROKEN):
            return VolumeError(f"gives an error ({link.strerror})")
        link = link.__cause__ or link.__context__
    return None
