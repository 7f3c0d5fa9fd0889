"""A faster start on vLLM's CPU back end. None of this applies to CUDA."""

import importlib
import mmap
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from vllm_worker.inside.patches import ALLOCATE_KV_CACHE, START_METHOD


def preload() -> None:
    """On CUDA these modules are left to EngineCore, as importing them may initialise the driver."""
    importlib.import_module("vllm.v1.worker.cpu_worker")
    ALLOCATE_KV_CACHE.wrap(_allocate_lazily)


def _allocate_lazily(allocate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mock.patch.object(torch, "zeros", _untouched_zeros):
        return allocate(*args, **kwargs)


def keep_forking() -> None:
    """The back end sets the variable to spawn. An attribute of this name hides it."""
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") != "spawn":
        START_METHOD.set("fork")


def _untouched_zeros(count: int, *, dtype: Any, device: Any) -> Any:
    """The kernel's fresh pages are zero already. Writing zeros to them takes seconds a gigabyte."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)
