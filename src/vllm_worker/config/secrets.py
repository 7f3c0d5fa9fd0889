"""Which values may be shown in a file, a diff or a log. It lists what is safe, as anything else may hold a secret."""

import re
from collections.abc import Iterator
from typing import Any

from vllm_worker.config import images

REFERENCE = re.compile(r"\{\{\s*RUNPOD_SECRET_([\w./-]+)\s*\}\}")  # RunPod puts the secret in its place

# These hold names, paths, templates, or JSON that is only about the model.
_HARMLESS_TEXT = frozenset(
    """MODEL MODEL_NAME BASE_MODEL_NAME
    REVISION MODEL_REVISION BASE_MODEL_REVISION CODE_REVISION TOKENIZER TOKENIZER_NAME
    TOKENIZER_REVISION TOKENIZER_MODE GGUF_FILE SERVED_MODEL_NAME OPENAI_SERVED_MODEL_NAME_OVERRIDE CHAT_TEMPLATE
    CUSTOM_CHAT_TEMPLATE DEFAULT_CHAT_TEMPLATE_KWARGS RESPONSE_ROLE OPENAI_RESPONSE_ROLE LORA_MODULES LORA_SOURCES
    LORA_TARGET_MODULES DEFAULT_MM_LORAS BASE_PATH BAKED_MODEL_DIR DOWNLOAD_DIR HF_HOME HF_HUB_CACHE HF_CONFIG_PATH
    VLLM_CACHE_ROOT VLLM_CONFIG_FILE CONFIG CONFIG_FORMAT LOAD_FORMAT IGNORE_PATTERNS FIT_CHECK START_MODE WORKER_MODE
    LOG_FORMAT PLAIN_STREAM_FORMAT ENGINE_FEATURES ENGINE_START_METHOD ENGINE_PYTHON IGNORED_REQUEST_FIELDS HOST
    HTTP_HOST HEALTH_CHECK_PATH ROOT_PATH ALLOWED_ORIGINS ALLOWED_METHODS ALLOWED_HEADERS ALLOWED_MEDIA_DOMAINS
    ALLOWED_LOCAL_MEDIA_PATH QUANTIZATION QUANTIZATION_CONFIG KV_CACHE_DTYPE KV_CACHE_DTYPE_SKIP_LAYERS MODEL_IMPL TASK
    HF_OVERRIDES ROPE_SCALING GENERATION_CONFIG OVERRIDE_GENERATION_CONFIG POOLER_CONFIG TOOL_CALL_PARSER
    TOOL_PARSER_PLUGIN REASONING_PARSER REASONING_PARSER_PLUGIN REASONING_CONFIG STRUCTURED_OUTPUTS_CONFIG
    GUIDED_DECODING_BACKEND SPECULATIVE_CONFIG SPECULATIVE_METHOD SPECULATIVE_MODEL SPECULATIVE_MODEL_REVISION
    SPECULATIVE_QUANTIZATION SPEC_METHOD SPEC_MODEL COMPILATION_CONFIG OPTIMIZATION_LEVEL CUDAGRAPH_CAPTURE_SIZES
    KERNEL_CONFIG ATTENTION_BACKEND VLLM_ATTENTION_BACKEND ATTENTION_CONFIG MOE_BACKEND MAMBA_BACKEND EPLB_CONFIG
    DISTRIBUTED_EXECUTOR_BACKEND DATA_PARALLEL_BACKEND LIMIT_MM_PER_PROMPT MM_PROCESSOR_KWARGS MEDIA_IO_KWARGS
    MM_ENCODER_ATTN_BACKEND LOGITS_PROCESSORS MIDDLEWARE WORKER_CLS WORKER_EXTENSION_CLS SCHEDULER_CLS VLLM_PLUGINS
    VLLM_LOGGING_LEVEL VLLM_WORKER_MULTIPROC_METHOD RUNPOD_LOG_LEVEL PYTORCH_CUDA_ALLOC_CONF""".split()  # noqa: SIM905
)
_NUMBER_OR_SWITCH = re.compile(
    r"[-+]?[\d.,_]{1,16}(e-?\d+)? ?[kmg%s]?|true|false|yes|no|on|off|auto|none", re.IGNORECASE
)
_KEYS = ("API_KEY", "VLLM_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_CREDENTIAL = re.compile(r"\b(hf_|rpa_)[A-Za-z0-9]{20,}|://[^/\s]*@|://\S*[?&]\w*(token|key|sig)\w*=", re.IGNORECASE)


def has_a_credential(text: str) -> bool:
    """Finds one that was pasted into a value which is usually harmless."""
    return bool(_CREDENTIAL.search(text))


def is_harmless(setting: str, text: str) -> bool:
    """Takes the variable of a known setting."""
    if setting in _KEYS or has_a_credential(text):
        return False
    if setting in _HARMLESS_TEXT or _NUMBER_OR_SWITCH.fullmatch(text):
        return True
    flag = _flag_of(setting)
    return text.lower() in map(str.lower, flag.get("choices", ()))


def may_hold_a_secret(setting: str) -> bool:
    """Says whether it is one of vLLM's flags for free text or JSON, such as the config of a connector."""
    flag = _flag_of(setting)
    is_free = flag.get("kind") in ("text", "json", "list") and not flag.get("choices")
    return is_free and setting not in _HARMLESS_TEXT


def _flag_of(setting: str) -> dict[str, Any]:
    return images.DEFAULT.flags.get(setting.lower()) or images.NEXT.flags.get(setting.lower()) or {}


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
