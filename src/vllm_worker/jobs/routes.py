"""The routes that are always served. vLLM mounts others that a setting must open, so the match is exact."""

import re

from vllm_worker.config.front_end import SWITCHES, FrontEnd
from vllm_worker.failures import Code, Failure, quoted

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
EMBEDDINGS = "/v1/embeddings"
TOKENIZE = "/tokenize"
MODELS = "/v1/models"
METRICS = "/metrics"
BATCH = "/v1/chat/completions/batch"
INVOCATIONS = "/invocations"  # SageMaker's: vLLM chooses a route by the body
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")

METHODS = {
    CHAT: "POST",
    COMPLETIONS: "POST",
    RESPONSES: "POST",
    MESSAGES: "POST",
    **dict.fromkeys(AUDIO, "POST"),
    BATCH: "POST",
    INVOCATIONS: "POST",
    COUNT_TOKENS: "POST",
    EMBEDDINGS: "POST",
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
    "/v1/decisions": "POST",
    TOKENIZE: "POST",
    "/detokenize": "POST",
    MODELS: "GET",
    "/health": "GET",
    "/health_generate": "GET",
    "/version": "GET",
    METRICS: "GET",
}
RESUMABLE = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
STREAMING = (*RESUMABLE, *AUDIO, INVOCATIONS)
TOKENIZING = (TOKENIZE, COUNT_TOKENS)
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
    route = usual_route(typed)
    if route is None or (method is not None and method.strip().upper() != METHODS[route]):
        raise not_served(typed, method)
    return route


def usual_route(typed: str) -> str | None:
    return MODELS if model_in(typed) else _SPELLINGS.get(_path(typed).lower())


def opened_route(typed: str, front_end: FrontEnd, *, over_http: bool) -> str | None:
    """Returns the path of a route that the operator has switched on."""
    if usual_route(typed):
        return None
    path = _path(typed)
    spellings = (path,) if over_http else (path, path.removeprefix("/v1"))
    return next((spelling for spelling in spellings if front_end.opens(spelling, over_http=over_http)), None)


def not_served(typed: str, method: str | None) -> Failure:
    fix = f"Use one of: {', '.join(f'{verb} {path}' for path, verb in METHODS.items())}."
    for switch in SWITCHES:
        if re.fullmatch(switch.routes, _path(typed)):
            needed = [switch.variable]
            if switch.needs_one_worker:
                needed.append("WORKER_MODE=http")
            fix = f"Set {' and '.join(needed)} on the endpoint."
    return Failure(Code.ROUTE_NOT_ALLOWED, f"{quoted(f'{method} {typed}' if method else typed)} is not served.", fix)


def model_in(typed: str) -> str | None:
    """Returns the id in /v1/models/ID."""
    found = re.fullmatch(r"/v1/models/(.+)", _path(typed))
    return found[1] if found and ".." not in found[1] else None


def _path(typed: str) -> str:
    path = re.sub(r"\?\w+=[^/]*$", "", typed[:_LONGEST_ROUTE].strip())  # Anthropic's client adds ?beta=true
    return re.sub(r"(?i)^/openai", "", re.sub("/+", "/", f"/{path}").rstrip("/"))
