"""The feature `kv_size`: reports the KV cache's size in bytes, so that later starts need not measure it again."""

import argparse
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from vllm_worker.engine import protocol
from vllm_worker.inside.features import Feature, Hook, StepAsideError, is_cuda_build

_ASK_WORKERS = Hook("vllm.v1.engine.async_llm:AsyncLLM", "collective_rpc", ("method",))
SIZE_ATTRIBUTE = "available_kv_cache_memory_bytes"  # a worker has it only once it has measured


class WorkerExtension:
    """vLLM mixes it into each of its model workers."""

    def measured_kv_bytes(self) -> int:
        return int(getattr(self, SIZE_ATTRIBUTE, 0))


class KvSize(Feature):
    hooks = (_ASK_WORKERS,)

    def applies(self, wanted: Collection[str]) -> bool:
        return is_cuda_build()

    def configure(self, args: argparse.Namespace) -> None:
        if getattr(args, "worker_extension_cls", True):
            raise StepAsideError("vLLM takes one worker extension, and WORKER_EXTENSION_CLS is not free")
        if args.distributed_executor_backend == "ray":
            raise StepAsideError("Ray's workers cannot import it")
        args.worker_extension_cls = f"{__name__}.{WorkerExtension.__name__}"

    async def on_ready(self, engine: Any, facts: protocol.Facts) -> protocol.Facts:
        if facts.kv_bytes or not facts.kv_tokens:  # the size was given, or there is no cache
            return facts
        size_bytes = min(await _ASK_WORKERS.get()(engine, WorkerExtension.measured_kv_bytes.__name__))
        if size_bytes <= 0:
            raise StepAsideError(f"vLLM's worker has no {SIZE_ATTRIBUTE}")
        return replace(facts, kv_bytes=size_bytes)


FEATURE = KvSize()
