"""Variables from older workers and their forms: renamed, translated, or set aside."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_worker.config.settings import bad_value
from vllm_worker.config.values import parse_bool, parse_choice, parse_float, parse_int, parse_object
from vllm_worker.failures import Problem

# Read only where the name on the right is unset.
FALLBACKS = {
    "MODEL": "MODEL_NAME",
    "REVISION": "MODEL_REVISION",
    "TOKENIZER": "TOKENIZER_NAME",
    "SERVED_MODEL_NAME": "OPENAI_SERVED_MODEL_NAME_OVERRIDE",
    "CHAT_TEMPLATE": "CUSTOM_CHAT_TEMPLATE",
    "MAX_MODEL_LENGTH": "MAX_MODEL_LEN",
    "OPENAI_RESPONSE_ROLE": "RESPONSE_ROLE",
    "VLLM_ATTENTION_BACKEND": "ATTENTION_BACKEND",
    "VLLM_API_KEY": "API_KEY",
    "HUGGING_FACE_HUB_TOKEN": "HF_TOKEN",
}
_SPECULATIVE: dict[str, tuple[str, Callable[[str], Any]]] = {
    "SPECULATIVE_METHOD": ("method", str.lower),
    "SPECULATIVE_MODEL": ("model", str),
    "NUM_SPECULATIVE_TOKENS": ("num_speculative_tokens", parse_int),
    "NGRAM_PROMPT_LOOKUP_MAX": ("prompt_lookup_max", parse_int),
    "NGRAM_PROMPT_LOOKUP_MIN": ("prompt_lookup_min", parse_int),
    "SPECULATIVE_DRAFT_TENSOR_PARALLEL_SIZE": ("draft_tensor_parallel_size", parse_int),
    "SPECULATIVE_MAX_MODEL_LEN": ("max_model_len", parse_int),
    "SPECULATIVE_QUANTIZATION": ("quantization", str.lower),
    "SPECULATIVE_MODEL_REVISION": ("revision", str),
    "SPECULATIVE_ENFORCE_EAGER": ("enforce_eager", parse_bool),
}
_TASKS = {
    "auto": {},
    "generate": {"RUNNER": "generate"},
    "transcription": {"RUNNER": "generate"},
    "embed": {"RUNNER": "pooling", "CONVERT": "embed"},
    "embedding": {"RUNNER": "pooling", "CONVERT": "embed"},
    "classify": {"RUNNER": "pooling", "CONVERT": "classify"},
    "score": {"RUNNER": "pooling"},
    "reward": {"RUNNER": "pooling"},
}
TRANSLATED = frozenset(
    {*_SPECULATIVE, "TASK", "ROPE_SCALING", "ROPE_THETA", "GUIDED_DECODING_BACKEND", "DISABLE_LOG_REQUESTS"}
)
IGNORED = frozenset(
    """ALLOW_OPENAI_FORMAT BATCH_SIZE_GROWTH_FACTOR DEFAULT_BATCH_SIZE DEFAULT_BATCH_SIZE_GROWTH_FACTOR
    DEFAULT_MIN_BATCH_SIZE DEVICE DISABLE_LOGGING_REQUEST ENABLE_REASONING LONG_LORA_SCALING_FACTORS
    LORA_EXTRA_VOCAB_SIZE
    MAX_CONTEXT_LEN_TO_CAPTURE MAX_SEQ_LEN_TO_CAPTURE MIN_BATCH_SIZE NUM_LOOKAHEAD_SLOTS PREEMPTION_CHECK_PERIOD
    PREEMPTION_CPU_CAPACITY PREEMPTION_MODE QUANTIZATION_PARAM_PATH SCHEDULER_DELAY_FACTOR
    SPECULATIVE_DISABLE_BY_BATCH_SIZE SPEC_DECODING_ACCEPTANCE_METHOD SWAP_SPACE TOKENIZER_POOL_EXTRA_CONFIG
    TOKENIZER_POOL_SIZE TOKENIZER_POOL_TYPE TRANSFORMERS_VERSION TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_ALPHA
    TYPICAL_ACCEPTANCE_SAMPLER_POSTERIOR_THRESHOLD USE_V2_BLOCK_MANAGER VLLM_BASE_URL VLLM_PORT
    WORKER_USE_RAY""".split()  # noqa: SIM905
)
# Forms send 0 for a number left blank. For SEED and CPU_OFFLOAD_GB it is a real value.
_ZERO_IS_UNSET = frozenset(
    """BLOCK_SIZE DATA_PARALLEL_SIZE GPU_MEMORY_UTILIZATION KV_CACHE_MEMORY_BYTES MAX_CPU_LORAS MAX_LOG_LEN MAX_LORAS
    MAX_LORA_RANK MAX_MODEL_LEN MAX_NUM_BATCHED_TOKENS MAX_NUM_SEQS MAX_PARALLEL_LOADING_WORKERS
    NUM_GPU_BLOCKS_OVERRIDE PIPELINE_PARALLEL_SIZE ROPE_THETA TENSOR_PARALLEL_SIZE""".split()  # noqa: SIM905
).union(_SPECULATIVE)


@dataclass
class Modernized:
    env: dict[str, str]
    ignored: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def take(self, name: str, parse: Callable[[str], Any]) -> Any:
        """Removes a variable and parses it. None if it is unset or bad."""
        text = self.env.pop(name, None)
        try:
            return None if text is None else parse(text)
        except ValueError as expected:
            self.problems.append(bad_value(name, text, expected))
            return None

    def extend_object(self, name: str, entries: dict[str, Any]) -> None:
        """Adds to a JSON variable, whose own entries win."""
        self.env[name] = json.dumps(entries | (self.take(name, parse_object) or {}))


def modernize(env: Mapping[str, str], *, from_form: bool = True) -> Modernized:
    """Only a form sends values that nobody chose. Flags and YAML were written on purpose."""
    renamed = {new: env[old] for old, new in FALLBACKS.items() if old in env}
    current = renamed | {name: value for name, value in env.items() if name not in FALLBACKS}
    result = Modernized(
        env={
            name: value
            for name, value in current.items()
            if name not in IGNORED and not (name in _ZERO_IS_UNSET and value in ("0", "0.0"))
        },
        ignored=sorted(IGNORED & env.keys()),
    )
    for translate in (_speculative, _rope, _task, _guided_decoding, _request_log):
        translate(result)
    if from_form:
        _stale_defaults(result)
    return result


def _speculative(result: Modernized) -> None:
    taken = {key: result.take(name, parse) for name, (key, parse) in _SPECULATIVE.items()}
    config = {key: value for key, value in taken.items() if value is not None}
    if config.get("model") in ("[ngram]", "ngram"):
        del config["model"]
        config["method"] = "ngram"
    elif "prompt_lookup_max" in config and "model" not in config:
        config.setdefault("method", "ngram")
    if "model" in config or "method" in config:
        result.extend_object("SPECULATIVE_CONFIG", config)


def _rope(result: Modernized) -> None:
    rope = result.take("ROPE_SCALING", parse_object) or {}
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    theta = result.take("ROPE_THETA", parse_float)
    if theta:
        rope["rope_theta"] = theta
    if rope:
        result.extend_object("HF_OVERRIDES", {"rope_parameters": rope})


def _task(result: Modernized) -> None:
    task = result.take("TASK", lambda text: parse_choice(text, _TASKS))
    if task:
        result.env = _TASKS[task] | result.env


def _guided_decoding(result: Modernized) -> None:
    backend = result.take("GUIDED_DECODING_BACKEND", str.lower)
    if backend == "outlines":  # the old form's default, not a choice
        result.ignored.append("GUIDED_DECODING_BACKEND=outlines")
    elif backend:
        result.extend_object("STRUCTURED_OUTPUTS_CONFIG", {"backend": backend})


def _request_log(result: Modernized) -> None:
    disabled = result.take("DISABLE_LOG_REQUESTS", parse_bool)
    if disabled is not None:
        result.env.setdefault("ENABLE_LOG_REQUESTS", str(not disabled))


def _stale_defaults(result: Modernized) -> None:
    # The forms that said false never turned it off. Off, a whole context must fit in one batch.
    chunked = result.take("ENABLE_CHUNKED_PREFILL", parse_bool)
    if chunked:
        result.env["ENABLE_CHUNKED_PREFILL"] = "true"
    elif chunked is False:
        result.ignored.append("ENABLE_CHUNKED_PREFILL=false (VLLM_EXTRA_ARGS=--no-enable-chunked-prefill turns it off)")
    if result.env.get("LOAD_FORMAT", "").lower() == "npcache":
        del result.env["LOAD_FORMAT"]
        result.ignored.append("LOAD_FORMAT=npcache")
