"""Lets the engine set up while its weights download: whatever needs them waits until they are all there."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vllm_worker.inside import evidence
from vllm_worker.inside.patches import CREATE_LOADER, LIST_WEIGHTS, READ_HEADERS

_LOOK_AGAIN_S = 0.02


def install() -> None:
    try:
        headers_by_folder = json.loads(evidence.hold_file().read_bytes())
    except FileNotFoundError:
        return
    READ_HEADERS.wrap(partial(_read_headers, headers_by_folder))
    LIST_WEIGHTS.wrap(_once_downloaded)
    CREATE_LOADER.wrap(_create_loader)


def _once_downloaded(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    while evidence.hold_file().exists():
        time.sleep(_LOOK_AGAIN_S)
    return call(*args, **kwargs)


def _read_headers(headers_by_folder: dict[str, Any], read: Callable[[Path], Any], folder: Path) -> Any:
    """vLLM looks there for a dtype, an untied head and unquantized layers. The worker often has them from the Hub."""
    if (known := headers_by_folder.get(str(folder))) and evidence.hold_file().exists():
        return read(folder) | known
    return _once_downloaded(read, folder)


def _create_loader(create: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Only of the default loader is it known when it looks for the files. Another might take some for all."""
    if type(loader).__name__ == "DefaultModelLoader":
        return create(loader, *args, **kwargs)
    return _once_downloaded(create, loader, *args, **kwargs)
