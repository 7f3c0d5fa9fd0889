"""The small request that shows an engine to work."""

import base64
import io
import wave
from typing import Any

from vllm_worker.engine.protocol import Facts

Trial = tuple[str, dict[str, Any]]  # a route and its body

_WORDS = 100
_POOLING_ROUTES = {"embed": "/v1/embeddings", "classify": "/classify"}


def trial_for(facts: Facts, model: str) -> Trial:
    """Returns the route and body of a small piece of real work, which takes the paths that jobs take."""
    text = " a" * min(_WORDS, max(1, facts.max_model_len // 4))
    if facts.generates:  # token ids, as there may be no tokenizer
        sampling = {"max_tokens": 4, "temperature": 0.7, "top_p": 0.9}
        return "/v1/completions", {"model": model, "prompt": [[1], [1] * (len(text) // 2)]} | sampling
    if "transcription" in facts.tasks:
        return "/v1/audio/transcriptions", {
            "model": model,
            "file": silence(),
            "language": "en",
            "max_completion_tokens": 4,
        }
    route = next((route for task, route in _POOLING_ROUTES.items() if task in facts.tasks), "/pooling")
    return route, {"model": model, "input": ["a", text]}


def silence() -> str:
    """Returns a second of silence as a data: URL."""
    content = io.BytesIO()
    with wave.open(content, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(32_000))
    return f"data:audio/wav;base64,{base64.b64encode(content.getvalue()).decode()}"
