"""What can be known of a checkpoint without its weights."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_worker.config.flags import Options
from vllm_worker.failures import Code, Failure
from vllm_worker.model.shape import Config, Shape, context_limit, read_shape, text_config, unknown_layers
from vllm_worker.model.source import Source, is_on_disk, read_json
from vllm_worker.model.weights import (
    MOST_HEADERS_FROM_THE_HUB,
    Tensor,
    Weights,
    read_tensors,
    sample_tensors,
    weigh,
    weigh_by_size,
)

_SAMPLING_ERROR = 0.03
_UNMERGED = re.compile(r"^base_model\.model\.|\.lora_A\.default\.", re.MULTILINE)
_WRAPPED = re.compile(
    r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.|^module\.(?=model\.)", re.MULTILINE
)
_MODELOPT = {"MIXED": ("modelopt_mixed", 4), "FP4": ("modelopt_fp4", 4), "MXFP8": ("modelopt_mxfp8", 8)}


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int | None = None
    fp8_kv_cache: bool = False


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    shape: Shape | None
    weights: Weights
    quantization: Quantization | None = None
    context_limit: int | None = None
    stored_dtype: str = "bfloat16"
    largest_file_bytes: int = 0
    overrides: Config = field(default_factory=dict)
    unknowns: tuple[str, ...] = ()  # what could bear on its memory, and is not understood

    @property
    def stored_bytes(self) -> int:
        return self.weights.packed_bytes + self.weights.float_values * (4 if self.stored_dtype == "float32" else 2)

    @property
    def architectures(self) -> list[str]:
        listed = self.config.get("architectures")
        return [str(name) for name in listed] if isinstance(listed, list) else []

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))


def read_checkpoint(
    source: Source, files: list[str], config_source: Source, options: Options, size_bytes: int | None = None
) -> Checkpoint:
    """`size_bytes` stands in for weight files that are not there."""
    stored = _read_config(config_source, options)
    overrides = complete_rope(stored, options.get("hf_overrides", {}))
    config = apply_overrides(stored, overrides)
    is_gguf = any(name.endswith(".gguf") for name in files)
    described = Checkpoint(
        name=source.label,
        config=config,
        shape=read_shape(config),
        weights=Weights(),
        quantization=Quantization("gguf") if is_gguf else read_quantization(config, source),
        context_limit=context_limit(config),
        stored_dtype=_stored_dtype(config),
        overrides=overrides,
        unknowns=(*unknown_keys(config), *unknown_layers(text_config(config))) if stored else ("its files",),
    )

    if size_bytes is None and files and all(name.endswith(".safetensors") for name in files):
        weights = _weights_by_headers(described, source, files, options)
    elif size_bytes or files:
        weights = _weights_by_size(described, size_bytes or sum(map(source.size_bytes, files)), options)
    else:
        weights = _guess(described.shape, described.quantization)
    return replace(described, weights=weights, largest_file_bytes=max(map(source.size_bytes, files), default=0))


def _stored_dtype(config: Config) -> str:
    names = (part.get(key) for part in (config, text_config(config)) for key in ("dtype", "torch_dtype"))
    return next((str(name).removeprefix("torch.") for name in names if name), "bfloat16")


def _weights_by_headers(checkpoint: Checkpoint, source: Source, files: list[str], options: Options) -> Weights:
    shape = checkpoint.shape
    is_sampled = len(files) > MOST_HEADERS_FROM_THE_HUB and not is_on_disk(source)
    tensors = sample_tensors(source, files) if is_sampled else read_tensors(source, files)
    _check_names(tensors, source)
    weights = weigh(
        tensors,
        layers=shape.layers if shape else None,
        tied_head=bool(shape and shape.tied_head),
        speculates="speculative_config" in options,
    )
    return replace(weights, doubtful_share=_SAMPLING_ERROR if is_sampled else 0)


def _check_names(tensors: list[Tensor], source: Source) -> None:
    """A model that is saved from inside a trainer's wrapper has the wrapper's names, which no loader knows."""
    names = "\n".join(tensor.name for tensor in tensors)
    if _UNMERGED.search(names):
        message = f"{source.label} was saved as a whole model, with its LoRA layers still apart (lora_A)."
        fix = "Merge them first: in PEFT, model.merge_and_unload().save_pretrained(FOLDER). Or save the adapter alone."
        raise Failure(Code.UNSUPPORTED_MODEL, message, fix)
    wrapper = _WRAPPED.search(names)
    if wrapper:
        message = f"{source.label} was saved from inside a wrapper: its tensors have {wrapper[0]!r} in their names."
        fix = (
            "Save the model itself: accelerator.unwrap_model(model, keep_torch_compile=False).save_pretrained(FOLDER)."
        )
        raise Failure(Code.UNSUPPORTED_MODEL, message, fix)


def _weights_by_size(checkpoint: Checkpoint, size_bytes: int, options: Options) -> Weights:
    shape = checkpoint.shape
    parameters = shape.parameters if shape and checkpoint.stored_dtype == "float32" else None
    weights = weigh_by_size(size_bytes, quantized=checkpoint.quantization is not None, parameters=parameters)
    return replace(weights, doubtful_share=_share_perhaps_unused(checkpoint.config, shape, options))


def _read_config(source: Source, options: Options) -> Config:
    usual = read_json(source, "config.json")
    if "params.json" not in source.files or (usual and options.get("config_format") != "mistral"):
        return usual
    # Where Mistral's own format names no context, vLLM takes that of config.json, or else this.
    context = text_config(usual).get("max_position_embeddings", 128_000)
    params = read_json(source, "params.json")
    return {"max_position_embeddings": params.get("max_seq_len", context)} | params


def _share_perhaps_unused(config: Config, shape: Shape | None, options: Options) -> float:
    """A size alone does not say how much of it is in parts that vLLM skips."""
    share = 0.5 if config.get("talker_config") else 0.0
    if shape and "speculative_config" not in options:
        share += shape.draft_layers / (shape.layers + shape.draft_layers)
    if shape and shape.encoder_values and (options.get("language_model_only") or "limit_mm_per_prompt" in options):
        share += 0.2
    return min(1.0, share)


def _guess(shape: Shape | None, quantization: Quantization | None) -> Weights:
    parameters = shape.parameters if shape else 0
    if not (shape and quantization):
        return Weights(float_values=parameters, guessed=True)
    return quantized_weights(shape, parameters, quantization.bits or 8, guessed=True)


def quantized_weights(shape: Shape | None, parameters: int, bits: int, *, guessed: bool) -> Weights:
    """Embeddings stay as they are. A group of 128 values below 8 bits shares a 16-bit scale and a zero point."""
    embedding_values = min(parameters, shape.embedding_parameters) if shape else 0
    packed_bits = bits + (16 + bits) / 128 if bits < 8 else bits
    return Weights(embedding_values, int((parameters - embedding_values) * packed_bits / 8), guessed=guessed)


def read_quantization(config: Config, source: Source) -> Quantization | None:
    stated = stated_quantization(config) or read_json(source, "hf_quant_config.json")
    if not stated:
        # Early AWQ and GPTQ repos say so only in a file of their own.
        for method, name in (("awq", "quant_config.json"), ("gptq", "quantize_config.json")):
            sidecar = read_json(source, name)
            if sidecar:
                return Quantization(method, _bits(sidecar))
        return None
    inner = stated["quantization"] if isinstance(stated.get("quantization"), dict) else stated
    method = str(stated.get("quant_method") or "").lower()
    fp8_kv = str(inner.get("kv_cache_quant_algo")).upper() == "FP8" or bool(inner.get("kv_cache_scheme"))
    if "quant_algo" in inner and method in ("", "modelopt"):
        algorithm = str(inner["quant_algo"]).upper()
        method, bits = next((found for mark, found in _MODELOPT.items() if mark in algorithm), ("modelopt", 8))
        return Quantization(method, bits, fp8_kv)
    if not method and (stated.get("load_in_4bit") or stated.get("load_in_8bit")):
        method = "bitsandbytes"
    if not method and "group_size" in stated and "bits" in stated:
        method = "mlx"
    return Quantization(method, _bits(stated), fp8_kv) if method else None


def stated_quantization(config: Config) -> Config:
    for part in (config, text_config(config)):
        for key in ("quantization_config", "compression_config"):
            if part.get(key) and isinstance(part[key], dict):
                return dict(part[key])
    return {}


def _bits(stated: dict[str, Any]) -> int | None:
    if stated.get("load_in_4bit") or stated.get("quant_method") == "mxfp4":
        return 4
    groups = stated.get("config_groups")
    first = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    scheme = first.get("weights") if isinstance(first, dict) else None
    bits = scheme.get("num_bits") if isinstance(scheme, dict) else stated.get("bits", stated.get("w_bit"))
    return bits if isinstance(bits, int) and 0 < bits <= 16 else None


def apply_overrides(config: Config, overrides: Config) -> Config:
    nested = {
        key: config[key] | value
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return config | overrides | nested


def complete_rope(config: Config, overrides: Config) -> Config:
    """Makes a bare RoPE setting work as it did in older vLLM.

    Today it replaces the model's whole entry, theta included, and YaRN no longer lengthens the context by itself.
    """
    asked = overrides.get("rope_parameters") or overrides.get("rope_scaling")
    if not isinstance(asked, dict):
        return overrides
    text = text_config(config)
    own = text.get("rope_parameters") or text.get("rope_scaling")
    theta = {"rope_theta": text["rope_theta"]} if "rope_theta" in text else {}
    rope = {"rope_type": asked.get("type", "default")} | theta | (own if isinstance(own, dict) else {}) | asked
    completed: Config = {"rope_parameters": rope}
    original = asked.get("original_max_position_embeddings", text.get("max_position_embeddings"))
    if rope["rope_type"] == "yarn" and isinstance(original, int) and isinstance(asked.get("factor"), int | float):
        rope["original_max_position_embeddings"] = original
        completed["max_position_embeddings"] = int(original * asked["factor"])
    others = {key: value for key, value in overrides.items() if key not in ("rope_parameters", "rope_scaling")}
    return ({"text_config": completed} if "text_config" in config else completed) | others


# Read in shape.py and layers.py, or known to change neither what is loaded nor what is cached.
_UNDERSTOOD = re.compile(
    r"""(num_)?(hidden_)?layers|n_layers?|(hidden|head)_(size|dim)|n_embd|d_model|dim|n_inner|kv_channels
    |(num_attention|n|n_kv|num_kv|num_key_value|num_global_key_value)_heads?|(global|v|qk|qk_rope|qk_nope|attention)_head_dim
    |multi_query\w*|new_decoder_architecture|(kv|q|o)_lora_rank|o_groups|use_mla|num_kv_shared_layers|attention_k_eq_v
    |layer_types|layers_block_type|hybrid_override_pattern|block_configs|compress_ratios|compress_rope_theta|attn_type_list
    |(use_)?sliding_window(_size|_pattern)?|_sliding_window_pattern|max_window_layers|attention_chunk_size|layer_switch
    |full_attention_interval|attn_layer_(period|offset)|order_of_interleaved_layers|is_causal|use_bidirectional_attention
    |linear_(conv_kernel_dim|(key|value)_head_dim|num_(key|value)_heads)|(use_)?mamba\w*|ssm_\w+|time_step_\w+|conv_kernel
    |linear_attn_config|mla_use_nope|conv_(L_cache|dim\w*)|block_(ff_)?dim|full_attn_idxs
    |expand|n_groups?|chunk_size\w*|(use_)?index(er)?_\w+|hc_\w+|num_hash_layers|altup_\w+|laurel_rank|\w+_per_layer_input
    |(max|n|seq|model_max|original_max|initial_context)_(position\w*|seq\w*|len\w*|ctx|source\w*|target\w*)
    |use_cache|cache_implementation|output_\w+|\w*shared_expert\w*|shared_(intermediate|moe)\w*|num_shared_experts
    |mtp_\w+|decoder_sparse_step|activation_sparsity_pattern|(en|de)coder_(layers|attention_heads|layerdrop)
    |(text|llm|language|thinker|talker|token2wav|code2wav|vision|audio|projector|quantization|compression)_config
    |quantization|architectures|auto_map|num_hidden_states|_?attn_implementation\w*|ep_size|pretraining_tp
    |transformers\.js_config|for_llm_compressor|qformer_config|share_expert_dim""",
    re.VERBOSE,
)
_ABOUT_MEMORY = re.compile(
    r"(?<!q)kv|cache|offload|compress|window|shar[ei]|state|linear|sparse|gram(?!_size)|ple_layer|cla_|hybrid|recurr|swa|loop"
)
# These size the weights, which are measured, or they are arithmetic, generation or bookkeeping.
_HARMLESS = re.compile(
    r"moe|expert|mlp|ffn|intermediate|dense|rout|top_?[kp]|vocab|token|rope|rotary|norm|eps|drop|bias|scal|multipl"
    r"|cap|clip|limit|init|nextn|mtp|label|loss|jitter|image|img|video|audio|vision|patch|pool|mask|mel_|filter|summary"
    r"|beam|penalty|temperature|length|repeat|return|typical|task|logits|gate|softmax|classifier|proj|embd|second|ratio"
    r"|swiglu|spatial|merge|downsample|seed|resolution|prefix|version|index|_ids?$|^_"
)


def unknown_keys(config: Config) -> list[str]:
    return sorted(
        {key for part in (config, text_config(config)) for key, value in part.items() if _is_unknown_key(key, value)}
    )


def _is_unknown_key(key: str, value: Any) -> bool:
    if not value or _UNDERSTOOD.fullmatch(key):
        return False
    if _ABOUT_MEMORY.search(key):
        return True
    is_a_size = not isinstance(value, str | bool)
    return is_a_size and not _HARMLESS.search(key)
