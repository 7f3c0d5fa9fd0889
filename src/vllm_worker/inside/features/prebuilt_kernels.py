"""The feature `prebuilt_kernels`: vLLM's Triton kernels are built into the image, and on spare cores during the load.

Triton builds a recipe from the installed source, under its own key, and needs no GPU for that. So a wrong recipe only
costs time.
"""

import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import pkgutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from vllm_worker import lifetime
from vllm_worker.cores import usable_cores
from vllm_worker.engine.protocol import KERNELS_VARIABLE, KernelOrder
from vllm_worker.inside.features import Feature, is_cuda_build
from vllm_worker.inside.features.kernel_list import Kernel, kernels_for, read_recipes

_MAX_BUILDERS = 16  # a container may see far more cores than it has memory for
_WARP_SIZE = 32


def main(folder: str, orders: str, seconds: str) -> None:
    kernels = _kernels(json.loads(orders))
    os.environ["TRITON_STORE_BINARY_ONLY"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # otherwise vLLM does without Triton where it finds no driver
    for name in {kernel.recipe["kernel"] for kernel in kernels}:
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name)  # the forks then share vLLM's imports
    built = 0
    errors = []
    until_s = time.monotonic() + float(seconds)
    with multiprocessing.get_context("fork").Pool(min(_MAX_BUILDERS, usable_cores())) as pool:
        results = [pool.apply_async(_build_into, (Path(folder), kernel)) for kernel in kernels]
        for result in results:
            try:
                result.get(max(0, until_s - time.monotonic()))
                built += 1
            except multiprocessing.TimeoutError:
                continue
            except Exception as error:  # a recipe of another vLLM release
                errors.append(error)
    print(f"==> Built {built} of {len(kernels)} kernels")
    if errors:
        print(f"{len(errors)} do not build with this vLLM, the first because of {errors[0]!r:.300}")


class PrebuiltKernels(Feature):
    def applies(self, wanted: Collection[str]) -> bool:
        return is_cuda_build()

    @contextlib.contextmanager
    def while_starting(self) -> Iterator[None]:
        helpers = _start_helpers() if KERNELS_VARIABLE in os.environ else []
        try:
            yield
        finally:
            lifetime.dismiss(helpers)


def _start_helpers() -> list[int]:
    """Returns their process ids. They are in the engine's process group, and end with it."""
    kernels = _kernels([json.loads(os.environ[KERNELS_VARIABLE])])
    last_first = kernels[::-1]  # vLLM builds from the other end, so that few are built twice
    helpers = min(_MAX_BUILDERS, usable_cores() - 1)
    pids = []
    for helper in range(helpers):
        pid = os.fork()
        if pid == 0:
            try:
                _help(last_first[helper::helpers])
            finally:
                os._exit(0)
        pids.append(pid)
    return pids


def _help(kernels: list[Kernel]) -> None:
    os.nice(19)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # some modules use the card as they are imported, and would take memory
    for kernel in kernels:
        with contextlib.suppress(Exception):  # vLLM then builds it, or fails, by itself
            _build(kernel)


def _kernels(orders: list[dict[str, Any]]) -> list[Kernel]:
    recipes = read_recipes(importlib.metadata.version("vllm"))
    return kernels_for([KernelOrder(**order) for order in orders], recipes)


def _build_into(folder: Path, kernel: Kernel) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder / str(kernel.architecture))
    _build(kernel)


def _build(kernel: Kernel) -> None:
    from triton.backends.compiler import GPUTarget  # the CPU build has no Triton
    from triton.compiler import ASTSource, compile
    from triton.language import dtype
    from triton.runtime import JITFunction

    recipe = kernel.recipe
    place = {name: (index,) for index, name in enumerate(recipe["signature"])}
    constants = {
        place[name]: dtype(value) if dtype.is_dtype(value) else value for name, value in recipe["constants"].items()
    }
    hints = {place[name]: [["tt.divisibility", 16]] if name in recipe["aligned"] else [] for name in recipe["hinted"]}
    function = pkgutil.resolve_name(recipe["kernel"])
    while not isinstance(function, JITFunction):  # a decorator that chooses some of its constants
        function = function.fn
    source = ASTSource(function, recipe["signature"], constants, hints)
    compile(source, target=GPUTarget("cuda", kernel.architecture, _WARP_SIZE), options=recipe["options"])


FEATURE = PrebuiltKernels()
