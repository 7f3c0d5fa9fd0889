"""What can be known of a checkpoint without its weights."""

from dataclasses import dataclass, field
from typing import Any

from vllm_worker.config.flags import Options
from vllm_worker.model.overrides import apply_overrides, complete_rope
from vllm_worker.model.shape import Config, Shape, context_limit, read_shape, text_config
from vllm_worker.model.source import Source, read_json
from vllm_worker.model.weights import Weights, read_tensors, weigh, weigh_by_size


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

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type", ""))


def read_checkpoint(
    source: Source, files: list[str], config_source: Source, options: Options, size_bytes: int | None = None
) -> Checkpoint:
    """`size_bytes` stands in for weight files that are not there."""
    stored = read_json(config_source, "config.json") or read_json(config_source, "params.json")
    overrides = complete_rope(stored, options.get("hf_overrides", {}))
    config = apply_overrides(stored, overrides)
    shape = read_shape(config)
    is_gguf = any(name.endswith(".gguf") for name in files)
    quantization = Quantization("gguf") if is_gguf else read_quantization(config, source)
    dtypes = (part.get(key) for part in (config, text_config(config)) for key in ("dtype", "torch_dtype"))
    dtype = next((str(name).removeprefix("torch.") for name in dtypes if name), "bfloat16")
    if size_bytes is None and files and all(name.endswith(".safetensors") for name in files):
        weights = weigh(
            read_tensors(source, files),
            layers=shape.layers if shape else None,
            tied_head=bool(shape and shape.tied_head),
            speculates="speculative_config" in options,
        )
    elif size_bytes or files:
        size_bytes = size_bytes or sum(map(source.size_bytes, files))
        parameters = shape.parameters if shape and dtype == "float32" else None
        weights = weigh_by_size(size_bytes, quantized=quantization is not None, parameters=parameters)
    else:
        weights = _guess(shape, quantization)
    largest = max(map(source.size_bytes, files), default=0)
    return Checkpoint(
        source.label, config, shape, weights, quantization, context_limit(config), dtype, largest, overrides
    )


def _guess(shape: Shape | None, quantization: Quantization | None) -> Weights:
    parameters = shape.parameters if shape else 0
    if not (shape and quantization):
        return Weights(float_values=parameters, guessed=True)
    return quantized_weights(shape, parameters, quantization.bits or 8, guessed=True)


def quantized_weights(shape: Shape | None, parameters: int, bits: int, *, guessed: bool) -> Weights:
    """Embeddings stay as they are. A group of 128 values below 8 bits shares a 16-bit scale and a zero point."""
    embedding_values = min(parameters, shape.vocab * shape.hidden * (1 if shape.tied_head else 2)) if shape else 0
    packed_bits = bits + (16 + bits) / 128 if bits < 8 else bits
    return Weights(embedding_values, int((parameters - embedding_values) * packed_bits / 8), guessed=guessed)


def read_quantization(config: Config, source: Source) -> Quantization | None:
    stated = next(
        (
            value
            for part in (config, text_config(config))
            for key in ("quantization_config", "compression_config")
            if isinstance(value := part.get(key), dict) and value
        ),
        None,
    ) or read_json(source, "hf_quant_config.json")
    if not stated:
        # Early AWQ and GPTQ repos say so only in a file of their own.
        for method, name in (("awq", "quant_config.json"), ("gptq", "quantize_config.json")):
            if sidecar := read_json(source, name):
                return Quantization(method, _bits(sidecar))
        return None
    inner = stated["quantization"] if isinstance(stated.get("quantization"), dict) else stated
    method = str(stated.get("quant_method") or "").lower()
    fp8_kv = str(inner.get("kv_cache_quant_algo")).upper() == "FP8" or bool(inner.get("kv_cache_scheme"))
    if "quant_algo" in inner and method in ("", "modelopt"):
        four_bit = "FP4" in str(inner["quant_algo"]).upper()
        return Quantization("modelopt_fp4" if four_bit else "modelopt", 4 if four_bit else 8, fp8_kv)
    if not method and (stated.get("load_in_4bit") or stated.get("load_in_8bit")):
        method = "bitsandbytes"
    if not method and "group_size" in stated and "bits" in stated:
        method = "mlx"
    return Quantization(method, _bits(stated), fp8_kv) if method else None


def _bits(stated: dict[str, Any]) -> int | None:
    if stated.get("load_in_4bit") or stated.get("quant_method") == "mxfp4":
        return 4
    groups = stated.get("config_groups")
    first = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    scheme = first.get("weights") if isinstance(first, dict) else None
    bits = scheme.get("num_bits") if isinstance(scheme, dict) else stated.get("bits", stated.get("w_bit"))
    return bits if isinstance(bits, int) and 0 < bits <= 16 else None
