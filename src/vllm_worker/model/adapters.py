"""Whether vLLM can serve a LoRA adapter, by its config and the shapes of its weights."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

from vllm_worker.failures import quoted
from vllm_worker.model.adapter_weights import CONFIG, WEIGHTS
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.model.shape import Config, Shape, number
from vllm_worker.model.source import Source, read_json
from vllm_worker.model.weights import read_tensors

MERGE = (
    "Merge it into its base and serve the result: in PEFT, model.merge_and_unload().save_pretrained(FOLDER), "
    "and then tokenizer.save_pretrained(FOLDER)."
)

_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "a bias (lora_bias)",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
    "trainable_token_indices": "trained tokens (trainable_token_indices)",
}
_INITS_THAT_LEAVE_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_OF_PLAIN_LORA = re.compile(r".*\.lora_(embedding_)?[AB](\.weight)?")
_OF_THE_VOCABULARY = re.compile(r".*\b(embed_tokens|lm_head|wte|word_embeddings)\.(?P<part>.+)")
_NEVER_ADAPTED = re.compile(r"\bpooler\.|\b(classifier|score)\.(\w+\.)?lora_|\bembeddings\.\w+\.lora_")
_SAVED_HEADS = ("classifier", "score")
_LISTED_IN_VAIN = "pre_classifier"  # PEFT names it for any classifier. Where it exists, its tensors show that.
_OF_A_COPY = re.compile(
    r"^meta-|[-_.](unsloth|bnb|[48]bit|awq|gptq|int[48]|fp8|block|[nm][vx]fp4|bf16|hf|dynamic|quantized|gguf|autoround|w\d+a\d+)\b"
)
_PROJECTION = re.compile(r"(?!.*(?:vis|audio|experts)).*\.layers\.(\d+)\..*\b(\w+)_proj\.lora_([AB])\.weight")
_READS_HIDDEN = ("q", "k", "v", "gate", "up")
_WRITES_HIDDEN = ("o", "down")


def lora_rank(config: Config) -> int:
    pattern = config["rank_pattern"] if isinstance(config.get("rank_pattern"), dict) else {}
    return max([number(config, "r"), *(number(pattern, module) for module in pattern)])


def unsupported_feature(config: Config) -> str | None:
    method = str(config.get("peft_type") or "LORA")
    if method.upper() != "LORA":
        return f"its method is {quoted(method)}, and vLLM attaches only LoRA"
    saved = config["modules_to_save"] if isinstance(config.get("modules_to_save"), list) else []
    replaced = [str(module) for module in saved if module not in (*_SAVED_HEADS, _LISTED_IN_VAIN)]
    if replaced:
        return f"it has trained {quoted(', '.join(replaced))} whole (modules_to_save), as is done for added tokens"
    if config.get("bias", "none") != "none":
        return "it has a bias"
    init = config.get("init_lora_weights")
    if isinstance(init, str) and init.lower() not in _INITS_THAT_LEAVE_THE_BASE:
        return f"init_lora_weights={quoted(init)} has changed its base's weights too"
    return next((f"it uses {name}" for key, name in _FEATURES.items() if config.get(key)), None)


def unsupported_tensor(tensors: Mapping[str, Sequence[int]], base: Checkpoint) -> str | None:
    """Goes by the header. PEFT saves more than the config says, and vLLM fails on some of it and skips the rest."""
    for name, sizes in tensors.items():
        of_the_vocabulary = _OF_THE_VOCABULARY.fullmatch(name)
        if of_the_vocabulary:
            reason = _of_the_vocabulary(of_the_vocabulary["part"], sizes, base)
        elif _NEVER_ADAPTED.search(name):
            reason = f"it adapts {quoted(name.partition('.lora_')[0])}, which vLLM would leave as it is"
        elif _OF_PLAIN_LORA.fullmatch(name) or set(_SAVED_HEADS) & set(name.split(".")):
            reason = None
        else:
            reason = f"it holds {quoted(name)}, which is no part of plain LoRA"
        if reason:
            return reason
    return None


def _of_the_vocabulary(part: str, sizes: Sequence[int], base: Checkpoint) -> str | None:
    tokens = max(sizes, default=0)
    spans_the_vocabulary = part in ("weight", "base_layer.weight", "lora_embedding_A", "lora_B.weight")
    if base.shape and spans_the_vocabulary and base.shape.vocab not in sizes:
        return f"tokens were added or its embeddings resized: it has {tokens:,}, and its base {base.shape.vocab:,}"
    if part == "base_layer.weight":  # PEFT's copy of the base's own
        return None
    if not part.startswith("lora_"):
        return "it has saved its embeddings or its lm_head whole, as PEFT does when tokens were added"
    if part.startswith("lora_embedding") and "gemma" in base.model_type:
        return "it adapts embeddings that this model scales, and vLLM would not scale the adapter's part"
    return None


def other_base(config: Config, model_names: Collection[str]) -> str | None:
    """Another owner's copy, or a quantized one, counts as the same model. A path on somebody's disk says nothing."""
    base = config.get("base_model_name_or_path")
    if not (model_names and isinstance(base, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)):
        return None
    return None if _bare(base) in map(_bare, model_names) else f"it was trained on {quoted(base)}"


def _bare(name: str) -> str:
    return _OF_A_COPY.sub("", name.lower().rpartition("/")[2])


def misfit(tensors: Mapping[str, Sequence[int]], shape: Shape | None, most_rank: float) -> str | None:
    """vLLM would notice these only as it copies them into its slots."""
    if not any("lora_" in name for name in tensors):
        return "it has no LoRA weights"
    for name, sizes in tensors.items():
        found = _PROJECTION.fullmatch(name)
        if not (shape and found and len(sizes) == 2):
            continue
        layer, kind, half = found.groups()
        own_rank, width = sizes if half == "A" else reversed(sizes)
        if own_rank > most_rank:
            return f"its rank is {own_rank}, and MAX_LORA_RANK is {most_rank}"
        faces_hidden = kind in (_READS_HIDDEN if half == "A" else _WRITES_HIDDEN)
        if int(layer) >= shape.layers or (faces_hidden and width != shape.hidden):
            return f"its {kind}_proj of layer {layer} is of a model of another size"
    return None


def why_unusable(source: Source, base: Checkpoint, most_rank: float = math.inf) -> str | None:
    """Reads its config and its header, and no weights."""
    config = read_json(source, CONFIG)
    reason = unsupported_feature(config)
    if lora_rank(config) > most_rank:
        reason = reason or f"its rank is {lora_rank(config)}, and MAX_LORA_RANK is {most_rank}"
    if reason or WEIGHTS not in source.files:
        return reason
    tensors = {tensor.name: tensor.shape for tensor in read_tensors(source, [WEIGHTS])}
    return misfit(tensors, base.shape, most_rank) or unsupported_tensor(tensors, base)
