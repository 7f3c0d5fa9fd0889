"""The names of the features, and how ENGINE_FEATURES chooses among them. Each is a file in inside/features/."""

import re

from vllm_worker.config.values import closest, parse_choice, unquote
from vllm_worker.failures import quoted
from vllm_worker.logs import warn_once

# In the order in which they are installed. A later one wraps an earlier one.
FEATURES = (
    "evidence",
    "prebuilt_kernels",
    "fork",
    "cuda_start",
    "cpu_start",
    "rehearsal",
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
    """A name that is like none of today's may be of another version's feature, and must not stop an endpoint."""
    try:
        return parse_choice(word, FEATURES)
    except ValueError as names:
        if closest(word.lstrip("-"), (*FEATURES, "all", "none")) or not re.fullmatch(r"-?[a-z][a-z_-]+", word):
            raise ValueError(f"all, none, or names between commas, each {names}") from None
    warn_once(word, f"This version has no feature {quoted(word.lstrip('-'))}, so ENGINE_FEATURES passes over it.")
    return word
