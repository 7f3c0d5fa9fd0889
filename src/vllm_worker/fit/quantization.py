"""Which quantization and dtype vLLM will use, and whether the card and the image can."""

from dataclasses import dataclass
from typing import Any

from vllm_worker.config.flags import Options
from vllm_worker.config.schema import Schema
from vllm_worker.config.values import did_you_mean
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.fit.hardware import Hardware
from vllm_worker.model.checkpoint import Checkpoint

# Methods that quantize plain weights as they load, and the bits that they leave.
_ONLINE_BITS = {
    "fp8": 8,
    "fp8_per_tensor": 8,
    "fp8_per_block": 8,
    "fp8_per_channel": 8,
    "mxfp8": 8,
    "int8_per_channel_weight_only": 8,
    "experts_int8": 8,
    "online": 8,
    "torchao": 4,
    "humming": 4,
    "nvfp4_per_token": 4,
    "mxfp4": 4,
    "bitsandbytes": 4,
}
# Other names under which vLLM takes a checkpoint's method.
_SPELLINGS = {
    "awq": {"auto_awq", "awq_marlin"},
    "gptq": {"auto_gptq", "gptq_marlin"},
    "compressed-tensors": {"compressed_tensors"},
    "mxfp4": {"gpt_oss_mxfp4"},
    "fp8": {"deepseek_v4_fp8"},
    "auto-round": {"inc"},
    "bitsandbytes": {"bnb"},
}
_OTHER_KERNELS = {"moe_wna16", "humming"}  # run a checkpoint of another method, so the flag must stay
# vLLM settles on the checkpoint's method for these, whatever the flag says.
_OVERRULES_THE_FLAG = ("modelopt", "auto-round")
_OWN_METHODS = (("mxfp4", "gpt_oss"), ("fp8", "deepseek_v4"))
_PLUGINS = {"bitsandbytes": "vllm-bnb-plugin", "gguf": "vllm-gguf-plugin"}
_REFUSES_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4"}
_DTYPE_NAMES = {"half": "float16", "float": "float32"}


@dataclass(frozen=True)
class Precision:
    dtype: str
    method: str | None
    online_bits: int | None  # set when plain weights are quantized as they load
    kv_value_bytes: float

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


def precision(checkpoint: Checkpoint, options: Options, hardware: Hardware) -> Precision:
    stored = checkpoint.quantization
    asked = asked_method(options)
    dtype = _dtype(checkpoint, options, hardware)
    kv_dtype = options.get("kv_cache_dtype", "auto")
    if "fp8" in kv_dtype or "int8" in kv_dtype or (kv_dtype == "auto" and stored and stored.fp8_kv_cache):
        kv_bytes = 1.0
    elif kv_dtype == "auto":
        kv_bytes = 4 if dtype == "float32" else 2
    else:
        kv_bytes = 2 if "float16" in kv_dtype else 0.5
    online_bits = None if stored or not asked else _ONLINE_BITS.get(asked)
    return Precision(dtype, stored.method if stored else asked, online_bits, kv_bytes)


def asked_method(options: Options) -> str | None:
    implied = "bitsandbytes" if options.get("load_format") == "bitsandbytes" else None
    asked: str | None = options.get("quantization", implied)
    return None if asked == "auto" else asked


def _dtype(checkpoint: Checkpoint, options: Options, hardware: Hardware) -> str:
    asked: str = options.get("dtype", "auto")
    if asked != "auto":
        return _DTYPE_NAMES.get(asked, asked)
    if hardware.capability < 8.0:
        return "float32" if checkpoint.model_type in _REFUSES_FLOAT16 else "float16"
    return "float16" if checkpoint.stored_dtype == "float16" else "bfloat16"


def flag_for_engine(checkpoint: Checkpoint, options: Options) -> str | None:
    """A quantized checkpoint gets no flag: vLLM then picks the fastest kernel for its method."""
    asked = asked_method(options)
    stored = checkpoint.quantization
    if stored is None or asked in _OTHER_KERNELS:
        return asked
    return None if "quantization_config" in checkpoint.config or stored.method not in ("awq", "gptq") else stored.method


