"""The names of the features, and how ENGINE_FEATURES chooses among them. Each is a file in inside/features/."""

import re

from vllm_worker.config.values import parse_choice, unquote

# In the order in which they are installed. A later one wraps an earlier one.
FEATURES = (
    "evidence",
    "prebuilt_kernels",
    "fork",
    "cuda_start",
    "cpu_start",
    "early_setup",
    "kv_size",
    "fused_norm",
    "guards",
    "usage",
    "pacing",
    "resume",
)
_WORDS_FOR_ALL = ("all", "true", "on", "yes", "1")
_WORDS_FOR_NONE = ("none", "false", "off", "no", "0", "[]")


def parse_features(text: str) -> tuple[str, ...]:
    """Reads `all`, `none`, or names. A minus drops a name; if the first has one, the others start from all."""
    if text.lower() in _WORDS_FOR_NONE:
        return ()
    words = [unquote(word) for word in re.findall(r"[^\s,;\[\]]+", re.sub(r"-\s+", "-", text.lower()))]
    chosen = set(FEATURES) if not words or words[0].startswith("-") else set()
    for word in words:
        if word in _WORDS_FOR_ALL:
            chosen.update(FEATURES)
        elif word.startswith("-"):
            chosen.discard(_feature_named(word))
        else:
            chosen.add(_feature_named(word))
    return tuple(name for name in FEATURES if name in chosen)


def _feature_named(word: str) -> str:
    try:
        return parse_choice(word, FEATURES)
    except ValueError as names:
        raise ValueError(f"all, none, or names between commas, each {names}") from None
