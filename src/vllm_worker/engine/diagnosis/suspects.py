"""Which of the user's settings an error concerns. A word that the two share is no evidence.

Evidence is that the error names the setting or quotes its value, or that only this setting leads to the code that
raised it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_worker.config import images

_INNERMOST_FRAMES = 4  # the outer ones are the same for any error
_MAX_SUSPECTS = 3


@dataclass(frozen=True)
class Clues:
    """What is known of the exception that ended an engine."""

    exception: str
    text: str  # empty where a request may have written it
    frames: tuple[str, ...] = ()  # each a file and a function, the outermost first
    phase: str | None = None

    @property
    def innermost(self) -> str:
        return "\n".join(self.frames[-_INNERMOST_FRAMES:])


# vLLM reaches this code, or these errors, only with one of these settings. The first is the usual one.
_ONLY_WITH = {
    ("SPECULATIVE_CONFIG",): r"/spec_decode/|rejection_sampler|_(mtp|eagle3?)\.py|config/speculative\.py",
    ("KV_TRANSFER_CONFIG", "KV_OFFLOADING_SIZE"): r"/kv_transfer/|/kv_offload/|/lmcache/",
    ("LORA_MODULES", "ENABLE_LORA"): r"vllm/lora/(layers|ops|punica|model_manager|lora_|peft|worker_manager)",
    ("HF_HUB_OFFLINE",): r"\bget_model_path\b|OfflineModeIsEnabled|outgoing traffic has been disabled",
    ("ENABLE_SLEEP_MODE",): r"device_allocator/cumem",
    ("CPU_OFFLOAD_GB", "OFFLOAD_GROUP_SIZE"): r"/offloader/(uva|prefetch)",
    ("ENABLE_EPLB",): r"/eplb/",
    ("DISTRIBUTED_EXECUTOR_BACKEND",): r"-packages/ray/",
    ("TRUST_REMOTE_CODE",): r"transformers_modules/",
    ("REASONING_PARSER",): r"vllm/reasoning/",
    ("TOOL_CALL_PARSER",): r"vllm/tool_parsers/",
}
# With one of these, vLLM builds another model than the checkpoint's own.
BUILD_ANOTHER_MODEL = ("RUNNER", "CONVERT", "HF_OVERRIDES", "MODEL_IMPL", "LOAD_FORMAT", "CONFIG_FORMAT")
# These cannot keep an engine from starting or running, or have checks of their own.
_HARMLESS = re.compile(
    r"MODEL(_TAG)?|SERVED_MODEL_NAME|HOST|PORT|\w*(API_KEY|HF_TOKEN)|DOWNLOAD_DIR|SEED|(\w+_)?LOG(S|GING)?(_\w+)?"
    r"|ALLOW(ED)?_\w+|ENABLE_AUTO_TOOL_CHOICE|\w*GENERATION_CONFIG|VLLM_NO_USAGE_STATS|VLLM_ENABLE_CUDA_COMPATIBILITY"
)
# Most deployments have some of these, so each is seldom the cause.
_COMMON = (
    *("QUANTIZATION", "DTYPE", "TENSOR_PARALLEL_SIZE", "MAX_NUM_BATCHED_TOKENS", "ENABLE_PREFIX_CACHING"),
    *("ENABLE_CHUNKED_PREFILL", "REASONING_PARSER", "TOOL_CALL_PARSER", "MAX_NUM_SEQS", "MAX_MODEL_LEN"),
    *("GPU_MEMORY_UTILIZATION", "TRUST_REMOTE_CODE", "ENFORCE_EAGER"),
)
_DEFAULT_VALUES = ("auto", "none", "null", "{}", "[]")
# Such as fp8_e5m2 or FLASHINFER, which no sentence has by chance.
_TELLING_VALUE = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)+|[A-Z]{5,}")


def worth_suspecting(settings: Mapping[str, str]) -> dict[str, str]:
    """Takes values as text, by the names of their variables."""
    made = {name: value for name, value in settings.items() if value.lower() not in _DEFAULT_VALUES}
    return {name: value for name, value in made.items() if not _HARMLESS.fullmatch(name)}


def touched(clues: Clues, given: Mapping[str, str], *, may_be_more: bool) -> list[str]:
    """Returns the likeliest first. With `may_be_more`, the user may have made settings that are not given."""
    named = [name for name in named_in(clues.text) if name in given]
    quoted = [name for name, value in given.items() if _shows_the_value(clues, value)]
    reached = []
    for names in _reached(clues):
        were_given = [name for name in names if name in given]
        reached += were_given or ([names[0]] if may_be_more else [])
    return list(dict.fromkeys([*named, *reached, *quoted]))[:_MAX_SUSPECTS]


def options_shown(clues: Clues) -> frozenset[str]:
    """Returns all that the error concerns, whether the user or the worker has set them."""
    reached = [name for names in _reached(clues) for name in names]
    return frozenset(name.lower() for name in (*named_in(clues.text), *reached))


def _reached(clues: Clues) -> list[tuple[str, ...]]:
    whole = "\n".join([clues.exception, clues.text, *clues.frames])
    return [names for names, code in _ONLY_WITH.items() if re.search(code, whole)]


def _shows_the_value(clues: Clues, value: str) -> bool:
    if not _TELLING_VALUE.fullmatch(value):
        return False
    return bool(re.search(rf"\b{value}\b", f"{clues.text}\n{clues.innermost}", re.IGNORECASE))


def named_in(text: str) -> list[str]:
    """Returns the variables for the flags that vLLM's own message speaks of."""
    flags = images.DEFAULT.flags.keys() | images.NEXT.flags.keys()
    names = []
    for word in re.findall(r"--[a-z][\w-]+|\b[a-z]+(?:_[a-z0-9]+)+\b|\bVLLM_[A-Z0-9_]+", text):
        name = option_of(word)
        if (name in flags or name.startswith("VLLM_")) and not _HARMLESS.fullmatch(name.upper()):
            names.append(name.upper())
    return list(dict.fromkeys(names))


def option_of(flag: str) -> str:
    return flag.removeprefix("--no-").removeprefix("--").replace("-", "_")


def by_risk(names: Mapping[str, object]) -> list[str]:
    """The rarer a setting, the less it has been tried."""
    rare = sorted(name for name in names if name not in _COMMON)
    return [*rare, *(name for name in _COMMON if name in names)]


def is_common(name: str) -> bool:
    return name in _COMMON
