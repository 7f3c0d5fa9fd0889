"""Names of models and adapters, as people paste them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote as url_unquote

from vllm_worker.config.values import parse_json, parse_list

_HUB_URL = re.compile(r"(https?://[^/]+/|hf://|[\w.-]+\.co/(?=[^/]+/.))(models/)?", re.IGNORECASE)
_OBJECT_STORE = re.compile(r"(s3|gs|az)://", re.IGNORECASE)
_REPO = re.compile(
    r"(?P<repo>\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)(?P<path>/[^:@]*)?(?:[:@](?P<suffix>[\w./-]+))?", re.ASCII
)
# In the URL of a page, the slashes of a branch's name are encoded, but for those of a pull request.
_PAGE = re.compile(r"/(?P<kind>tree|commit|blob|resolve)/(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)(?P<path>/.*)?")
_PATH = re.compile(r"(/\w[\w.+=, -]*)*/?")
_GGUF_QUANT = re.compile(r"(UD-)?I?Q\d(_\w+)+|.*\.gguf", re.IGNORECASE)
_PRECISION = re.compile(r"B?F(16|32)", re.IGNORECASE)  # of a GGUF file, or the name of a branch
_EXPECTED = "a repo id such as org/name, a folder of it, its URL, or an absolute path"


@dataclass(frozen=True)
class Reference:
    name: str  # a repo id, or the path of a folder or a GGUF file
    variable: str  # where the user wrote it
    is_path: bool = False
    revision: str | None = None
    gguf_file: str | None = None
    folder: str = ""  # of the repo

    @property
    def label(self) -> str:
        return f"{self.name}/{self.folder}" if self.folder else self.name

    @property
    def in_object_store(self) -> bool:
        return bool(_OBJECT_STORE.match(self.name))


def is_only_on_a_volume(path: str) -> bool:
    """Says whether a worker may have this path, while the machine that plans for it does not."""
    return path.startswith("/runpod-volume/") and not Path(path).exists()


@dataclass(frozen=True)
class NamedAdapter:
    name: str
    reference: Reference
    extra: dict[str, Any]  # further keys, for vLLM


def parse_reference(text: str, variable: str) -> Reference:
    if _OBJECT_STORE.match(text):
        return Reference(text, variable)
    if text.startswith(("/", "./", "../", "~")) or _exists(text):
        return Reference(text, variable, is_path=True)
    url = _HUB_URL.match(text)
    if url:
        text = re.split(r"[?#]", text[url.end() :])[0]
    match = _REPO.fullmatch(text)
    if not match or ".." in url_unquote(text) or "--" in match["repo"]:
        raise ValueError(_EXPECTED)

    revision, folder, file = _place_in_a_repo(match["path"] or "")
    suffix = match["suffix"] or ""
    if _GGUF_QUANT.fullmatch(suffix) or (_PRECISION.fullmatch(suffix) and "gguf" in text.lower()):
        file = suffix
    elif suffix:
        revision = suffix
    # The Hub puts "main" into the URL of every page, so there it is no pin.
    return Reference(
        match["repo"], variable, revision=None if revision == "main" else revision, gguf_file=file, folder=folder
    )


def _place_in_a_repo(path: str) -> tuple[str | None, str, str | None]:
    """Returns the revision, the folder and the GGUF file that follow a repo's id."""
    page = _PAGE.fullmatch(path)
    revision = url_unquote(page["revision"]) if page else None
    path = url_unquote(page["path"] or "" if page else path)
    if path.endswith(".gguf"):
        return revision, "", path.lstrip("/")
    if page and page["kind"] in ("blob", "resolve"):
        path = path.rpartition("/")[0]
    if not _PATH.fullmatch(path):
        raise ValueError(_EXPECTED)
    return revision, path.strip("/"), None


def _exists(text: str) -> bool:
    try:
        return Path(text).is_dir() or (text.endswith(".gguf") and Path(text).is_file())
    except (OSError, ValueError):
        return False


def parse_adapters(text: str) -> list[NamedAdapter]:
    """Reads one JSON object, an array of them, or name=path pairs."""
    if text.startswith("{"):
        items = parse_json(f"[{text}]")
    elif text.startswith("["):
        items = parse_json(text)
    else:
        items = [pair for item in parse_list(re.sub(r"\s*=\s*", "=", text)) for pair in item.split()]
    adapters = [_adapter(item) for item in items]
    if len({adapter.name for adapter in adapters}) < len(adapters):
        raise ValueError("adapters with different names")
    return adapters


def _adapter(item: Any) -> NamedAdapter:
    if isinstance(item, str) and item.startswith("{"):
        item = parse_json(item)
    elif isinstance(item, str):
        item = dict(zip(("name", "path"), item.split("=", 1), strict=False))
    if not isinstance(item, dict) or not all(item.get(key) and isinstance(item[key], str) for key in ("name", "path")):
        raise ValueError('name=repo pairs, or JSON such as [{"name": "sql", "path": "org/adapter"}]')
    extra = {key: value for key, value in item.items() if key not in ("name", "path")}
    return NamedAdapter(item["name"].strip(), parse_reference(item["path"].strip(), "LORA_MODULES"), extra)
