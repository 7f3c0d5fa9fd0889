"""Which Triton kernels a model builds on a card. It needs neither vLLM nor Triton.

A recipe is a kernel's argument types and constants, as tests/cuda/record_kernels.py saw them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_worker.engine.protocol import KernelOrder

Recipe = dict[str, Any]

RECIPES = Path(__file__).with_name("kernel_recipes")  # a file for each image's vLLM
# In a recipe, these stand for a model's sizes.
VOCABULARY = "the model's vocabulary"
KEY_HEADS = "its key heads of linear attention"
VALUE_HEADS = "its value heads of linear attention"


@dataclass(frozen=True)
class Kernel:
    architecture: int
    recipe: Recipe


def read_recipes(vllm_version: str) -> list[Recipe]:
    """Most recipes of the newest release will also fit one that has no file."""
    file = RECIPES / f"{vllm_version.partition('+')[0]}.jsonl"
    if not file.exists():
        file = max(RECIPES.glob("*.jsonl"), key=lambda file: Version(file.stem))
    return [json.loads(line) for line in file.read_text().splitlines()]


def kernels_for(orders: Sequence[KernelOrder], recipes: Sequence[Recipe]) -> list[Kernel]:
    """Returns each kernel once, at the place of the first order that needs it."""
    kernels = {}
    for order in orders:
        for recipe in recipes:
            sized = _for_this_order(recipe, order)
            if sized:
                kernels[order.architecture, json.dumps(sized)] = Kernel(order.architecture, sized)
    return list(kernels.values())


def _for_this_order(recipe: Recipe, order: KernelOrder) -> Recipe | None:
    """Returns None if the recipe is another family's, or needs a size that the order does not give."""
    if "model_types" in recipe and order.model_type not in recipe["model_types"]:
        return None
    sizes = {VOCABULARY: order.vocabulary, KEY_HEADS: order.key_heads, VALUE_HEADS: order.value_heads}
    constants = {}
    for name, value in recipe["constants"].items():
        is_a_size = isinstance(value, str) and value in sizes
        if is_a_size and not sizes[value]:
            return None
        constants[name] = sizes[value] if is_a_size else value
    sized = recipe | {"constants": constants}
    sized.pop("model_types", None)
    return sized
