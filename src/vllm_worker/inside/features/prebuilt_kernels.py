"""The feature `prebuilt_kernels`: vLLM's Triton kernels are built into the image, and on spare cores during the load.

A recipe is the arguments' types and constants, as tests/cuda/record_kernels.py saw them. Triton builds it from the
installed source, under its own key, and needs no GPU for that. So a wrong recipe only costs time.
"""

import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import pkgutil
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_worker import lifetime
from vllm_worker.config import images
from vllm_worker.engine.protocol import KERNELS_VARIABLE
from vllm_worker.inside.features import Feature, is_cuda_build

RECIPES = Path(__file__).with_name("kernel_recipes")  # a file for each image's vLLM
VOCABULARY = "the model's vocabulary"
ARCHITECTURES = (89, 86, 90, 80, 120, 100)  # RunPod's, the most used first
# Qwen3, Llama 3, Qwen3.5, gpt-oss, Qwen2.5, Gemma 4, Gemma 3, Mistral, SmolLM2
VOCABULARIES = (151936, 128256, 248320, 201088, 152064, 262144, 262208, 131072, 49152)


@dataclass(frozen=True)
class Kernel:
    architecture: int
    recipe: dict[str, Any]


def kernels_for(architectures: Sequence[int], vocabularies: Sequence[int]) -> list[Kernel]:
    """Those that every model uses come first. The rest, the top-k sampler's, take most of the time."""
    recipes = [json.loads(line) for line in _recipes_file().read_text().splitlines()]
    sized = [recipe for recipe in recipes if VOCABULARY in recipe["constants"].values()]
    groups = [[recipe for recipe in recipes if recipe not in sized]]
    groups += [[_with_vocabulary(recipe, size) for recipe in sized] for size in vocabularies]
    return [Kernel(architecture, recipe) for group in groups for architecture in architectures for recipe in group]


def _recipes_file() -> Path:
    """Most recipes of the newest release will also fit one that has no file."""
    own = RECIPES / f"{importlib.metadata.version('vllm')}.jsonl"
    return own if own.exists() else RECIPES / f"{images.NEXT.vllm}.jsonl"


def _with_vocabulary(recipe: dict[str, Any], size: int) -> dict[str, Any]:
    constants = {name: size if value == VOCABULARY else value for name, value in recipe["constants"].items()}
    return recipe | {"constants": constants}


_MOST_HELPERS = 3  # there are three slow kernels
_MOST_BUILDERS = 16  # a container may see far more cores than it has memory for
_WARP_SIZE = 32


def main(folder: str, architectures: str, vocabularies: str, seconds: str) -> None:
    kernels = kernels_for(_numbers(architectures), _numbers(vocabularies))
    os.environ["TRITON_STORE_BINARY_ONLY"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # otherwise vLLM does without Triton where it finds no driver
    with contextlib.suppress(Exception):
        pkgutil.resolve_name(kernels[0].recipe["kernel"])  # the forks then share vLLM's imports
    built = 0
    errors = []
    until_s = time.monotonic() + float(seconds)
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
    architecture, vocabulary = _numbers(os.environ[KERNELS_VARIABLE])
    slowest_first = kernels_for([architecture], [vocabulary])[::-1]
    helpers = min(_MOST_HELPERS, len(os.sched_getaffinity(0)) - 1)
    pids = []
    for helper in range(helpers):
        pid = os.fork()
        if pid == 0:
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
