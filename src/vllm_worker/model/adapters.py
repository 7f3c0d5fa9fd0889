"""Whether vLLM can serve a LoRA adapter, by its config and the shapes of its weights."""

import re
from collections.abc import Collection, Mapping, Sequence

from vllm_worker.failures import quoted
from vllm_worker.model.shape import Config, Shape, number

_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "a bias",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QALoRA",
}
_SAVED_HEADS = ("classifier", "score")
_OF_A_COPY = re.compile(
    r"^meta-|[-_.](unsloth|bnb|[48]bit|awq|gptq|int[48]|fp8|block|[nm][vx]fp4|bf16|hf|dynamic|quantized|w\d+a\d+)\b"
)
_PROJECTION = re.compile(r"(?!.*(?:vis|audio|experts)).*\.layers\.(\d+)\..*\b(\w+)_proj\.lora_([AB])\.weight")
_READS_HIDDEN = ("q", "k", "v", "gate", "up")
_WRITES_HIDDEN = ("o", "down")


def lora_rank(config: Config) -> int:
    pattern = config["rank_pattern"] if isinstance(config.get("rank_pattern"), dict) else {}
    return max([number(config, "r"), *(number(pattern, module) for module in pattern)])


def unsupported_feature(config: Config) -> str | None:
    saved = config["modules_to_save"] if isinstance(config.get("modules_to_save"), list) else []
    if any(module not in _SAVED_HEADS for module in saved):
        return "it replaces whole modules (modules_to_save)"
    if config.get("bias", "none") != "none":
        return "it has a bias"
    return next((f"it uses {name}" for key, name in _FEATURES.items() if config.get(key)), None)


def other_base(config: Config, model_names: Collection[str]) -> str | None:
    """Another owner's copy, or a quantized one, counts as the same model. A path on somebody's disk says nothing."""
    base = config.get("base_model_name_or_path")
    if not (model_names and isinstance(base, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", base)):
        return None
    return None if _bare(base) in map(_bare, model_names) else f"it was trained on {quoted(base)}"


def _bare(name: str) -> str:
    return _OF_A_COPY.sub("", name.lower().rpartition("/")[2])


def misfit(tensors: Mapping[str, Sequence[int]], shape: Shape | None, most_rank: int) -> str | None:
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
