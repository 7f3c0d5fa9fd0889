"""Whose Triton kernels are built ahead: a deployment's own model's, and those of the most used ones for the image."""

from collections.abc import Sequence

from vllm_worker.engine.protocol import KernelOrder
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.model.shape import number, text_config

ARCHITECTURES = (89, 86, 90, 80, 120, 100)  # RunPod's, the most used first
_WITH_TRITONS_LINEAR_ATTENTION = (89, 86, 80)  # on the others, vLLM takes FlashInfer's
_QWEN35_SIZES = (("qwen3_5", 48), ("qwen3_5_moe", 32))  # 27B; and 35B-A3B, whose heads 9B and 4B share
_QWEN35_KEY_HEADS = 16
_OTHER_FAMILIES = ("gpt_oss", "gemma4", "qwen3_moe")
# Qwen3, Qwen3.5, Llama 3, gpt-oss, Qwen2.5, Gemma 4, Gemma 3, Mistral, SmolLM2
_VOCABULARIES = (151936, 248320, 128256, 201088, 152064, 262144, 262208, 131072, 49152)


def order_for(checkpoint: Checkpoint, architecture: int, tensor_size: int = 1) -> KernelOrder | None:
    """Returns None for an encoder, which has next to no such kernels."""
    shape = checkpoint.shape
    if shape is None or not shape.caches:
        return None
    text = text_config(checkpoint.config)
    return KernelOrder(
        architecture,
        model_type=checkpoint.model_type,
        vocabulary=shape.vocab,
        key_heads=number(text, "linear_num_key_heads") // tensor_size,
        value_heads=number(text, "linear_num_value_heads") // tensor_size,
    )


def orders_for_the_image(architectures: Sequence[int]) -> list[KernelOrder]:
    """They come in order of worth, as the build may run out of time.

    The top-k sampler's come last. They are the slowest to build, and a real card needs them only for some batches.
    """
    orders = [KernelOrder(architecture) for architecture in architectures]
    for architecture in architectures:
        if architecture in _WITH_TRITONS_LINEAR_ATTENTION:
            for model_type, value_heads in _QWEN35_SIZES:
                orders.append(KernelOrder(architecture, model_type, 0, _QWEN35_KEY_HEADS, value_heads))
    for architecture in architectures:
        orders += [KernelOrder(architecture, model_type) for model_type in _OTHER_FAMILIES]
    return orders + orders_for_vocabularies(architectures, _VOCABULARIES)


def image_has_linear_attention(checkpoint: Checkpoint, architecture: int) -> bool:
    order = order_for(checkpoint, architecture)
    if order is None or architecture not in _WITH_TRITONS_LINEAR_ATTENTION:
        return False
    return order.key_heads == _QWEN35_KEY_HEADS and any(order.value_heads == heads for _, heads in _QWEN35_SIZES)


def orders_for_vocabularies(architectures: Sequence[int], vocabularies: Sequence[int]) -> list[KernelOrder]:
    """Those that every model uses come first."""
    return [KernelOrder(each, vocabulary=size) for size in (0, *vocabularies) for each in architectures]
