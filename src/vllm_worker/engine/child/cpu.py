"""A faster start on vLLM's CPU back end. None of this applies to CUDA."""

import importlib
import mmap
import os
from typing import Any
from unittest import mock

import torch
from vllm import envs


def preload() -> None:
    """On CUDA these modules are left to EngineCore, as importing them may initialise the driver."""
    importlib.import_module("vllm.v1.worker.cpu_worker")
    runner: Any = importlib.import_module("vllm.v1.worker.gpu_model_runner")
    if allocate := getattr(runner, "allocate_kv_cache", None):

        def allocate_lazily(*args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(torch, "zeros", _untouched_zeros):
                return allocate(*args, **kwargs)

        runner.allocate_kv_cache = allocate_lazily


def keep_forking() -> None:
    """The back end sets the variable to spawn. An attribute of this name hides it."""
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") != "spawn":
        envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"


def _untouched_zeros(count: int, *, dtype: Any, device: Any) -> Any:
    """The kernel's fresh pages are zero already. Writing zeros to them takes seconds a gigabyte."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)
