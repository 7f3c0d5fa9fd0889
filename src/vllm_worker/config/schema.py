"""What the installed vLLM offers, as its own code described it at install time."""

import functools
import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from packaging.version import InvalidVersion, Version

from vllm_worker.config import images

FlagKind = Literal["switch", "bool", "int", "float", "json", "list", "repeated", "text"]


@dataclass(frozen=True)
class Flag:
    kind: FlagKind  # a switch has no --no- form
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    group: str = ""  # its heading in vllm serve --help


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
    template_folders: tuple[Path, ...] = ()
    reasoning_tokens: dict[str, list[str]] = field(default_factory=dict)  # what a parser needs in the vocabulary
    least_capabilities: dict[str, float] = field(default_factory=dict)  # by the method of quantization
    is_elsewhere: bool = False  # it stands for the image, whose files are not on this machine
    gaps: tuple[str, ...] = ()  # what the worker does without on this vLLM, as sentences
    variables: dict[str, str] = field(default_factory=dict)  # the kinds of vLLM's own, for config/vllm_variables.py

    @functools.cached_property
    def spellings(self) -> dict[str, tuple[str, bool]]:
        """Maps every option string to its flag's name and whether it is the negated form."""
        known: dict[str, tuple[str, bool]] = {}
        for name, flag in self.flags.items():
            dashed = name.replace("_", "-")
            known |= dict.fromkeys((f"--{dashed}", *flag.aliases), (name, False))
            if flag.kind == "bool":
                known[f"--no-{dashed}"] = (name, True)
        return known

    @property
    def vllm_folder(self) -> Path | None:
        folders = (parent for folder in self.template_folders for parent in folder.parents)
        return next((folder for folder in folders if folder.name == "vllm"), None)

    @property
    def installed(self) -> bool:
        return bool(self.architectures)

    def as_in_image(self) -> "Schema":
        plugins = {"bitsandbytes", "gguf"} if self.quantizations else set()
        return replace(self, device="cuda", quantizations=self.quantizations | plugins, is_elsewhere=True)

    @property
    def sizes_cache_after_warmup(self) -> bool:
        """From 0.35 on, vLLM takes the whole GPU by default and keeps a margin of its own."""
        return self.device == "cuda" and _release_of(self.version) >= (0, 35)

    @property
    def splits_graph_sizes(self) -> bool:
        """From 0.36 on, the CUDA graphs of prompts and of decoding have sizes of their own."""
        return _release_of(self.version) >= (0, 36)


def parse_schema(text: str) -> Schema:
    dump: dict[str, Any] = json.loads(text)
    names: dict[str, Any] = {key: frozenset(listed) for key, listed in dump["names"].items()}
    return Schema(
        version=dump["version"],
        device=dump["device"],
        cuda_version=dump["cuda_version"],
        transformers_version=dump["transformers_version"],
        flags=_flags(dump["flags"]),
        template_folders=tuple(map(Path, dump.get("template_folders", ()))),
        reasoning_tokens=dump.get("reasoning_tokens", {}),
        variables=dump.get("variables", {}),
        least_capabilities=dump.get("least_capabilities", {}),
        request_fields={route: frozenset(fields) for route, fields in dump["request_fields"].items()},
        gaps=tuple(dump.get("gaps", ())),
        **names,
    )


def _release_of(version: str) -> tuple[float, ...]:
    """A build from source with no tag in reach calls itself dev, or 0.1.devN. It counts as newer than any release."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return (math.inf,)
    has_no_tag = parsed.is_devrelease and parsed.release < (0, 2)
    return (math.inf,) if has_no_tag else (parsed.major, parsed.minor)


def _flags(dump: dict[str, Any]) -> dict[str, Flag]:
    return {
        name: Flag(flag["kind"], tuple(flag.get("choices", ())), tuple(flag.get("aliases", ())), flag.get("group", ""))
        for name, flag in dump.items()
    }


SHIPPED_VLLM_VERSION = images.DEFAULT.vllm

# The flags that the worker itself reads or sets, which `check-vllm` looks for in a new release.
_FLAGS_WE_USE: dict[FlagKind, str] = {
    "bool": "enforce_eager enable_lora trust_remote_code enable_auto_tool_choice language_model_only "
    "enable_chunked_prefill disable_sliding_window skip_tokenizer_init enable_log_requests "
    "disable_uvicorn_access_log enable_expert_parallel",
    "int": "tensor_parallel_size pipeline_parallel_size data_parallel_size max_model_len max_num_seqs "
    "max_num_batched_tokens block_size kv_cache_memory_bytes num_gpu_blocks_override max_loras max_lora_rank "
    "decode_context_parallel_size prefill_context_parallel_size offload_group_size offload_num_in_group "
    "offload_prefetch_step max_cpu_loras max_cudagraph_capture_size",
    "float": "gpu_memory_utilization cpu_offload_gb mm_processor_cache_gb",
    "json": "hf_overrides speculative_config limit_mm_per_prompt structured_outputs_config "
    "default_chat_template_kwargs override_generation_config",
    "list": "served_model_name lora_modules allowed_media_domains api_key",
    "text": "model revision tokenizer tokenizer_revision dtype kv_cache_dtype quantization load_format config_format "
    "tokenizer_mode download_dir chat_template tool_call_parser reasoning_parser runner convert hf_config_path uds "
    "attention_backend allowed_local_media_path performance_mode",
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


@functools.cache
def shipped_schema(image: images.Image = images.DEFAULT) -> Schema:
    """Returns the flags of an image's vLLM, for where that is not installed."""
    of_the_image = replace(WITHOUT_ENGINE, version=image.vllm, flags=_flags(image.flags))
    return replace(of_the_image, variables=image.variables, least_capabilities=image.least_capabilities)


@functools.cache
def image_schema(image: images.Image) -> Schema:
    """Returns all that a worker of this image checks its settings against."""
    names: dict[str, Any] = {kind: frozenset(listed) for kind, listed in image.names.items()}
    if "transformers_architectures" in names:  # without the fallback's, no architecture can be ruled out
        names["architectures"] = frozenset(image.architectures)
    return replace(shipped_schema(image), reasoning_tokens=image.reasoning_tokens, **names).as_in_image()
