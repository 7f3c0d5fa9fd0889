"""The feature `cpu_start`: vLLM's CPU back end forks too, and does not write zeros into its KV cache."""

import contextlib
import importlib
import mmap
import os
from collections.abc import Callable, Collection
from typing import Any
from unittest import mock

import torch

from vllm_worker.inside.features import Feature, Hook, is_cuda_build
from vllm_worker.inside.features.fork import START_METHOD

_START_METHOD = Hook("vllm.envs", START_METHOD)
_ALLOCATE_KV_CACHE = Hook(("vllm.v1.worker.gpu_model_runner", "vllm.v1.worker.cpu.attn_utils"), "allocate_kv_cache")


class CpuStart(Feature):
    hooks = (_START_METHOD, _ALLOCATE_KV_CACHE)

    def applies(self, wanted: Collection[str]) -> bool:
        return "fork" in wanted and not is_cuda_build()

    def preload(self) -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("vllm.v1.worker.cpu_worker")
        _ALLOCATE_KV_CACHE.wrap(_allocate_lazily)
        if os.environ.get(START_METHOD) != "spawn":
            _START_METHOD.set("fork")  # the back end sets the variable to spawn, and an attribute hides that


def _allocate_lazily(allocate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mock.patch.object(torch, "zeros", _untouched_zeros):
        return allocate(*args, **kwargs)


def _untouched_zeros(count: int, *, dtype: Any, device: Any) -> Any:
    """The kernel's fresh pages are zero already. Writing zeros to them takes seconds a gigabyte."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)


FEATURE = CpuStart()
