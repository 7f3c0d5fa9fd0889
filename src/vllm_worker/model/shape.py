"""A model's dimensions, from its config.json."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

Config = dict[str, Any]
LayerKind = Literal["full", "window", "state", "none"]

_MAX_LAYERS = 10_000
# Transformers omits values that equal its defaults, above all in nested text configs.
_DEFAULTS: dict[str, Config] = {
    "llama": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32},
    "mistral": {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    "gemma2": {"sliding_window_pattern": 2},
    "gemma3_text": {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
    },
}
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ROPE_ALREADY_COUNTED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_LAYER_KINDS: dict[str, LayerKind] = {
    "full_attention": "full",
    "attention": "full",
    "*": "full",
    "sliding_attention": "window",
    "chunked_attention": "window",
    "linear_attention": "state",
    "mamba": "state",
    "M": "state",
}
# Keys that hint at a cache layout which the arithmetic here may overstate.
_UNUSUAL_CACHE = re.compile(
    r"mamba|ssm|linear_attn|compress_ratio|hybrid|conv_|cla_|block_configs|attn_type|state_size|swa_"
)


@dataclass(frozen=True)
class Layers:
    """Layers that cache alike."""

    kind: LayerKind
    count: int
    kv_heads: int = 0
    values_per_head: int = 0  # per token, keys and values together
    window: int = 0
    state_values: int = 0  # per request


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int
    ffn_width: int  # what one token passes through, over all of its experts
    experts: int
    tied_head: bool
    caches: tuple[Layers, ...]
    cache_is_certain: bool
    encoder_values: int  # image patches times the width of the vision tower
    parameters: int  # estimated


def text_config(config: Config) -> Config:
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    text = next((value for value in nested if isinstance(value, dict)), config)
    return _DEFAULTS.get(str(text.get("model_type")), {}) | text


def _number(config: Config, *keys: str) -> int:
    """The first of the keys that holds a sane positive number, else 0."""
    values = (config.get(key) for key in keys)
    return next((int(v) for v in values if isinstance(v, int | float) and not isinstance(v, bool) and 0 < v < 2**40), 0)


def read_shape(config: Config) -> Shape | None:
    """None for a config that does not describe a transformer in the usual words."""
    text = text_config(config)
    layers = _number(text, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    hidden = _number(text, "hidden_size", "n_embd", "d_model", "dim")
    heads = _number(text, "num_attention_heads", "n_head", "n_heads")
    if not (0 < layers <= _MAX_LAYERS and hidden and heads):
        return None
    kv_heads = _number(text, "num_key_value_heads", "n_kv_heads", "num_kv_heads", "multi_query_group_num") or heads
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        kv_heads = 1
    head_size = _number(text, "head_dim", "kv_channels") or max(1, hidden // heads)
    dense_width = _number(text, "intermediate_size", "n_inner", "ffn_dim", "hidden_dim") or 4 * hidden
    experts = _number(text, "num_local_experts", "num_experts", "n_routed_experts")
    expert_width = _number(text, "moe_intermediate_size") or dense_width
    active_experts = _number(text, "num_experts_per_tok", "top_k_experts", "experts_per_token") or 1
    vocab = _number(text, "vocab_size", "padded_vocab_size") or _number(config, "vocab_size") or 32000
    tied = bool(text.get("tie_word_embeddings", config.get("tie_word_embeddings", False)))
    per_layer = 2 * hidden * head_size * (heads + kv_heads) + 3 * hidden * (experts * expert_width or dense_width)
    kinds = _layer_kinds(text, layers)
    return Shape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        vocab=vocab,
        ffn_width=active_experts * expert_width if experts else dense_width,
        experts=experts,
        tied_head=tied,
        caches=() if _is_encoder(config) else _caches(text, kinds, kv_heads, head_size),
        cache_is_certain="none" not in kinds and not any(map(_UNUSUAL_CACHE.search, text)),
        encoder_values=_encoder_values(config),
        parameters=layers * per_layer + vocab * hidden * (1 if tied else 2),
    )


def _is_encoder(config: Config) -> bool:
    return "bert" in str(config.get("model_type", "")).lower() or config.get("is_causal") is False


def _layer_kinds(text: Config, layers: int) -> list[LayerKind]:
    listed = text.get("layer_types") or text.get("layers_block_type") or text.get("hybrid_override_pattern")
    windowed = _number(text, "sliding_window", "attention_chunk_size") and text.get("use_sliding_window", True)
    kinds: list[LayerKind]
    if isinstance(listed, list | str):
        kinds = [_LAYER_KINDS.get(str(name), "none") for name in listed[:layers]]
    elif period := _number(text, "full_attention_interval", "attn_layer_period"):
        kinds = ["state" if (index + 1) % period else "full" for index in range(layers)]
    elif period := _number(text, "sliding_window_pattern") or (4 if "attention_chunk_size" in text else 0):
        kinds = ["window" if (index + 1) % period else "full" for index in range(layers)]
    else:
        kinds = ["window"] * layers
    own_cache = kinds[: len(kinds) - _number(text, "num_kv_shared_layers")]
    return ["full" if kind == "window" and not windowed else kind for kind in own_cache]


def _caches(text: Config, kinds: list[LayerKind], kv_heads: int, head_size: int) -> tuple[Layers, ...]:
    counts = Counter(kinds)
    values = head_size + (_number(text, "v_head_dim") or head_size)
    if latent := _number(text, "kv_lora_rank"):  # MLA keeps one latent vector, whole on every GPU
        kv_heads, values = 1, latent + _number(text, "qk_rope_head_dim")
    full_heads = _number(text, "num_global_key_value_heads") or kv_heads
    full_values = 2 * _number(text, "global_head_dim") or values
    groups = (
        Layers("full", counts["full"], full_heads, full_values),
        Layers("window", counts["window"], kv_heads, values, _number(text, "sliding_window", "attention_chunk_size")),
        Layers("state", counts["state"], state_values=_state_values(text)),
    )
    return tuple(group for group in groups if group.count)


def _state_values(text: Config) -> int:
    gated_delta = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    mamba_width = _number(text, "mamba_num_heads", "mamba_n_heads") * _number(text, "mamba_head_dim", "mamba_d_head")
    mamba_width = mamba_width or _number(text, "mamba_expand") * _number(text, "hidden_size")
    mamba_values = mamba_width * _number(text, "ssm_state_size", "mamba_d_state")
    return math.prod(_number(text, key) for key in gated_delta) or mamba_values


def _encoder_values(config: Config) -> int:
    vision = config.get("vision_config")
    if not isinstance(vision, dict):
        return 0
    # Towers that take any resolution are profiled on their largest image, 16,384 merged tokens.
    merge = _number(vision, "spatial_merge_size")
    patches = 16384 * merge**2 if merge else 16384
    return patches * (_number(vision, "embed_dim", "hidden_size") or 1024)


def context_limit(config: Config) -> int | None:
    """The longest context that vLLM accepts for this config, derived as it does."""
    text = text_config(config)
    lengths = [length for key in _CONTEXT_KEYS if (length := _number(text, key))]
    if not lengths:
        return _number(text, "model_max_length") or None
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    rope = rope if isinstance(rope, dict) and "gemma3" not in str(text.get("model_type")) else {}
    factor = 1 if rope.get("rope_type", rope.get("type")) in _ROPE_ALREADY_COUNTED else rope.get("factor")
    stretched = min(lengths) * (factor if isinstance(factor, int | float) and 0 < factor < 2**20 else 1)
    return max(int(stretched), _number(text, "model_max_length"), 1)
