"""What vLLM checks at its start beside the size of the memory: state blocks, back ends, splits and draft heads."""

import re

from vllm_worker.config.flags import Options
from vllm_worker.fit.case import Case, Parallel
from vllm_worker.fit.memory import Budget, batch_limits
from vllm_worker.fit.quantization import precision
from vllm_worker.model.shape import Config, number, text_config

_NATIVE_FP8 = 8.9  # on older cards, only FlashInfer reads an FP8 cache
_SPARSE_ATTENTION = 9.0
_FLASHINFERS_VALUES_PER_HEAD = (2 * 64, 2 * 128, 2 * 256, 2 * 512)
# These have attention sinks, or let an image's tokens see each other. FlashInfer does neither on those cards.
_NOT_ON_FLASHINFER = ("gpt_oss", "mimo_v2", "gemma3", "gemma4", "paligemma", "molmo2", "bagel", "moondream3")
# The types of model whose own draft head vLLM loads. Others, such as MiniMax-M2, have one that it does not.
_WITH_A_DRAFT_HEAD = (
    *("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "qwen3_next"),
    *("qwen3_5", "qwen3_5_moe", "nemotron_h", "ernie4_5_moe", "exaone_moe", "longcat_flash", "step3p5", "mimo"),
)


def takes_fp8_cache(case: Case) -> bool:
    checkpoint = case.metadata.checkpoint
    if case.hardware.device == "cpu" or case.hardware.capability >= _NATIVE_FP8 or checkpoint.shape is None:
        return True
    is_latent = text_config(checkpoint.config).get("kv_lora_rank")
    if is_latent or checkpoint.model_type.startswith(_NOT_ON_FLASHINFER):
        return False
    attention = [layers for layers in checkpoint.shape.caches if layers.kind != "state"]
    return bool(attention) and all(layers.values_per_head in _FLASHINFERS_VALUES_PER_HEAD for layers in attention)


def splits_cleanly(case: Case, gpus: int) -> bool:
    """Beside the attention heads, each GPU must get whole groups of quantized weights, and whole heads of a tower."""
    config = case.metadata.checkpoint.config
    width = number(text_config(config), "intermediate_size")
    shape = case.metadata.checkpoint.shape
    has_groups = _group_size(config) > 1 and not (shape and shape.experts)
    if gpus > 1 and has_groups and width % (gpus * _group_size(config)):
        return False
    tower = config.get("vision_config")
    is_split = case.options.get("mm_encoder_tp_mode") != "data" and not case.options.get("language_model_only")
    return not (is_split and isinstance(tower, dict) and number(tower, "num_heads") % gpus)


def needs_expert_parallel(case: Case, gpus: int) -> bool:
    """Before Ada, no kernel takes FP8 experts that are cut within a block. Whole experts can be spread instead."""
    config = case.metadata.checkpoint.config
    stored = case.metadata.checkpoint.quantization
    is_emulated = bool(stored and stored.method == "fp8" and case.hardware.capability < _NATIVE_FP8)
    return is_emulated and bool(number(text_config(config), "moe_intermediate_size") % (gpus * _group_size(config)))


def _group_size(config: Config) -> int:
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict):
        return 1
    block = quantization.get("weight_block_size")
    sizes = [block[0]] if isinstance(block, list) and block else []
    sizes += map(int, re.findall(r"'group_size': (\d+)", str(quantization)))  # compressed-tensors has it further in
    return max([1, *(size for size in sizes if isinstance(size, int))])


def has_a_draft_head(case: Case) -> bool:
    checkpoint = case.metadata.checkpoint
    return bool(checkpoint.shape and checkpoint.shape.draft_layers) and checkpoint.model_type in _WITH_A_DRAFT_HEAD


def sequences_with_state(case: Case, options: Options, budget: Budget) -> int | None:
    """To capture its graphs, vLLM needs a block of a hybrid model's cache for each of MAX_NUM_SEQS.

    Returns a number that is safe, or None if the present one is. It costs nothing, as a request takes several blocks.
    """
    block_bytes = budget.kv_layout.state_block_bytes()
    if not block_bytes or options.get("enforce_eager") or case.hardware.device == "cpu":
        return None
    blocks = int(budget.kv_bytes / block_bytes)
    if blocks < 2 or blocks >= 1.2 * batch_limits(options, case.hardware).sequences:
        return None
    return 1 << (int(blocks / 1.2).bit_length() - 1)  # a round number, so that workers share a compile cache


def doubts_beyond_memory(case: Case, options: Options, budget: Budget) -> list[str]:
    doubts = []
    has_fp8_cache = precision(case.metadata.checkpoint, options, case.hardware).kv_value_bytes == 1
    if has_fp8_cache and "int8" not in options.get("kv_cache_dtype", "") and not takes_fp8_cache(case):
        doubts.append(
            f"vLLM will probably refuse an FP8 cache for this model on the {case.hardware.name}. "
            "Set KV_CACHE_DTYPE=bfloat16, or choose an Ada card or a newer one."
        )
    is_sparse = any(layers.is_latent and layers.index_values for layers in budget.kv_layout.caches)
    if is_sparse and case.hardware.device == "cuda" and case.hardware.capability < _SPARSE_ATTENTION:
        doubts.append(f"vLLM has no sparse attention for the {case.hardware.name}. Choose Hopper or Blackwell.")
    gpus = Parallel.of(options).tensor
    if not splits_cleanly(case, gpus):
        doubts.append(f"vLLM will probably not split this model's layers over {gpus} GPUs. Unset TENSOR_PARALLEL_SIZE.")
    sequences = sequences_with_state(case, options, budget)
    if sequences:
        doubts.append(f"The cache may hold state for too few sequences. Set MAX_NUM_SEQS={sequences}, or unset it.")
    return doubts
