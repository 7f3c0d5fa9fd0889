"""Whether this vLLM can build the model at all."""

from vllm_worker.config import images
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.fit.case import Case


def check_architecture(case: Case) -> Failure | None:
    checkpoint = case.metadata.checkpoint
    if not case.schema.installed or not checkpoint.architectures or "model_class_overrides" in case.options:
        return None
    if images.implements(case.schema.architectures, checkpoint.architectures):
        return _unless_trusted(case) if _needs_its_code_to_be_read(case) else None
    if checkpoint.config.get("is_encoder_decoder"):  # the fallback on Transformers has no cross-attention
        return _no_encoder_decoder(case)

    is_in_transformers = checkpoint.architectures[0] in case.schema.transformers_architectures
    if is_in_transformers and not _needs_its_code_to_be_read(case):
        return None
    if is_in_transformers or "AutoModel" in _own_code(case):
        return _unless_trusted(case, images.needed_for(checkpoint.architectures))
    return _unknown_architecture(case)


def _own_code(case: Case) -> str:
    return str(case.metadata.checkpoint.config.get("auto_map") or "")


def _needs_its_code_to_be_read(case: Case) -> bool:
    """Says whether its config or its tokenizer is of a class that only its repo has."""
    schema = case.schema
    if not schema.model_types or case.metadata.checkpoint.model_type in schema.model_types:
        return False
    tokenizer = case.metadata.tokenizer_config or {}
    is_known_tokenizer = str(tokenizer.get("tokenizer_class")) in schema.transformers_architectures
    return "AutoConfig" in _own_code(case) or ("auto_map" in tokenizer and not is_known_tokenizer)


def _unless_trusted(case: Case, other_image: images.Image | None = None) -> Failure | None:
    if case.options.get("trust_remote_code"):
        return None
    fix = "If you trust that code, set TRUST_REMOTE_CODE=true."
    if other_image:
        fix += f" Or use {other_image}."
    return Failure(
        Code.INVALID_CONFIG, f"{case.metadata.checkpoint.name} loads only with the Python code in its repo.", fix
    )


def _no_encoder_decoder(case: Case) -> Failure:
    names = case.metadata.checkpoint.architectures
    other_image = images.needed_for(names)
    message = f"vLLM {case.schema.version} does not run the encoder-decoder architecture {quoted(names[0])}."
    fix = f"Use {other_image}." if other_image else "Set MODEL_NAME to a decoder-only model."
    return Failure(Code.UNSUPPORTED_MODEL, message, fix)


def _unknown_architecture(case: Case) -> Failure:
    schema = case.schema
    names = case.metadata.checkpoint.architectures
    fallback = f"Transformers {schema.transformers_version}" if schema.transformers_version else "its Transformers"
    return Failure(
        Code.UNSUPPORTED_MODEL,
        f"Neither vLLM {schema.version} nor {fallback} knows the architecture {quoted(names[0])}.",
        f"Use {images.needed_for(names) or images.NEWER_IMAGE}, or set MODEL_NAME to another model.",
        {"architectures": names[:5], "vllm": schema.version, "transformers": schema.transformers_version},
    )
