"""The Hugging Face Hub: a repository's listing, parts of its files, and whole files."""

import errno
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from vllm_worker.config.references import Reference
from vllm_worker.failures import Failure, quoted

T = TypeVar("T")

RETRY_PAUSES_S = (0.5, 1.0, 2.0, 4.0)
_TIMEOUT_S = 20

utils.disable_progress_bars()
for noisy in ("huggingface_hub", "httpx2"):  # they would log every URL, signed ones too
    logging.getLogger(noisy).setLevel(logging.ERROR)
# A cut connection loses the chunk in hand, and progress shows only whole chunks. The default is 10 MiB.
constants.DOWNLOAD_CHUNK_SIZE = 2**19


@dataclass(frozen=True)
class Repo:
    reference: Reference
    repo_id: str  # as the Hub spells it
    commit: str
    sizes: dict[str, int | None]  # mirrors list none
    token: str | None

    @classmethod
    def open(cls, reference: Reference, token: str | None) -> "Repo":
        def look_up() -> "Repo":
            info = hub.model_info(
                reference.name, revision=reference.revision, files_metadata=True, token=token, timeout=_TIMEOUT_S
            )
            sizes = {file.rfilename: file.size for file in info.siblings or ()}
            commit = info.sha
            # The listing of a gated repo is public, so only a file shows whether we may read it. A mirror's files
            # can also be of another commit than its listing.
            if probe := next((name for name in sizes if name.endswith((".json", ".gguf"))), None):
                url = hub.hf_hub_url(info.id, probe, revision=reference.revision)
                commit = hub.get_hf_file_metadata(url, token=token, timeout=_TIMEOUT_S).commit_hash or commit
            return cls(reference, info.id, str(commit), sizes, token)

        return _with_retries(look_up, reference, token)

    @property
    def label(self) -> str:
        return self.reference.name

    @property
    def files(self) -> frozenset[str]:
        return frozenset(self.sizes)

    def size_bytes(self, name: str) -> int:
        if self.sizes[name] is None:
            metadata = self._call(lambda: hub.get_hf_file_metadata(self._url(name), self.token, _TIMEOUT_S))
            self.sizes[name] = metadata.size
        return self.sizes[name] or 0

    def read(self, name: str, start: int, length: int) -> bytes:
        def get() -> bytes:
            headers = utils.build_hf_headers(token=self.token) | {"Range": f"bytes={start}-{start + length - 1}"}
            with hub.get_session().stream(
                "GET", self._url(name), headers=headers, follow_redirects=True, timeout=_TIMEOUT_S
            ) as response:
                if response.status_code == 416:
                    return b""
                utils.hf_raise_for_status(response)
                skip = 0 if response.status_code == 206 else start  # a server may ignore Range
                content = bytearray()
                for chunk in response.iter_bytes():
                    content += chunk
                    if skip + length < len(content):
                        break
                return bytes(content[skip : skip + length])

        return self._call(get) if length else b""

    def fetch(self, name: str, cache_root: Path) -> None:
        """The library locks the file against other workers, resumes a cut transfer, and renames it when whole."""
        self._call(
            lambda: hub.hf_hub_download(
                self.repo_id, name, revision=self.commit, cache_dir=cache_root, token=self.token
            )
        )

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.repo_id, name, revision=self.commit)

    def _call(self, call: Callable[[], T]) -> T:
        return _with_retries(call, self.reference, self.token)


def _with_retries(call: Callable[[], T], reference: Reference, token: str | None) -> T:
    pauses = iter(RETRY_PAUSES_S)
    while True:
        try:
            return call()
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
            failure = _explain(error, reference, token)
            pause_s = next(pauses, None)
            if not failure.retryable or pause_s is None:
                raise failure from error
        time.sleep(pause_s)


def _explain(error: BaseException, reference: Reference, token: str | None) -> Failure:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the library reports every failed look-up as a lost connection
    name, variable = quoted(reference.name, 200), reference.variable
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.RevisionNotFoundError):
        pin = {"MODEL_NAME": "MODEL_REVISION", "TOKENIZER_NAME": "TOKENIZER_REVISION"}.get(variable, variable)
        message = f"{name} has no revision {quoted(reference.revision)}."
        return Failure("revision_not_found", message, f"Set {pin} to one of its branches, tags or commits.")
    if isinstance(error, errors.GatedRepoError) or (status == 403 and not isinstance(error, errors.DisabledRepoError)):
        reason = "HF_TOKEN does not give access to it" if token else "HF_TOKEN is not set"
        fix = "Accept its terms on the Hub, and set HF_TOKEN to a token of that account that can read gated repos."
        return Failure("model_gated", f"{name} is gated or restricted, and {reason}.", fix)
    if status == 401 and token and not isinstance(error, errors.RepositoryNotFoundError):
        return Failure("model_gated", "The Hub rejected HF_TOKEN.", "Set HF_TOKEN to a valid token, or unset it.")
    if status in (401, 403, 404) and not isinstance(error, errors.RemoteEntryNotFoundError):
        fix = f"Check the spelling of {variable}. For a private repo, set HF_TOKEN to a token that can read it."
        return Failure("model_not_found", f"The Hub has no model {name} that this worker may see.", fix)
    if isinstance(error, errors.HFValidationError):
        return Failure("model_not_found", f"{name} is not a repo id.", f"Set {variable} to one such as org/name.")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(
        words in str(error) for words in ("No space left", "quota exceeded")
    ):
        fix = "Enlarge the container disk or the network volume."
        return Failure("disk_full", f"The disk filled up while {name} was downloading.", fix)
    cause = f"HTTP {status}" if status else type(error).__name__
    fix = "Retry later. A network volume or a baked image lets workers start without the Hub."
    return Failure("download_failed", f"The Hub did not deliver {name} ({cause}).", fix, {"cause": cause})
