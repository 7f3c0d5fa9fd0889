"""The feature `cuda_start`: the fork server also imports what EngineCore will, and spares it two needless waits."""

import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterator

from vllm_worker.inside.features import Feature, Hook, is_cuda_build

_PAUSE_COLLECTOR = Hook("vllm.utils.gc_utils", "freeze_gc_for_cudagraph_capture")
_WATCH_TILELANG = Hook("vllm.utils.jit_monitor", "_setup_tilelang_jit_hook")
# EngineCore imports these at every start. None of them initialises CUDA, which would rule out forking.
GPU_MODULES = (
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.model_executor.models.llama",
)


class CudaStart(Feature):
    hooks = (_PAUSE_COLLECTOR, _WATCH_TILELANG)

    def applies(self, wanted: Collection[str]) -> bool:
        return "fork" in wanted and is_cuda_build()

    def preload(self) -> None:
        if "VLLM_ENABLE_CUDAGRAPH_GC" not in os.environ:
            _PAUSE_COLLECTOR.set(_collector_paused)  # before the modules that import it by name
        _WATCH_TILELANG.wrap(_if_in_use)
        for name in GPU_MODULES:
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


FEATURE = CudaStart()
