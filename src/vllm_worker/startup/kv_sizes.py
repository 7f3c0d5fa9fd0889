"""The KV cache's size as an earlier worker measured it. Given that, vLLM skips one of its two captures of graphs."""

import contextlib
import hashlib
import json
import re
from pathlib import Path

from vllm_worker.startup.compile_cache import KV_SIZES, CompileCache
from vllm_worker.startup.prepared import Prepared
from vllm_worker.units import MIB

_BEARS_ON_MEMORY = re.compile(r"(VLLM|PYTORCH|NCCL|TORCH|CUBLAS)_\w+")
_FREE_STEP_BYTES = 128 * MIB


def stored_bytes(cache: CompileCache, prepared: Prepared) -> int | None:
    file = _file(cache, prepared)
    try:
        return int(file.read_text()) if file else None
    except (OSError, ValueError):
        return None


def store(cache: CompileCache, prepared: Prepared, size_bytes: int) -> None:
    file = _file(cache, prepared)
    if file and size_bytes:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(str(size_bytes))


def _file(cache: CompileCache, prepared: Prepared) -> Path | None:
    """There is none where the user sizes the cache, or where vLLM measures it at no cost."""
    hardware = prepared.case.hardware
    options = prepared.options
    is_sized = "kv_cache_memory_bytes" in options or "num_gpu_blocks_override" in options
    measures_at_no_cost = hardware.device != "cuda" or prepared.case.schema.sizes_cache_after_warmup
    if is_sized or measures_at_no_cost or not cache.is_shared:
        return None
    circumstances = [
        hardware.total_bytes,
        hardware.free_bytes // _FREE_STEP_BYTES,
        options.get("gpu_memory_utilization"),
        prepared.plan.budget.weight_bytes,
        prepared.deployment.raw_arguments,
        sorted(pair for pair in prepared.deployment.env.items() if _BEARS_ON_MEMORY.fullmatch(pair[0])),
    ]
    return cache.root / KV_SIZES / hashlib.sha256(json.dumps(circumstances).encode()).hexdigest()[:16]
