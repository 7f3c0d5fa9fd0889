"""What each part of a deployment must have. Each function gives its weight files, or raises Failure."""

from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.references import Reference, parse_reference
from vllm_worker.failures import Code, Failure
from vllm_worker.model import files, tunes
from vllm_worker.model.locate import Needs
from vllm_worker.model.source import Source, read_json

_FORMATS_WITH_KNOWN_FILES = ("auto", "hf", "safetensors", "pt", "mistral", "bitsandbytes")
_USUAL_TOKENIZERS = ("auto", "hf", "slow", "mistral")


def verifier(source: Source, *, may_be_a_path: bool = True) -> Reference | None:
    """A repo in the speculators format holds a draft model, and names the model that it drafts for."""
    try:
        named = read_json(source, "config.json")["speculators_config"]["verifier"]["name_or_path"]
        reference = parse_reference(named, "MODEL_NAME")
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    if (reference.is_path or reference.in_object_store) and not may_be_a_path:
        message = f"{source.label} names a folder as the model that it drafts for, which a repo of the Hub may not."
        raise Failure(
            Code.UNSUPPORTED_MODEL, message, "Set MODEL_NAME to that model, and SPECULATIVE_MODEL to this one."
        )
    return reference


def is_gguf(weight_files: list[str]) -> bool:
    return any(name.endswith(".gguf") for name in weight_files)


def model_needs(deployment: Deployment, model: Reference, *, planning_only: bool, has_tokenizer: bool) -> Needs:
    """With `has_tokenizer`, another part has that."""
    options = deployment.options
    load_format = options.get("load_format", "auto")
    gguf_file = _gguf_file(model)

    def needs(source: Source) -> list[str]:
        if tunes.is_an_adapter(source) and not gguf_file:
            return files.adapter_files(source)
        weights = files.weight_files(source, load_format, gguf_file)
        has_config = bool(source.files & {"config.json", "params.json"}) or "hf_config_path" in options
        if is_gguf(weights):
            if not (planning_only or has_tokenizer or (has_config and files.has_tokenizer(source))):
                message = f"{source.label} is GGUF, which vLLM loads with the original model's config and tokenizer."
                raise Failure(
                    Code.INVALID_CONFIG, message, "Set TOKENIZER_NAME to the repo that it was converted from."
                )
            return weights
        if not has_config:
            raise _lacks(source, "config.json", model.variable, "a model in the Hugging Face format")
        if planning_only or verifier(source):
            return weights
        if not weights and load_format in _FORMATS_WITH_KNOWN_FILES:
            raise _lacks(source, "weights that vLLM can load", model.variable, "a safetensors checkpoint")
        has_own_way = (
            options.get("skip_tokenizer_init") or options.get("tokenizer_mode", "auto") not in _USUAL_TOKENIZERS
        )
        if not (has_tokenizer or has_own_way or files.has_tokenizer(source)):
            raise _lacks(source, "tokenizer", "TOKENIZER_NAME", "a repo that has one", Code.INVALID_CONFIG)
        return weights

    return needs


def _gguf_file(model: Reference) -> str | None:
    return Path(model.name).name if model.is_path and model.name.endswith(".gguf") else model.gguf_file


def tokenizer_needs(source: Source) -> list[str]:
    if not files.has_tokenizer(source):
        raise _lacks(source, "tokenizer", "TOKENIZER_NAME", "a repo that has one", Code.INVALID_CONFIG)
    return []


def draft_needs(source: Source) -> list[str]:
    weights = files.weight_files(source, "auto", None)
    if weights:
        return weights
    raise _lacks(source, "weights", "SPECULATIVE_MODEL", "a draft model", Code.INVALID_CONFIG)


def adapter_needs(source: Source) -> list[str]:
    weights = files.adapter_files(source)
    if weights and "adapter_config.json" in source.files:
        return weights
    what = "adapter_config.json and adapter weights"
    raise _lacks(source, what, "LORA_MODULES", "PEFT adapters", Code.INVALID_CONFIG)


def _lacks(source: Source, what: str, variable: str, remedy: str, code: Code = Code.UNSUPPORTED_MODEL) -> Failure:
    return Failure(code, f"{source.label} has no {what}.", f"Set {variable} to {remedy}.")
