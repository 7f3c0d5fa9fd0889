"""What the engine's errors mean."""

import re
from collections.abc import Collection
from typing import Any

import orjson

from vllm_worker.engine.client import NoAnswerError, no_answer
from vllm_worker.failures import Cause, Code, Failure, quoted
from vllm_worker.jobs.sse import Event

# vLLM prints pydantic's errors as Python dicts, with the caller's input in them.
_VALIDATION_ERROR = re.compile(
    r"""^ +\{'type': '\w+', 'loc': '(.*?)', 'msg': (['"])(.*?)\2(?:, 'input'|\})""", re.MULTILINE
)
_NOT_A_FIELD = re.compile(r"^body\.|\.[A-Z]\w+")  # pydantic names each class of a union that it tried
_FORMATS_WITH_A_GRAMMAR = ("json_schema", "json_object", "structural_tag")
_CHOICES_THAT_FORCE_A_TOOL = ("required", "any", "function", "tool")  # OpenAI's and Anthropic's
_TOO_LONG = "Shorten the prompt or lower max_tokens, or raise MAX_MODEL_LEN on the endpoint."
# vLLM's refusals have no codes. So its words are read here, once, into a fix and a cause.
_REFUSALS = (
    (
        "chat template is no longer allowed",
        "The model has no chat template. Set CUSTOM_CHAT_TEMPLATE, or send a prompt.",
        Cause(missing_setting="CUSTOM_CHAT_TEMPLATE"),
    ),
    (
        "--enable-auto-tool-choice|--tool-call-parser",
        "Set TOOL_CALL_PARSER=auto on the endpoint. If it is auto already, no parser is known for this model: "
        "name one, or ask for JSON with response_format (in instructor, mode=Mode.JSON_SCHEMA).",
        Cause(missing_setting="TOOL_CALL_PARSER"),
    ),
    ("VLLM_MAX_IMAGE_PIXELS", "Scale it down, or raise MAX_REQUEST_PIXELS on the endpoint.", Cause()),
    ("VLLM_MAX_AUDIO", "Send shorter audio, or raise the variable that the message names on the endpoint.", Cause()),
    ("does not exist", "Leave out model, or use a name that /v1/models lists.", Cause()),
    ("context length|max_model_len", _TOO_LONG, Cause(is_about_length=True)),
)
_ROUTES_OF_A_TASK = {
    "generate": "/v1/chat/completions or /v1/completions",
    "transcription": "/v1/audio/transcriptions",
    "embed": "/v1/embeddings",
    "classify": "/classify, or /v1/rerank if the model scores pairs of texts",
}
_REQUESTS_THAT_NEED = {"CUSTOM_CHAT_TEMPLATE": "chat request", "TOOL_CALL_PARSER": "request with tools"}


def on_a_live_engine(error: NoAnswerError, body: dict[str, Any] | None) -> Failure:
    """vLLM fails a request whose grammar it cannot compile or follow as if by a bug."""
    key = grammar_field(body or {})
    if key is None or not error.by_vllm:
        return error.failure
    message = f"vLLM could not follow {key}: it does not compile, is circular, or would slow every other request."
    fix = "Send a simpler schema or grammar. If it is only slow, raise MAX_GRAMMAR_MS_PER_TOKEN on the endpoint."
    return Failure(Code.INVALID_REQUEST, message, fix, param=key)


def grammar_field(body: dict[str, Any]) -> str | None:
    """Returns the field that makes vLLM compile a grammar, if there is one."""
    if body.get("structured_outputs"):
        return "structured_outputs"
    if _part(body.get("response_format"), "type") in _FORMATS_WITH_A_GRAMMAR:
        return "response_format"
    for key in ("text", "output_config"):  # of /v1/responses, and of /v1/messages
        if _part(_part(body.get(key), "format"), "type") in _FORMATS_WITH_A_GRAMMAR:
            return key
    return "tool_choice" if forces_a_tool(body) else None


def forces_a_tool(body: dict[str, Any]) -> bool:
    tool_choice = body.get("tool_choice")
    return (_part(tool_choice, "type") or tool_choice) in _CHOICES_THAT_FORCE_A_TOOL


