"""Which kernels are built ahead, and in which order."""

import json

from vllm_worker.config import images
from vllm_worker.engine.protocol import KernelOrder
from vllm_worker.inside.features.kernel_list import kernels_for, read_recipes
from vllm_worker.startup.kernel_orders import ARCHITECTURES, orders_for_the_image

RECIPES = read_recipes(images.DEFAULT.vllm)


def constants_of(order, kernel_name):
    recipes = [kernel.recipe for kernel in kernels_for([order], RECIPES)]
    return [recipe["constants"] for recipe in recipes if recipe["kernel"].endswith(kernel_name)]


def test_the_tuners_candidates_are_built_for_any_size_of_their_family_and_for_no_other():
    candidates = constants_of(KernelOrder(89, "qwen3_5", 248320, key_heads=8, value_heads=12), "chunk_fwd_kernel_o")
    assert {(each["Hg"], each["H"]) for each in candidates} == {(8, 12)}
    assert len(candidates) > 10
    assert constants_of(KernelOrder(89, "llama", 128256), "chunk_fwd_kernel_o") == []


def test_the_image_builds_each_kernel_once_and_the_samplers_last():
    kernels = kernels_for(orders_for_the_image(ARCHITECTURES), RECIPES)
    texts = [json.dumps([kernel.architecture, kernel.recipe]) for kernel in kernels]
    assert len(set(texts)) == len(texts)
    assert not any("heads of linear attention" in text or "model's vocabulary" in text for text in texts)

    is_the_samplers = ["VOCAB_SIZE" in kernel.recipe["constants"] for kernel in kernels]
    assert is_the_samplers == sorted(is_the_samplers)
    assert {kernel.architecture for kernel in kernels if "chunk_o" in kernel.recipe["kernel"]} == {80, 86, 89}
