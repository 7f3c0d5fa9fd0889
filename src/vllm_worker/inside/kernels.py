"""Builds vLLM's Triton kernels with no GPU: into the image, and on spare cores while the model loads."""

import contextlib
import multiprocessing
import os
import pkgutil
import time
from pathlib import Path

from vllm_worker.engine.kernel_plan import KERNELS_VARIABLE, Kernel, kernels_for

_MOST_HELPERS = 3  # there are three slow kernels
_MOST_BUILDERS = 16  # a container may see far more cores than it has memory for
_WARP_SIZE = 32


def main(folder: str, architectures: str, vocabularies: str, seconds: str) -> None:
    kernels = kernels_for(_numbers(architectures), _numbers(vocabularies))
    os.environ["TRITON_STORE_BINARY_ONLY"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # otherwise vLLM does without Triton where it finds no driver
    with contextlib.suppress(Exception):
        pkgutil.resolve_name(kernels[0].recipe["kernel"])  # the forks then share vLLM's imports
    built, errors, until_s = 0, [], time.monotonic() + float(seconds)
    with multiprocessing.get_context("fork").Pool(min(_MOST_BUILDERS, len(os.sched_getaffinity(0)))) as pool:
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


def build_beside_the_load() -> list[int]:
    """Before there are threads. Gives the helpers' ids. They are in the engine's process group, and end with it."""
    if KERNELS_VARIABLE not in os.environ:
        return []
    architecture, vocabulary = _numbers(os.environ[KERNELS_VARIABLE])
    slowest_first = kernels_for([architecture], [vocabulary])[::-1]
    helpers = min(_MOST_HELPERS, len(os.sched_getaffinity(0)) - 1)
    pids = []
    for helper in range(helpers):
        if (pid := os.fork()) == 0:
            try:
                os.nice(19)
                if helper == 0:
                    _build_driver_module()
                for kernel in slowest_first[helper::helpers]:
                    with contextlib.suppress(Exception):  # vLLM then builds it, or fails, by itself
                        _build(kernel)
            finally:
                os._exit(0)
        pids.append(pid)
    return pids


def _build_driver_module() -> None:
    """Triton compiles it with gcc, against the host's driver, before its first kernel."""
    with contextlib.suppress(Exception):
        pkgutil.resolve_name("triton.backends.nvidia.driver:CudaUtils")()


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def _build_into(folder: Path, kernel: Kernel) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder / str(kernel.architecture))
    _build(kernel)


def _build(kernel: Kernel) -> None:
    from triton.backends.compiler import GPUTarget  # the CPU build has no Triton
    from triton.compiler import ASTSource, compile

    recipe = kernel.recipe
    place = {name: (index,) for index, name in enumerate(recipe["signature"])}
    constants = {place[name]: value for name, value in recipe["constants"].items()}
    hints = {place[name]: [["tt.divisibility", 16]] if name in recipe["aligned"] else [] for name in recipe["hinted"]}
    source = ASTSource(pkgutil.resolve_name(recipe["kernel"]), recipe["signature"], constants, hints)
    compile(source, target=GPUTarget("cuda", kernel.architecture, _WARP_SIZE), options=recipe["options"])
