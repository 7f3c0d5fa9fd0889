"""The Hugging Face Hub: a repository's listing, parts of its files, and whole files."""

import errno
import logging
import random
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors, file_download, utils

from vllm_worker.config.references import Reference
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.logs import log
from vllm_worker.model import unfinished
from vllm_worker.model.source import withheld

T = TypeVar("T")

RETRY_PAUSES_S = (0.5, 1.0, 2.0, 4.0)
_TIMEOUT_S = 20
_BRIEF_TIMEOUT_S = 3  # less than vLLM's imports take, so a Hub that is out of reach delays no start
_MOST_RATE_LIMIT_WAIT_S = 420  # the Hub's window is five minutes
_MAX_COPIES_LISTED = 500  # most are GGUF
_ERRORS = (httpx2.HTTPError, OSError, RuntimeError, ValueError, TypeError, KeyError)

utils.disable_progress_bars()
for noisy in ("huggingface_hub", "httpx2"):  # they would log every URL, signed ones too
    logging.getLogger(noisy).setLevel(logging.ERROR)
# A cut connection loses the chunk in hand, and progress shows only whole chunks. The default is 10 MiB.
constants.DOWNLOAD_CHUNK_SIZE = 2**19
file_download.WeakFileLock = unfinished.turn_to_download  # type: ignore[assignment]


@dataclass(frozen=True)
class Repo:
    reference: Reference
    repo_id: str  # as the Hub spells it
    commit: str
    sizes: dict[str, int | None]  # mirrors list none
    token: str | None
    hashes: dict[str, str] = field(default_factory=dict)  # as far as they are listed
    _reads: dict[tuple[str, int, int], bytes] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def open_briefly(cls, reference: Reference, revision: str | None, token: str | None) -> "Repo | None":
        """Makes one request only. If that fails, the copy on disk will have to do."""
        try:
            info = hub.model_info(
                reference.name, revision=revision, files_metadata=True, token=token, timeout=_BRIEF_TIMEOUT_S
            )
        except _ERRORS:
            return None
        return cls._listed(reference, info, info.sha, token) if info.sha else None

    @classmethod
    def _listed(cls, reference: Reference, info: hub.ModelInfo, commit: str, token: str | None) -> "Repo":
        files = info.siblings or ()
        hashes = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
        known = {name: digest for name, digest in hashes.items() if digest and info.sha == commit}
        return cls(reference, info.id, commit, {file.rfilename: file.size for file in files}, token, known)

    @classmethod
    def open(cls, reference: Reference, token: str | None) -> "Repo":
        def look_up() -> "Repo":
            info = hub.model_info(
                reference.name, revision=reference.revision, files_metadata=True, token=token, timeout=_TIMEOUT_S
            )
            names = [file.rfilename for file in info.siblings or ()]
            commit = info.sha
            # The listing of a gated repo is public, so only a file shows whether we may read it. A mirror's files
            # can also be of another commit than its listing.
            probe = _file_to_probe(names, reference.folder)
            if probe:
                url = hub.hf_hub_url(info.id, probe, revision=reference.revision)
                commit = hub.get_hf_file_metadata(url, token=token, timeout=_TIMEOUT_S).commit_hash or commit
            return cls._listed(reference, info, str(commit), token)

        return _with_retries(look_up, reference, token)

    @property
    def label(self) -> str:
        return self.reference.name

    @property
    def files(self) -> frozenset[str]:
        return frozenset(self.sizes)

    def size_bytes(self, name: str) -> int:
        if self.sizes[name] is None:
            metadata = self._call(lambda: hub.get_hf_file_metadata(self._url(name), self.token, _TIMEOUT_S), name)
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

        if length and (name, start, length) not in self._reads:
            self._reads[name, start, length] = self._call(get, name)
        return self._reads.get((name, start, length), b"")

    def give_up_xet(self) -> bool:
        """Later downloads take plain HTTP, unless the repo has a file that is too large for that."""
        if any((size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE for size in self.sizes.values()):
            return False
        constants.HF_HUB_DISABLE_XET = True
        return True

    def fetch(self, name: str, cache_root: Path) -> None:
        """The library resumes a cut transfer, and renames the file when it is whole."""

        def download() -> None:
            hub.hf_hub_download(self.repo_id, name, revision=self.commit, cache_dir=cache_root, token=self.token)

        def download_by_either_way() -> None:
            try:
                download()
            except Exception as error:
                functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
                if "xet_get" not in functions or not self.give_up_xet():
                    raise
                log.warning("Xet did not deliver %s, so it comes by plain HTTP.", quoted(name))
                download()

        self._call(download_by_either_way, name)

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.repo_id, name, revision=self.commit)

    def _call(self, call: Callable[[], T], file: str) -> T:
        return _with_retries(call, self.reference, self.token, file)