def _part(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def warning_about_a_setting(refusal: Failure) -> str | None:
    setting = refusal.cause.missing_setting
    return setting and f"Every {_REQUESTS_THAT_NEED[setting]} fails. {refusal.fix}"


def finish_reason(reply: dict[str, Any]) -> str | None:
    """Returns that of the last choice to have one, Anthropic's stop reason, or a response's status."""
    for choice in reversed(reply.get("choices") or ()):
        if choice.get("finish_reason"):
            return str(choice["finish_reason"])
    if reply.get("object") == "response" and reply.get("status") != "in_progress":
        return str(_part(reply.get("incomplete_details"), "reason") or reply.get("status"))
    stop_reason = reply.get("stop_reason") or _part(reply.get("delta"), "stop_reason")
    return str(stop_reason) if stop_reason else None


def error_of_response(route: str, status: int, content: bytes, tasks: Collection[str] = ()) -> Exception:
    if is_unknown_route(status, content):
        its_routes = [routes for task, routes in _ROUTES_OF_A_TASK.items() if task in tasks] or ["/pooling"]
        fix = f"Use {its_routes[0]}. A job names it as route, with its request as body."
        return Failure(Code.INVALID_REQUEST, f"This model does not serve {route}.", fix, http_status=404)
    return _error(status, _error_in(content))


def no_such_model(name: object) -> Failure:
    fix = "Leave out model, or use a name that /v1/models lists."
    return Failure(
        Code.INVALID_REQUEST, f"The model {quoted(name)} does not exist.", fix, param="model", http_status=404
    )


def is_unknown_route(status: int, content: bytes) -> bool:
    error = _error_in(content)
    return status in (404, 405) and "Not Found" in (error.get("detail"), error.get("message"))


def is_vllms_error(content: bytes) -> bool:
    return _error_in(content).keys() >= {"message", "type"}


def _error_in(content: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(content)
    except ValueError:
        return {}
    error = body.get("error", body) if isinstance(body, dict) else {}
    return error if isinstance(error, dict) else {"message": error}


def error_of_event(event: Event) -> Exception | None:
    data = event.data or {}
    if "error" in data or event.name == "error" or data.get("type") == "response.failed":
        error = data.get("error") or data.get("response", {}).get("error") or data
        code = error.get("code") if isinstance(error, dict) else None
        return _error(code if isinstance(code, int) else 500, error)
    return error_of_result(data)


def error_of_result(result: Any) -> Exception | None:
    """An engine that shuts down ends its requests early, and reports that as success."""
    choices = result.get("choices") or () if isinstance(result, dict) else ()
    if any(choice.get("finish_reason") in ("abort", "error") for choice in choices):
        return no_answer("aborted the request", by_vllm=True)
    return None


def _error(status: int, error: Any) -> Exception:
    fields = error if isinstance(error, dict) else {"message": error}
    if status == 429:
        return Failure(Code.WORKER_BUSY, "vLLM takes no more requests for now.", "Retry. If it recurs, add workers.")
    if status >= 500 and status != 501:
        return no_answer(f"failed the request with status {status}", by_vllm=status == 500)
    message = _without_input(str(fields.get("message") or f"vLLM refused the request with status {status}."))
    known = ((fix, cause) for words, fix, cause in _REFUSALS if re.search(words, message))
    fix, cause = next(known, ("Correct the request.", Cause()))
    param = fields.get("param")
    return Failure(
        Code.INVALID_REQUEST,
        message,
        fix,
        param=str(param).removeprefix("body.") if param else None,
        http_status=status if status < 500 else None,
        cause=cause,
    )


def _without_input(message: str) -> str:
    problems = _VALIDATION_ERROR.findall(message)
    if problems:
        return "; ".join(dict.fromkeys(f"{_NOT_A_FIELD.sub('', place)}: {text}" for place, _, text in problems))[:1000]
    message = re.sub(r", input_value=.*?, input_type=\w+|\s*For further information visit \S+", "", message, flags=re.S)
    return message.partition("Traceback (most recent call last)")[0].strip()[:1000]
