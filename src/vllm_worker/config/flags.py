"""vLLM's flags as typed options, and options as its arguments."""

import json
import re
from collections.abc import Mapping
from typing import Any

from vllm_worker.config import values
from vllm_worker.config.schema import Flag, Schema

Options = dict[str, Any]  # by snake-case flag name

AUTO = "auto"  # of a parser: the worker chooses it
AUTO_CONTEXT = -1  # vLLM's spelling of "the longest that fits"

# The worker owns the engine's socket and its one API process. Several of these are also common variable names.
_RESERVED = re.compile(
    r"host|port|uds|config|api_key|hf_token|headless|grpc.*|ssl_.*|enable_ssl_refresh|root_path|api_server_count"
    r"|data_parallel_(multi_port_external_lb|external_lb|hybrid_lb|supervisor_port)"
)
_LOWER_CASE = {"quantization", "load_format", "config_format", "tokenizer_mode", "kv_cache_dtype"}
_DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_AT_LEAST_ONE = {
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "max_loras",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
}


def is_reserved(name: str) -> bool:
    return bool(_RESERVED.fullmatch(name))


def parse_option(name: str, flag: Flag, text: str) -> Any:
    """Raises ValueError with what the value must be. vLLM's parser judges the rest."""
    match name:
        case "max_model_len":
            return _context_length(text)
        case "gpu_memory_utilization":
            return _share(text)
        case "optimization_level":
            return values.parse_choice(text.upper().removeprefix("O"), "0123")
        case "limit_mm_per_prompt" if not text.startswith("{"):
            return _counts(text)
        case "allowed_origins" | "allowed_methods" | "allowed_headers":
            return json.dumps(values.parse_list(text))
        case "dtype":
            text = _DTYPE_SPELLINGS.get(text.lower(), text)
        case _ if name in _LOWER_CASE:
            text = text.lower()
    value = _by_kind(flag, text)
    if name in _AT_LEAST_ONE and value < 1:
        raise ValueError("1 or more")
    return value


def _by_kind(flag: Flag, text: str) -> Any:
    if flag.choices and flag.kind in ("int", "text"):
        text = values.parse_choice(text, flag.choices)
    match flag.kind:
        case "switch" | "bool":
            return values.parse_bool(text)
        case "int":
            return values.parse_int(text)
        case "float":
            return values.parse_float(text)
        case "json":
            return values.parse_object(text)
        case "list" | "repeated":
            return values.parse_list(text)
        case "text":
            return _normal_json(text) if text.startswith(("{", "[")) else text


def _normal_json(text: str) -> str:
    try:
        return json.dumps(values.parse_json(text))
    except ValueError:
        return text  # such as the address [::1]; vLLM judges it


def _context_length(text: str) -> int:
    if text.lower() in ("auto", "-1"):
        return AUTO_CONTEXT
    try:
        length = values.parse_int(text)
        if length > 0:
            return length
    except ValueError:
        pass
    raise ValueError("a number of tokens, or auto")


def _share(text: str) -> float:
    share = values.parse_float(text)
    if not 0 < share <= 1:
        raise ValueError("a share between 0 and 1, such as 0.9")
    return share


def _counts(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"(\w+) *[=:] *(\d{1,9})", item) for item in values.parse_list(text)]
    if not pairs or not all(pairs):
        raise ValueError("JSON, or pairs such as image=1,video=0")
    return {pair[1].lower(): int(pair[2]) for pair in pairs if pair}


def to_arguments(options: Mapping[str, Any], schema: Schema) -> list[str]:
    return [word for name, value in options.items() for word in _words(name, schema.flags[name], value)]


def _words(name: str, flag: Flag, value: Any) -> list[str]:
    dashed = name.replace("_", "-")
    match flag.kind:
        case "switch":
            return [f"--{dashed}"] if value else []
        case "bool":
            return [f"--{dashed}" if value else f"--no-{dashed}"]
        case "list":
            return [f"--{dashed}", *map(as_value, value)] if value else []
        case "repeated":
            return [f"--{dashed}={item}" for item in value]
        case _:  # joined by "=", so that a value is never taken for a flag
            return [f"--{dashed}={json.dumps(value) if isinstance(value, dict) else value}"]


def as_value(item: str) -> str:
    """An item of a list cannot be joined to its flag. So a space keeps it from being one, until `from_values`."""
    return f" {item}" if item.startswith("-") else item


def from_values(items: list[Any]) -> list[Any]:
    return [item[1:] if isinstance(item, str) and item.startswith(" -") else item for item in items]


def as_variables(options: Mapping[str, Any]) -> str:
    """Writes options as a user would type them into the form."""
    return " ".join(f"{name.upper()}={as_text(value)}" for name, value in options.items())


def as_text(value: Any) -> str:
    if value == AUTO_CONTEXT:
        return "auto"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
