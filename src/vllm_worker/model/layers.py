"""What each of a model's layers keeps in the KV cache, from its config.json."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

Config = dict[str, Any]
LayerKind = Literal["full", "window", "state", "none"]

_KINDS: dict[str, LayerKind] = {
    **dict.fromkeys(("full_attention", "attention", "*", "deepseek_sparse_attention", "indexed_attention"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "window"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), "state"),
    **dict.fromkeys(("moe", "mlp", "E", "-"), "none"),
}
_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
INDEXED_RATIO = 4  # DeepSeek V4's layers of this compression also keep an index


@dataclass(frozen=True)
class Layers:
    """Layers that cache alike."""

    kind: LayerKind
    count: int
    kv_heads: int = 0
    values_per_head: int = 0  # per token, keys and values together
    window: int = 0
    state_values: int = 0  # per request
    tokens_per_entry: int = 1  # a compressed cache keeps one entry for several tokens
    convolution_values: int = 0  # per request, beside the state
    has_float32_state: bool = False  # otherwise it has the model's dtype
    keeps_a_checkpoint: bool = False  # of its state, during a prefill
    index_values: int = 0  # per entry, in FP8, from which sparse attention picks its tokens
    is_latent: bool = False


def number(config: Config, *keys: str) -> int:
    """Returns the first of the keys that holds a sane positive number, else 0."""
    values = (config[key] for key in keys if key in config)
    return next((int(value) for value in values if type(value) in (int, float) and 0 < value < 2**40), 0)


def listed_layers(text: Config) -> list[str]:
    listed = next((text[key] for key in _LISTS if text.get(key) and isinstance(text[key], list | str)), ())
    return [str(name) for name in listed]


def unknown_layers(text: Config) -> list[str]:
    if text.get("compress_ratios"):
        return []
    hybrid = ["attn_type_list"] if isinstance(text.get("attn_type_list"), list) and 0 in text["attn_type_list"] else []
    return [*sorted({f"the layer type {name[:40]!r}" for name in listed_layers(text) if name not in _KINDS}), *hybrid]


def read_caches(text: Config, layers: int, heads: int, kv_heads: int, head_size: int) -> tuple[Layers, ...]:
    if isinstance(text.get("compress_ratios"), list):
        each = _compressed(text, layers, head_size)
    elif isinstance(text.get("block_configs"), list):
        each = _block_by_block(text["block_configs"], heads, head_size)
    else:
        each = _by_kind(text, layers, kv_heads, head_size)
    return tuple(replace(layer, count=count) for layer, count in Counter(each).items())


def _compressed(text: Config, layers: int, head_size: int) -> Iterator[Layers]:
    """DeepSeek V4: one vector serves as key and value, whole in a window and compressed beyond it."""
    for listed in text["compress_ratios"][:layers]:
        yield Layers("window", 1, 1, head_size, number(text, "sliding_window") or 1)
        ratio = number({"ratio": listed}, "ratio")
        if ratio:
            index_values = number(text, "index_head_dim") if ratio == INDEXED_RATIO else 0
            yield Layers("full", 1, 1, head_size, tokens_per_entry=ratio, index_values=index_values)


def _block_by_block(blocks: list[Any], heads: int, head_size: int) -> Iterator[Layers]:
    """A searched architecture, in which many layers have no attention."""
    for block in blocks:
        attention = block.get("attention") if isinstance(block, dict) else None
        if isinstance(attention, dict) and not (attention.get("no_op") or attention.get("replace_with_linear")):
            kv_heads = number(attention, "num_key_value_heads") or heads // (number(attention, "n_heads_in_group") or 1)
            window = number(attention, "window_length")
            yield Layers("window" if window else "full", 1, max(1, kv_heads), 2 * head_size, window)


def _by_kind(text: Config, layers: int, kv_heads: int, head_size: int) -> Iterator[Layers]:
    values = head_size + (number(text, "v_head_dim") or head_size)
    latent = number(text, "kv_lora_rank")
    if latent:  # MLA keeps one latent vector, whole on every GPU
        kv_heads = 1
        values = latent + number(text, "qk_rope_head_dim")
    full_heads = number(text, "num_global_key_value_heads") or kv_heads
    full_values = 2 * number(text, "global_head_dim") or values
    by_kind = {
        "full": Layers("full", 1, full_heads, full_values, is_latent=bool(latent)),
        "window": Layers("window", 1, kv_heads, values, number(text, "sliding_window", "attention_chunk_size")),
        "state": _state(text),
    }
    for index, kind in enumerate(_layer_kinds(text, layers)):
        if kind == "full" and latent and _has_an_index(text, index):
            yield replace(by_kind[kind], index_values=number(text, "index_head_dim"))
        elif kind != "none":
            yield by_kind[kind]
        if text.get("model_type") == "falcon_h1":  # each layer has both
            yield by_kind["state"]


def _has_an_index(text: Config, layer: int) -> bool:
    """Some layers of sparse attention use the tokens that an earlier one has picked."""
    pattern = text.get("index_topk_pattern")
    if isinstance(pattern, str | list):
        return layer >= len(pattern) or pattern[layer] != "S"
    offset = number(text, "index_skip_topk_offset") or 2
    return max(layer - offset + 1, 0) % (number(text, "index_topk_freq") or 1) == 0


def _layer_kinds(text: Config, layers: int) -> list[LayerKind]:
    listed = listed_layers(text)
    state_period = number(text, "full_attention_interval", "attn_layer_period")
    window_period = number(text, "sliding_window_pattern", "_sliding_window_pattern", "layer_switch")
    if text.get("attention_chunk_size"):
        window_period = window_period or 4
    kinds: list[LayerKind]
    delta_layers = _delta_attention(text).get("kda_layers")
    if listed:
        kinds = [_KINDS.get(name, "none") for name in listed[:layers]]
    elif isinstance(delta_layers, list):  # they are counted from 1
        kinds = ["state" if index + 1 in delta_layers else "full" for index in range(layers)]
    elif state_period:
        kinds = ["state" if (index + 1) % state_period else "full" for index in range(layers)]
    elif window_period:
        kinds = ["window" if (index + 1) % window_period else "full" for index in range(layers)]
    else:
        kinds = ["window"] * layers
    own_cache = kinds[: len(kinds) - number(text, "num_kv_shared_layers")]
    has_window = number(text, "sliding_window", "attention_chunk_size") and text.get("use_sliding_window", True)
    return ["full" if kind == "window" and not has_window else kind for kind in own_cache]


def _state(text: Config) -> Layers:
    if number(text, "linear_num_value_heads"):
        return _gated_delta_state(text)
    if _delta_attention(text):
        return _kimi_delta_state(_delta_attention(text))
    if number(text, "conv_L_cache"):  # a short convolution, and nothing else
        return Layers("state", 1, convolution_values=number(text, "hidden_size") * (number(text, "conv_L_cache") - 1))
    return _mamba_state(text)


def _gated_delta_state(text: Config) -> Layers:
    key_size = number(text, "linear_key_head_dim")
    value_width = number(text, "linear_num_value_heads") * number(text, "linear_value_head_dim")
    channels = 2 * number(text, "linear_num_key_heads") * key_size + value_width
    return Layers(
        "state",
        1,
        state_values=value_width * key_size,
        convolution_values=channels * _kept_steps(text, "linear_conv_kernel_dim"),
        has_float32_state=text.get("mamba_ssm_dtype") == "float32" and "qwen3_next" not in str(text.get("model_type")),
    )


def _delta_attention(text: Config) -> Config:
    found = text.get("linear_attn_config")
    return found if isinstance(found, dict) else {}


def _kimi_delta_state(attention: Config) -> Layers:
    width = number(attention, "num_heads") * number(attention, "head_dim")
    return Layers(
        "state",
        1,
        state_values=width * number(attention, "head_dim"),
        convolution_values=3 * width * _kept_steps(attention, "short_conv_kernel_size"),
        has_float32_state=True,
    )


def _mamba_state(text: Config) -> Layers:
    heads = number(text, "mamba_num_heads", "mamba_n_heads")  # Mamba 1 has none
    width = heads * number(text, "mamba_head_dim", "mamba_d_head") or number(text, "mamba_d_ssm")
    width = width or number(text, "mamba_expand") * number(text, "hidden_size")
    size = number(text, "ssm_state_size", "mamba_d_state")
    channels = width + 2 * number(text, "n_groups", "mamba_n_groups") * size
    is_nemotron = text.get("model_type") == "nemotron_h"
    return Layers(
        "state",
        1,
        state_values=width * size,
        convolution_values=channels * _kept_steps(text, "conv_kernel", "mamba_d_conv"),
        has_float32_state=is_nemotron and text.get("mamba_ssm_cache_dtype", "float32") == "float32",
        keeps_a_checkpoint=bool(heads),
    )


def _kept_steps(config: Config, *kernel_keys: str) -> int:
    return (number(config, *kernel_keys) or 4) - 1
