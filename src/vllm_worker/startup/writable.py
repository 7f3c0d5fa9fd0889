"""The folders that a start must write to. A container with a read-only root, or another user, may have none."""

import errno
import os
import tempfile
from pathlib import Path

from vllm_worker.engine.installation import cache_home
from vllm_worker.failures import Code, Failure

_REFUSALS = (errno.EROFS, errno.EACCES, errno.EPERM)


def check() -> None:
    """Raises Failure. A disk that is full or broken is another matter, and is met where it is used."""
    fixes = {
        Path("/tmp"): "Mount a writable folder at /tmp, as with docker run --tmpfs /tmp:exec.",
        cache_home().parent: "Set HOME to a writable folder, such as /tmp.",
    }
    if os.environ.get("XDG_CACHE_HOME"):
        fixes[cache_home().parent] = "Set XDG_CACHE_HOME to a writable folder."

    refused = [folder for folder in fixes if _refuses_files(folder)]
    if refused:
        message = f"The worker cannot write to {' and '.join(map(str, refused))}, where vLLM keeps sockets and kernels."
        raise Failure(Code.INVALID_CONFIG, message, " ".join(fixes[folder] for folder in refused))


def _refuses_files(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.errno in _REFUSALS
    return False