def _file_to_probe(names: list[str], folder: str) -> str | None:
    """A mirror may list files that it does not serve, so this is one that the start needs."""
    in_the_folder = [name for name in names if name.startswith(folder)] or names
    for wanted in ("config.json", "params.json", "adapter_config.json", "tokenizer_config.json"):
        found = [name for name in in_the_folder if name.rpartition("/")[2] == wanted]
        if found:
            return min(found, key=len)
    return next((name for name in in_the_folder if name.endswith((".json", ".gguf"))), None)


def needs_a_token(reference: Reference) -> bool | None:
    """Asks as a worker with no HF_TOKEN would. Returns None if the Hub does not say."""
    try:
        url = hub.hf_hub_url(reference.name, "config.json", revision=reference.revision)
        hub.get_hf_file_metadata(url, token=False, timeout=_BRIEF_TIMEOUT_S)
    except _ERRORS as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        return {401: True, 403: True, 404: False}.get(status or 0)
    return False


def quantized_copies(repo_id: str, token: str | None) -> list[str]:
    """Returns the repos that name this one as their base, the most downloaded first. It asks once, and briefly."""
    query: dict[str, str | int] = {
        "filter": f"base_model:quantized:{repo_id}",
        "sort": "downloads",
        "limit": _MAX_COPIES_LISTED,
    }
    headers = utils.build_hf_headers(token=token)
    try:  # not by list_models, which has no time limit
        response = hub.get_session().get(
            f"{constants.ENDPOINT}/api/models", params=query, headers=headers, timeout=_BRIEF_TIMEOUT_S
        )
        return [str(model["id"]) for model in response.raise_for_status().json()]
    except _ERRORS:
        return []


def forget_connections() -> None:
    """Later requests get a new client. The library's own `close_session` would cut off a download that is well."""
    utils._http._GLOBAL_CLIENT = None


def public_url(repo_id: str) -> str:
    """Returns its page on the Hub itself, whatever mirror this machine uses."""
    return f"{constants.HUGGINGFACE_CO_URL_HOME}{repo_id}"


def _with_retries(call: Callable[[], T], reference: Reference, token: str | None, file: str | None = None) -> T:
    pauses = iter(RETRY_PAUSES_S)
    patience_s = float(_MOST_RATE_LIMIT_WAIT_S)
    while True:
        try:
            return call()
        except _ERRORS as raised:
            error = _first_cause(raised)
            if file and isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
                raise withheld(file, reference.name) from raised
            failure = _explain(error, reference, token)
            reset_s = _rate_limit_reset_s(error)
            pause_s = reset_s if reset_s and reset_s <= patience_s else next(pauses, None)
            if not failure.retryable or pause_s is None:
                raise failure from raised
        if pause_s == reset_s:
            log.warning("The Hub's rate limit is reached; waiting %.0f s for its reset.", pause_s)
        patience_s -= pause_s
        time.sleep(pause_s * random.uniform(1, 1.2))  # so that an endpoint's workers do not all return at once


