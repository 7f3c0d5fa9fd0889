"""The feature `early_setup`: the engine builds the model while its weights download, and waits where it needs them."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.config import LoadConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader, register_model_loader

from vllm_worker.engine import protocol
from vllm_worker.engine.protocol import HOLD_VARIABLE
from vllm_worker.inside.features import Feature, Hook

_READ_HEADERS = Hook("vllm.transformers_utils.config", "_read_safetensors_metadata_in_dir", ("local_dir",))
_LOAD_WEIGHTS = Hook("vllm.model_executor.model_loader:DefaultModelLoader", "load_weights")
_LOAD_FORMAT_VARIABLE = "WORKER_WAITING_LOAD_FORMAT"  # it reaches the processes that vLLM spawns


class EarlySetup(Feature):
    hooks = (_READ_HEADERS, _LOAD_WEIGHTS)

    def configure(self, args: argparse.Namespace) -> None:
        if HOLD_VARIABLE not in os.environ:
            return
        # Only of the default loader is it known when it looks for the files. Ray's workers would not get ours.
        has_default_loader = type(get_model_loader(LoadConfig(load_format=args.load_format))) is DefaultModelLoader
        if has_default_loader and args.distributed_executor_backend != "ray":
            os.environ[_LOAD_FORMAT_VARIABLE] = args.load_format
        else:
            protocol.wait_for_weights()

    def install(self) -> None:
        if _LOAD_FORMAT_VARIABLE in os.environ:
            _READ_HEADERS.wrap(_read_headers)
            register_model_loader(os.environ[_LOAD_FORMAT_VARIABLE])(WaitingLoader)

    async def on_ready(self, engine: Any, facts: protocol.Facts) -> protocol.Facts:
        if _LOAD_FORMAT_VARIABLE in os.environ and not _mark_of_waiting().exists():
            raise RuntimeError("A plugin has changed the loader, which may have read only some of the weights.")
        return facts


class WaitingLoader(DefaultModelLoader):  # type: ignore[misc]
    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        protocol.wait_for_weights()
        _mark_of_waiting().touch()
        return super().load_weights(*args, **kwargs)


def _mark_of_waiting() -> Path:
    return Path(os.environ[HOLD_VARIABLE]).with_suffix(".waited")


def _read_headers(read: Callable[[Path], Any], folder: Path) -> Any:
    """vLLM looks there for a dtype, an untied head and unquantized layers. The worker often has them from the Hub."""
    try:
        known = json.loads(Path(os.environ[HOLD_VARIABLE]).read_bytes()).get(str(folder))
    except FileNotFoundError:
        known = None
    if known:
        return read(folder) | known
    protocol.wait_for_weights()
    return read(folder)


FEATURE = EarlySetup()
