"""A model's dimensions, from its config.json."""

from dataclasses import dataclass

from vllm_worker.model.layers import Config as Config
from vllm_worker.model.layers import LayerKind as LayerKind
from vllm_worker.model.layers import Layers as Layers
from vllm_worker.model.layers import listed_layers, read_caches
from vllm_worker.model.layers import number as number
from vllm_worker.model.layers import unknown_layers as unknown_layers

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

    encoder_values: int  # image patches times the width of the vision tower
    parameters: int  # estimated
    expert_parameters: int = 0
    active_experts: int = 0
    draft_layers: int = 0  # of its own head for speculation (MTP)
    unpacked_values: int = 0  # what latent attention makes of a cached token, over all heads

    @property
    def embedding_parameters(self) -> int:
        """Includes those of the output head, unless that is tied."""
        return self.vocab * self.hidden * (1 if self.tied_head else 2)


def text_config(config: Config) -> Config:
    if isinstance(config.get("thinker_config"), dict):
        config = config["thinker_config"]
    nested = (config.get(key) for key in ("text_config", "llm_config", "language_config"))
    text = next((value for value in nested if isinstance(value, dict)), config)
    return _DEFAULTS.get(str(text.get("model_type")), {}) | text


def read_shape(config: Config) -> Shape | None:
    """Returns None for a config that does not describe a transformer in the usual words."""
    text = text_config(config)
    layers = number(text, "num_hidden_layers", "n_layer", "n_layers", "num_layers") or len(listed_layers(text))
    hidden = number(text, "hidden_size", "n_embd", "d_model", "dim")
    heads = number(text, "num_attention_heads", "n_head", "n_heads")
    if not (0 < layers <= _MAX_LAYERS and hidden and heads):
        return None
    kv_heads = number(text, "num_key_value_heads", "n_kv_heads", "num_kv_heads", "multi_query_group_num") or heads
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        kv_heads = 1
    head_size = number(text, "head_dim", "kv_channels", "attention_head_dim") or max(1, hidden // heads)
    dense_width = number(text, "intermediate_size", "n_inner", "ffn_dim", "hidden_dim", "ffn_hidden_size") or 4 * hidden
    experts = _read_experts(text, layers, hidden, dense_width)
    vocab = number(text, "vocab_size", "padded_vocab_size") or number(config, "vocab_size") or 32000
    tied = bool(text.get("tie_word_embeddings", config.get("tie_word_embeddings", False)))
    attention = layers * _attention_parameters(text, hidden, heads, kv_heads, head_size)
    dense = 3 * hidden * ((layers - experts.layers) * dense_width + experts.layers * experts.shared_width)
    return Shape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        vocab=vocab,
        ffn_width=experts.active * experts.width if experts.count else dense_width,
        experts=experts.count,
        tied_head=tied,
        caches=() if _is_encoder(config) else read_caches(text, layers, heads, kv_heads, head_size),
        encoder_values=_encoder_values(config),
        parameters=attention + dense + experts.parameters + vocab * hidden * (1 if tied else 2),
        expert_parameters=experts.parameters,
        active_experts=experts.active,
        draft_layers=number(text, "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"),
        unpacked_values=heads * _unpacked_head_size(text),
    )


@dataclass(frozen=True)
class _Experts:
    count: int = 0
    active: int = 0
    width: int = 0
    shared_width: int = 0
    layers: int = 0
    parameters: int = 0


def _read_experts(text: Config, layers: int, hidden: int, dense_width: int) -> _Experts:
    if isinstance(text.get("moe"), dict):  # as params.json has them
        text = text | text["moe"]
    count = number(text, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    if not count:
        return _Experts()
    width = number(text, "moe_intermediate_size", "expert_intermediate_size", "expert_hidden_dim") or dense_width
    shared_width = number(text, "shared_expert_intermediate_size", "shared_intermediate_size")
    period = number(text, "expert_layer_period", "interleave_moe_layer_step", "decoder_sparse_step") or 1
    own_layers = sum(name in ("moe", "E") for name in listed_layers(text))
    expert_layers = own_layers or max(0, layers - number(text, "first_k_dense_replace")) // period
    matrices = 2 if own_layers else 3  # Nemotron's have no gate
    return _Experts(
        count=count,
        active=min(count, number(text, "num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_k") or 1),
        width=width,
        shared_width=shared_width or width * number(text, "n_shared_experts", "num_shared_experts"),
        layers=expert_layers,
        parameters=expert_layers * count * matrices * (number(text, "moe_latent_size") or hidden) * width,
    )


def _attention_parameters(text: Config, hidden: int, heads: int, kv_heads: int, head_size: int) -> int:
    rank = number(text, "o_lora_rank")
    if rank:  # both projections pass through a narrow middle
        return (number(text, "q_lora_rank") + rank) * (hidden + heads * head_size)
    return 2 * hidden * head_size * (heads + kv_heads)


def _unpacked_head_size(text: Config) -> int:
    return number(text, "qk_nope_head_dim") + number(text, "v_head_dim") if number(text, "kv_lora_rank") else 0


def _is_encoder(config: Config) -> bool:
    return "bert" in str(config.get("model_type", "")).lower() or config.get("is_causal") is False


def _encoder_values(config: Config) -> int:
    vision = config.get("vision_config")
    if not isinstance(vision, dict):
        return 0
    # Towers that take any resolution are profiled on their largest image, 16,384 merged tokens.
    merge = number(vision, "spatial_merge_size")
    patches = 16384 * merge**2 if merge else 16384
    return patches * (number(vision, "embed_dim", "hidden_size") or 1024)


def context_limit(config: Config) -> int | None:
    """Returns the longest context that vLLM accepts for this config, derived as it does."""
    text = text_config(config)
    lengths = [number(text, key) for key in _CONTEXT_KEYS if number(text, key)]
    if not lengths:
        return number(text, "model_max_length") or None
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    rope = rope if isinstance(rope, dict) and "gemma3" not in str(text.get("model_type")) else {}
    factor = 1 if rope.get("rope_type", rope.get("type")) in _ROPE_ALREADY_COUNTED else rope.get("factor")
    stretched = min(lengths) * (factor if isinstance(factor, int | float) and 0 < factor < 2**20 else 1)
    return max(int(stretched), number(text, "model_max_length"), 1)
