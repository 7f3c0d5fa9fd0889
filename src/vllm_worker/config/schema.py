"""What the installed vLLM offers, as its own code described it at install time."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

FlagKind = Literal["switch", "bool", "int", "float", "json", "list", "repeated", "text"]


@dataclass(frozen=True)
class Flag:
    kind: FlagKind  # a switch has no --no- form
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Schema:
    version: str
    device: Literal["cpu", "cuda"]
    flags: dict[str, Flag]  # by snake-case name
    cuda_version: str | None = None
    transformers_version: str | None = None
    # An empty set means "not known", and switches its check off.
    architectures: frozenset[str] = frozenset()
    transformers_architectures: frozenset[str] = frozenset()
    model_types: frozenset[str] = frozenset()
    quantizations: frozenset[str] = frozenset()
    tool_parsers: frozenset[str] = frozenset()
    reasoning_parsers: frozenset[str] = frozenset()
    request_fields: dict[str, frozenset[str]] = field(default_factory=dict)  # by route

    @property
    def installed(self) -> bool:
        return bool(self.architectures)

    def as_in_image(self) -> "Schema":
        return replace(self, device="cuda", quantizations=self.quantizations | {"bitsandbytes", "gguf"})

    @property
    def sizes_cache_after_warmup(self) -> bool:
        """From 0.35 on, vLLM takes the whole GPU by default and keeps a margin of its own."""
        return self.device == "cuda" and tuple(int(part) for part in self.version.split(".")[:2]) >= (0, 35)


def parse_schema(text: str) -> Schema:
    dump: dict[str, Any] = json.loads(text)
    return Schema(
        version=dump["version"],
        device=dump["device"],
        cuda_version=dump["cuda_version"],
        transformers_version=dump["transformers_version"],
        flags={name: Flag(f["kind"], tuple(f["choices"]), tuple(f["aliases"])) for name, f in dump["flags"].items()},
        request_fields={route: frozenset(names) for route, names in dump["request_fields"].items()},
        **{key: frozenset(names) for key, names in dump["names"].items()},
    )


SHIPPED_VLLM_VERSION = "0.32.0"

# The flags that the worker itself reads or sets. With them, `fit` works where no engine is installed, and
# `check-vllm` knows what a new release must still have.
_FLAGS_WE_USE: dict[FlagKind, str] = {
    "bool": "enforce_eager enable_lora trust_remote_code enable_auto_tool_choice language_model_only "
    "enable_chunked_prefill disable_sliding_window skip_tokenizer_init enable_log_requests "
    "disable_uvicorn_access_log",
    "int": "tensor_parallel_size pipeline_parallel_size data_parallel_size max_model_len max_num_seqs "
    "max_num_batched_tokens block_size kv_cache_memory_bytes num_gpu_blocks_override max_loras max_lora_rank",
    "float": "gpu_memory_utilization cpu_offload_gb mm_processor_cache_gb",
    "json": "hf_overrides speculative_config limit_mm_per_prompt structured_outputs_config",
    "list": "served_model_name lora_modules allowed_media_domains",
    "text": "model revision tokenizer tokenizer_revision dtype kv_cache_dtype quantization load_format config_format "
    "tokenizer_mode download_dir chat_template tool_call_parser reasoning_parser runner convert hf_config_path uds "
    "attention_backend allowed_local_media_path",
}
WITHOUT_ENGINE = Schema(
    version=SHIPPED_VLLM_VERSION,
    device="cuda",
    flags={name: Flag(kind) for kind, names in _FLAGS_WE_USE.items() for name in names.split()}
    | {
        "tensor_parallel_size": Flag("int", aliases=("-tp",)),
        "dtype": Flag("text", ("auto", "bfloat16", "float", "float16", "float32", "half")),
    },
)