def check_precision(checkpoint: Checkpoint, options: Options, hardware: Hardware, schema: Schema) -> Failure | None:
    chosen = precision(checkpoint, options, hardware)
    return (
        _check_agreement(checkpoint, asked_method(options), schema)
        or _check_support(chosen.method, hardware, schema)
        or _check_dtype(checkpoint, chosen, hardware)
    )


def _check_agreement(checkpoint: Checkpoint, asked: str | None, schema: Schema) -> Failure | None:
    stored = checkpoint.quantization.method if checkpoint.quantization else None
    details = {"requested": asked, "checkpoint": stored}
    if asked is None or (stored and asked in {stored, *_SPELLINGS.get(stored, ()), *_OTHER_KERNELS}):
        return None
    if stored and (stored.startswith(_OVERRULES_THE_FLAG) or (stored, checkpoint.model_type) in _OWN_METHODS):
        return None
    if stored:
        message = f"QUANTIZATION is {quoted(asked)}, but {checkpoint.name} is quantized with {quoted(stored)}."
        return _mismatch(message, "Unset QUANTIZATION: the method is read from the checkpoint.", details)
    if asked in _ONLINE_BITS:
        return None
    if schema.quantizations and asked not in schema.quantizations | _PLUGINS.keys():
        message = f"vLLM {schema.version} has no method {quoted(asked)}{did_you_mean(asked, schema.quantizations)}."
        return _mismatch(message, "Unset QUANTIZATION, or set QUANTIZATION=fp8 to halve plain weights.", details)
    message = f"QUANTIZATION is {quoted(asked)}, but {checkpoint.name} has plain weights, which it cannot convert."
    fix = (
        f"Set MODEL_NAME to a checkpoint that is already {asked.upper()}, unset QUANTIZATION, "
        "or set QUANTIZATION=fp8 to halve these weights as they load."
    )
    return _mismatch(message, fix, details)


def _check_support(method: str | None, hardware: Hardware, schema: Schema) -> Failure | None:
    if method is None:
        return None
    other = "Set MODEL_NAME to an AWQ, GPTQ or FP8 checkpoint"
    if method == "mlx" or (schema.quantizations and not schema.quantizations & {method, *_SPELLINGS.get(method, ())}):
        fix = f"{other}, or use an image with {_PLUGINS[method]}." if method in _PLUGINS else f"{other}."
        return _mismatch(f"This build of vLLM {schema.version} cannot load {quoted(method)}.", fix, {"method": method})
    needed = schema.least_capabilities.get(method, 0)
    if hardware.capability < needed:
        message = f"{method} needs compute capability {needed}, and {hardware.name} has {hardware.capability}."
        details = {"method": method, "needed_capability": needed, "capability": hardware.capability}
        return _mismatch(message, f"{other}, or choose an Ampere or newer GPU.", details)
    return None


def _check_dtype(checkpoint: Checkpoint, chosen: Precision, hardware: Hardware) -> Failure | None:
    if chosen.dtype == "bfloat16" and hardware.capability < 8.0:
        message = f"bfloat16 needs compute capability 8.0, and {hardware.name} has {hardware.capability}."
    elif chosen.dtype == "float16" and checkpoint.model_type in _REFUSES_FLOAT16:
        message = f"vLLM does not run {checkpoint.model_type} models in float16."
    elif chosen.method == "mxfp4" and chosen.dtype != "bfloat16":
        message = f"mxfp4 runs only in bfloat16, not {chosen.dtype}."
    else:
        return None
    return Failure(Code.INVALID_CONFIG, message, "Set DTYPE=auto.")


def _mismatch(message: str, fix: str, details: dict[str, Any]) -> Failure:
    return Failure(Code.QUANTIZATION_MISMATCH, message, fix, details)
