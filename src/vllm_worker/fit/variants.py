"""Which kind of model a case serves, and what benchmarks.steps has measured of that kind without the compiler."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vllm_worker.fit.case import Case
from vllm_worker.model.checkpoint import stated_quantization
from vllm_worker.model.shape import text_config

MAX_LAUNCH_RATIO = 1.25
GENERATIONS = {80: "Ampere", 86: "Ampere", 89: "Ada", 90: "Hopper"}

_SPEECH_ARCHITECTURES = re.compile(r"Whisper|ASR|Asr")
_POOLING_ARCHITECTURES = re.compile(r"(Classification|Embedding|EmbeddingModel|RewardModel|ForRanking)$")


@dataclass(frozen=True)
class Measured:
    launch_ratio: float  # over plain vLLM's, in the kind of step where that is highest
    needs_fused_norm: bool


def task_of(case: Case) -> Literal["text", "pooling", "speech"]:
    """Pooling is vLLM's word for embeddings, scores and classes. The rules are those of its `--runner auto`."""
    checkpoint = case.metadata.checkpoint
    options = case.options
    architecture = "".join(checkpoint.architectures[:1])
    if options.get("runner") == "pooling" or options.get("convert") in ("embed", "classify"):
        return "pooling"
    if _SPEECH_ARCHITECTURES.search(architecture):
        return "speech"
    is_encoder = checkpoint.shape is not None and not checkpoint.shape.caches
    pools_by_itself = case.metadata.is_sentence_transformer or is_encoder or _POOLING_ARCHITECTURES.search(architecture)
    return "pooling" if pools_by_itself and options.get("runner") != "generate" else "text"


def variant_of(case: Case) -> str:
    """Names all that decides which kernels a step launches, as in "Qwen3ForCausalLM, awq 4". Sizes do not."""
    checkpoint = case.metadata.checkpoint
    options = case.options
    stores_fp8_cache = checkpoint.quantization is not None and checkpoint.quantization.fp8_kv_cache
    traits = {
        "experts": checkpoint.shape and checkpoint.shape.experts,
        "inputs for each layer": text_config(checkpoint.config).get("hidden_size_per_layer_input"),
        "pooling": task_of(case) == "pooling",
        "adapters": options.get("enable_lora"),
        "speculation": options.get("speculative_config"),
        "quantized cache": stores_fp8_cache or options.get("kv_cache_dtype", "auto") != "auto",
        "another implementation": options.get("model_impl", "auto") not in ("auto", "vllm"),
    }
    present = [name for name, value in traits.items() if value]
    return ", ".join([*checkpoint.architectures[:1], *_quantization(case), *present])


def _quantization(case: Case) -> list[str]:
    checkpoint = case.metadata.checkpoint
    stored = checkpoint.quantization
    if stored is None:
        method = case.options.get("quantization")
        return [f"{method} at load"] if method else []

    stated = stated_quantization(checkpoint.config)
    words = [stored.method, stored.bits, stated.get("format")]
    if stated.get("weight_block_size"):
        words.append("in blocks")
    return [" ".join(str(word) for word in words if word)]


def measured(case: Case) -> Measured | None:
    """Returns None for a variant, a generation of cards or a release of vLLM that was not measured."""
    generation = GENERATIONS.get(case.hardware.architecture)
    row = _table(case.schema.version).get("variants", {}).get(variant_of(case), {})
    if generation not in row.get("launch_ratios", {}):
        return None
    return Measured(row["launch_ratios"][generation], row["needs_fused_norm"])


def is_never_compiled(case: Case) -> bool:
    never_compiled = _table(case.schema.version).get("never_compiled", ())
    return any(name in never_compiled for name in case.metadata.checkpoint.architectures)


def table_file(vllm_version: str) -> Path:
    """`make images` writes one for each image."""
    release = vllm_version.partition("+")[0]
    return Path(__file__).with_name("steps") / f"{release}.json"


@functools.cache
def _table(vllm_version: str) -> dict[str, Any]:
    file = table_file(vllm_version)
    return json.loads(file.read_text()) if file.is_file() else {}
