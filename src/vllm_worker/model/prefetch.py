"""Reads weights on a network volume into the page cache while the engine is still importing."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_worker.units import MIB


def worth_prefetching(files: list[Path], free_ram_bytes: int) -> bool:
    """A local disk is fast enough as it is, and files that crowd the RAM would evict each other."""
    stats = [file.stat() for file in files]
    on_a_mount = any(stat.st_dev != Path("/").stat().st_dev for stat in stats)
    return on_a_mount and sum(stat.st_size for stat in stats) < free_ram_bytes / 2


def prefetch(files: list[Path]) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(4, "prefetch")
    for file in files:
        pool.submit(_read_through, file)
    pool.shutdown(wait=False)
    return pool


def _read_through(path: Path) -> None:
    # posix_fadvise would be cheaper, but network file systems cap or ignore it.
    buffer = bytearray(2 * MIB)
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
