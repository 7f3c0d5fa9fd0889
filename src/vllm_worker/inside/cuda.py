"""A faster start on vLLM's CUDA build."""

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator

from vllm_worker.inside.patches import PAUSE_COLLECTOR, WATCH_TILELANG

# What EngineCore imports at every start. None of them initialises CUDA, which would rule out forking.
_GPU_MODULES = (
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.model_executor.models.llama",
)


def preload() -> None:
    if "VLLM_ENABLE_CUDAGRAPH_GC" not in os.environ:
        PAUSE_COLLECTOR.set(_collector_paused)  # before the modules that import it by name
    WATCH_TILELANG.wrap(_if_in_use)
    for name in _GPU_MODULES:
        with contextlib.suppress(Exception):  # vLLM meets the same error if it needs the module
            importlib.import_module(name)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """vLLM's own also thaws the fork server's frozen imports, so that each later collection takes most of a second."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        if was_enabled:
            gc.enable()


def _if_in_use(watch: Callable[[], None]) -> None:
    """vLLM would import TileLang, for a second, only to warn of late compiles. A model that needs it has it by now."""
    if "tilelang" in sys.modules:
        watch()