def _first_cause(error: BaseException) -> BaseException:
    """The library reports every failed look-up as a lost connection."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _rate_limit_reset_s(error: BaseException) -> float | None:
    if not (isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 429):
        return None
    limit = utils.parse_ratelimit_headers(error.response.headers)
    if limit:
        return limit.reset_in_seconds + 1
    retry_after = error.response.headers.get("Retry-After", "")
    return int(retry_after) + 1 if retry_after.isdecimal() else None


def _explain(error: BaseException, reference: Reference, token: str | None) -> Failure:
    name = quoted(reference.name, 200)
    variable = reference.variable
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.RevisionNotFoundError):
        pin = {
            "MODEL_NAME": "MODEL_REVISION",
            "TOKENIZER_NAME": "TOKENIZER_REVISION",
            "BASE_MODEL_NAME": "BASE_MODEL_REVISION",
        }.get(variable, variable)
        message = f"{name} has no revision {quoted(reference.revision)}."
        return Failure(Code.REVISION_NOT_FOUND, message, f"Set {pin} to one of its branches, tags or commits.")
    in_the_way = _of_something_in_the_way(error, name)
    if in_the_way:
        return in_the_way
    if isinstance(error, errors.GatedRepoError) or (status == 403 and not isinstance(error, errors.DisabledRepoError)):
        reason = "HF_TOKEN does not give access to it" if token else "HF_TOKEN is not set"
        fix = "Accept its terms on the Hub, and set HF_TOKEN to a token of that account that can read gated repos."
        return Failure(Code.MODEL_GATED, f"{name} is gated or restricted, and {reason}.", fix)
    if status == 401 and token and not isinstance(error, errors.RepositoryNotFoundError):
        return Failure(Code.MODEL_GATED, "The Hub rejected HF_TOKEN.", "Set HF_TOKEN to a valid token, or unset it.")
    if status in (401, 403, 404) and not isinstance(error, errors.RemoteEntryNotFoundError):
        fix = f"Check the spelling of {variable}. For a private repo, set HF_TOKEN to a token that can read it."
        return Failure(Code.MODEL_NOT_FOUND, f"The Hub has no model {name} that this worker may see.", fix)
    if isinstance(error, errors.HFValidationError):
        return Failure(Code.MODEL_NOT_FOUND, f"{name} is not a repo id.", f"Set {variable} to one such as org/name.")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(
        words in str(error) for words in ("No space left", "quota exceeded")
    ):
        fix = "Enlarge the container disk or the network volume."
        return Failure(Code.DISK_FULL, f"The disk filled up while {name} was downloading.", fix)
    cause = f"HTTP {status}" if status else type(error).__name__
    fix = "Retry later. A network volume or a baked image lets workers start without the Hub."
    return Failure(Code.DOWNLOAD_FAILED, f"The Hub did not deliver {name} ({cause}).", fix, {"cause": cause})


def _of_something_in_the_way(error: BaseException, name: str) -> Failure | None:
    """A mirror or a proxy stands between. That may be the deployment's or only this host's, so one job is told."""
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        cause = "certificate"
        message = f"The certificate of the server that should deliver {name} is not trusted."
        fix = (
            "If HF_ENDPOINT names a mirror, or a proxy is in the way, set SSL_CERT_FILE to its authority's certificate."
        )
    elif isinstance(error, httpx2.ProxyError) or _is_a_foreign_refusal(error):
        cause = "proxy"
        message = f"A proxy or a mirror refused the request for {name}. The refusal is not the Hub's own."
        fix = "Check HF_ENDPOINT and HTTPS_PROXY, and that they let the Hub and its file servers through."
    else:
        return None
    return Failure(Code.DOWNLOAD_FAILED, message, fix, {"cause": cause}, may_pass_elsewhere=True)


def _is_a_foreign_refusal(error: BaseException) -> bool:
    """The Hub gives its reason in a header."""
    if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code not in (403, 407):
        return False
    return not any(header in error.response.headers for header in ("X-Error-Code", "X-Error-Message"))
