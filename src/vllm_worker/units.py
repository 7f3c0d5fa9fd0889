"""Sizes."""

MIB = 2**20
GIB = 2**30


def gib(size_bytes: float) -> float:
    return round(size_bytes / GIB, 2)
