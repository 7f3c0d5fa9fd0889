"""The routes that callers may reach. vLLM mounts others that must stay private, so the match is exact."""

import re

from vllm_worker.failures import Code, Failure, quoted

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
TOKENIZE = "/tokenize"
MODELS = "/v1/models"
METRICS = "/metrics"
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")

METHODS = {
    CHAT: "POST",
    COMPLETIONS: "POST",
    RESPONSES: "POST",
    MESSAGES: "POST",
    **dict.fromkeys(AUDIO, "POST"),
    "/v1/chat/completions/batch": "POST",
    "/v1/messages/count_tokens": "POST",
    "/v1/embeddings": "POST",
    "/v2/embed": "POST",
    "/classify": "POST",
    "/pooling": "POST",
    "/score": "POST",
    "/v1/score": "POST",
    "/rerank": "POST",
    "/v1/rerank": "POST",
    "/v2/rerank": "POST",
    "/generative_scoring": "POST",
    "/v1/systemone": "POST",
    TOKENIZE: "POST",
    "/detokenize": "POST",
    MODELS: "GET",
    "/health": "GET",
    "/version": "GET",
    METRICS: "GET",
}
# The rest of what vLLM can mount. A test fails for a route of vLLM's that is in neither list.
PRIVATE = {
    "change the engine for every caller": r"/(pause|resume|abort_requests|sleep|wake_up|reset_\w+|collective_rpc"
    r"|release_kv_cache_memory|\w*weight\w*|scale_elastic_ep|fault_tolerance/\w+|(start|stop)_profile"
    r"|v1/(un)?load_lora_adapter)",
    "show its insides": r"/(is_\w+|get_world_size|server_info|load|kv_event_sources|tokenizer_info|docs|ready|readyz)",
    "need a worker that keeps state": r"/v1/(responses/.+|realtime)",
    "are the halves of a split deployment": r"/(v1/.+/(de)?render|inference/v1/generate)",
    "repeat other routes for other platforms": r"/(ping|invocations|cohere/v2/chat(/render)?)",
}
RESUMABLE = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
STREAMING = (*RESUMABLE, *AUDIO)
TOKENIZING = (TOKENIZE, "/v1/messages/count_tokens")
WITHOUT_THE_MODEL = (*TOKENIZING, "/detokenize")
_LONGEST_ROUTE = 500
# RunPod's gateway puts /v1 before every route, and people leave it out of the others.
_SPELLINGS = (
    {f"/v1{route}": route for route in METHODS if not route.startswith("/v1/")}
    | {route.removeprefix("/v1"): route for route in METHODS}
    | {route: route for route in METHODS}
)


def allowed_route(typed: str, method: str | None = None) -> str:
    """Returns a constant of ours, so that no text of the caller's reaches a URL."""
    route = MODELS if model_in(typed) else _SPELLINGS.get(_path(typed).lower())
    if route is None or (method is not None and method.strip().upper() != METHODS[route]):
        raise Failure(
            Code.ROUTE_NOT_ALLOWED,
            f"{quoted(f'{method} {typed}' if method else typed)} is not served.",
            f"Use one of: {', '.join(f'{verb} {path}' for path, verb in METHODS.items())}.",
        )
    return route


def model_in(typed: str) -> str | None:
    """Returns the id in /v1/models/ID."""
    found = re.fullmatch(r"/v1/models/(.+)", _path(typed))
    return found[1] if found and ".." not in found[1] else None


def _path(typed: str) -> str:
    path = re.sub(r"\?\w+=[^/]*$", "", typed[:_LONGEST_ROUTE].strip())  # Anthropic's client adds ?beta=true
    return re.sub(r"(?i)^/openai", "", re.sub("/+", "/", f"/{path}").rstrip("/"))
