"""Reads weights on a network volume into the page cache ahead of vLLM, whose own reads are small and one at a time."""

import contextlib
import ctypes
import itertools
import mmap
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_worker.config.flags import Options
from vllm_worker.model.files import in_natural_order
from vllm_worker.units import MIB

_READERS = 16
_RANGE_BYTES = 16 * MIB
_READ_BYTES = 2 * MIB
_LOOK_AGAIN_S = 0.05
_READ_THROUGH_THE_PAGE_CACHE = ("auto", "hf", "safetensors", "pt", "mistral", "bitsandbytes", "gguf")


def suits(options: Options) -> bool:
    """A loader that the user has chosen has the volume to itself. Some bypass the page cache, and would read twice."""
    is_usual = options.get("load_format", "auto") in _READ_THROUGH_THE_PAGE_CACHE
    return is_usual and "safetensors_load_strategy" not in options


def worth_prefetching(files: list[Path], free_ram_bytes: int) -> bool:
    """A local disk is fast enough as it is, and a file that crowds the RAM would evict itself."""
    stats = [file.stat() for file in files]
    on_a_mount = any(stat.st_dev != Path("/").stat().st_dev for stat in stats)
    return on_a_mount and max(stat.st_size for stat in stats) < free_ram_bytes / 2


def stays_cached(path: Path) -> bool:
    """Some FUSE mounts drop a file's pages whenever it is opened. Reading ahead then only takes their bandwidth."""
    in_cache = ctypes.c_ubyte(1)
    with contextlib.suppress(OSError, ValueError):
        with path.open("rb") as file:
            os.pread(file.fileno(), 1, 0)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_COPY) as page:
            ctypes.CDLL(None).mincore(
                ctypes.byref(ctypes.c_char.from_buffer(page)), ctypes.c_size_t(1), ctypes.byref(in_cache)
            )
    return bool(in_cache.value & 1)


def in_load_order(files: list[Path]) -> list[Path]:
    return sorted(files, key=lambda file: in_natural_order(file.name))


def prefetch(
    files: list[Path], window_bytes: float = float("inf"), files_loaded: Callable[[], int] = lambda: 0
) -> ThreadPoolExecutor:
    """Stays within `window_bytes` of the first file that vLLM has not loaded, and skips those that it has."""
    files = in_load_order(files)
    sizes = [file.stat().st_size for file in files]
    starts = [0, *itertools.accumulate(sizes)]

    def read_when_due(index: int, offset: int) -> None:
        while threading.main_thread().is_alive():
            loaded = files_loaded()
            if loaded > index:
                return None
            if starts[index] + offset - starts[loaded] < window_bytes:
                return _read_range(files[index], offset)
            time.sleep(_LOOK_AGAIN_S)
        return None

    pool = ThreadPoolExecutor(_READERS, "prefetch")
    for index, size_bytes in enumerate(sizes):
        for offset in range(0, size_bytes, _RANGE_BYTES):
            pool.submit(read_when_due, index, offset)
    pool.shutdown(wait=False)
    return pool


def _read_range(path: Path, start: int) -> None:
    # posix_fadvise would be cheaper, but network file systems cap or ignore it.
    buffer = bytearray(_READ_BYTES)
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        for offset in range(start, start + _RANGE_BYTES, _READ_BYTES):
            os.preadv(file.fileno(), [buffer], offset)
