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
    r"(?P<repo>\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)"
    r"(?:/(?:tree|commit)/(?P<tree>[^:]+?)|/(?:blob|resolve)/(?P<blob>[^/]+)/(?P<page>.+)|/(?P<file>.+\.gguf))?"
    r"/?(?:[:@](?P<suffix>[\w./-]+))?",
    re.ASCII,
)
_GGUF_QUANT = re.compile(r"(UD-)?(I?Q\d(_\w+)+|B?F(16|32))|.*\.gguf", re.IGNORECASE)


@dataclass(frozen=True)
class Reference:
    name: str  # a repo id, or the path of a folder or a GGUF file
    variable: str  # where the user wrote it
    is_path: bool = False
    revision: str | None = None
    gguf_file: str | None = None

    @property
    def in_object_store(self) -> bool:
        return bool(_OBJECT_STORE.match(self.name))


def is_only_on_a_volume(path: str) -> bool:
    """Says whether a worker may have this path, while the machine that plans for it does not."""
    return path.startswith("/runpod-volume/") and not Path(path).exists()


@dataclass(frozen=True)
class Adapter:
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
        text = url_unquote(re.split(r"[?#]", text[url.end() :])[0])
    match = _REPO.fullmatch(text)
    if not match or ".." in text or "--" in match["repo"]:
        raise ValueError("a repo id such as org/name, its URL, or an absolute path")
    file = next((name for name in (match["file"], match["page"]) if name and name.endswith(".gguf")), None)
    revision = match["tree"] or match["blob"]
    suffix = match["suffix"]
    if suffix and "gguf" in text.lower() and _GGUF_QUANT.fullmatch(suffix):
        file = suffix
    elif suffix:
        revision = suffix
    # The Hub puts "main" into the URL of every page, so there it is no pin.
    return Reference(match["repo"], variable, revision=None if revision == "main" else revision, gguf_file=file)


def _exists(text: str) -> bool:
    try:
        return Path(text).is_dir() or (text.endswith(".gguf") and Path(text).is_file())
    except (OSError, ValueError):
        return False


def parse_adapters(text: str) -> list[Adapter]:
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


def _adapter(item: Any) -> Adapter:
    if isinstance(item, str) and item.startswith("{"):
        item = parse_json(item)
    elif isinstance(item, str):
        item = dict(zip(("name", "path"), item.split("=", 1), strict=False))
    if not isinstance(item, dict) or not all(item.get(key) and isinstance(item[key], str) for key in ("name", "path")):
        raise ValueError('name=repo pairs, or JSON such as [{"name": "sql", "path": "org/adapter"}]')
    extra = {key: value for key, value in item.items() if key not in ("name", "path")}
    return Adapter(item["name"].strip(), parse_reference(item["path"].strip(), "LORA_MODULES"), extra)
