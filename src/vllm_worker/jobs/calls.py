"""The five shapes of a job's input, read into one kind of call."""

from dataclasses import dataclass, field, replace
from typing import Any

from vllm_worker.config.front_end import FrontEnd
from vllm_worker.config.values import parse_bool
from vllm_worker.failures import invalid_request, quoted
from vllm_worker.jobs import routes

Body = dict[str, Any]
Headers = list[tuple[str, str]]

_SHAPES = (
    'Send {"prompt": "..."}, {"messages": [...]}, {"openai_route": "/v1/...", "openai_input": {...}} '
    'or {"route": "/v1/...", "body": {...}} as the job\'s input.'
)
# They set the size of stream batches on older workers. Here a batch is whatever arrived during the last upload.
_WITHOUT_EFFECT = ("batch_size", "max_batch_size", "min_batch_size", "batch_size_growth_factor", "use_openai_format")
_NOT_PARAMETERS = ("sampling_params", "openai_route", "route", "metadata")
_LONGEST_ID = 200


@dataclass(frozen=True)
class Opened:
    """A request to a route that a setting has opened. It goes to vLLM as it came, and so does its answer."""

    method: str
    query: str = ""
    content: bytes | None = None  # if it is no JSON object


@dataclass(frozen=True)
class Call:
    route: str
    body: Body | None
    plain: bool = False  # a prompt or messages job, whose output also has the older workers' keys
    warnings: tuple[str, ...] = ()
    beside: Body = field(default_factory=dict)  # keys of a job's input that stand outside its request
    metadata: Body | None = None  # it comes back with the result
    model_id: str | None = None  # of /v1/models/ID
    headers: Headers | None = None  # the caller's, in HTTP mode
    opened: Opened | None = None
    tenant: str = ""  # stands for the caller's key, where there are several

    @property
    def is_over_http(self) -> bool:
        return self.headers is not None

    @property
    def stream(self) -> bool:
        return self.route in routes.STREAMING and self.body is not None and self.body.get("stream") is True


def printable(identifier: str) -> str:
    """Makes an id fit for a header and for a line of the log."""
    return identifier[:_LONGEST_ID].encode("unicode_escape").decode().replace("\x7f", "")


def read_job(job_input: Any, front_end: FrontEnd | None = None) -> Call:
    if not isinstance(job_input, dict):
        raise invalid_request(f"The input is {_kind(job_input)}, not an object.", _SHAPES)
    given = {key: value for key, value in job_input.items() if value is not None}
    if given.get("openai_route") or "openai_input" in given:
        route = _text(given, "openai_route") or routes.CHAT
        call = _routed(route, _object(given, "openai_input"), None, front_end)
        return _with_the_rest(call, given, ("openai_route", "openai_input"))
    if given.get("route"):
        call = _routed(_text(given, "route") or "", _object(given, "body"), _text(given, "method") or None, front_end)
        if call.route in routes.AUDIO and call.body and call.body.get("response_format") == "text":
            call = replace(call, body=call.body | {"response_format": "json"})  # programs read this result's `text`
        return _with_the_rest(call, given, ("route", "body", "method"))
    if "messages" in given or "prompt" in given:
        return _plain(given)
    keys = ", ".join(quoted(key, 30) for key in list(given)[:8]) or "none"
    raise invalid_request(f"The input has no prompt, messages, openai_route or route. Its keys: {keys}.", _SHAPES)


def _routed(typed_route: str, body: Body | None, method: str | None, front_end: FrontEnd | None) -> Call:
    path = front_end and routes.opened_route(typed_route, front_end, over_http=False)
    if not path:
        return read_request(typed_route, body, method)
    if body and _flag(body, "stream"):
        raise invalid_request(f"{path} cannot stream through a queue.", "Leave out stream, or use HTTP mode.", "stream")
    return Call(path, body or None, opened=Opened("POST" if body else "GET"))


def _with_the_rest(call: Call, given: Body, own_keys: tuple[str, ...]) -> Call:
    beside = {key: value for key, value in given.items() if key not in (*own_keys, "metadata") and value != ""}
    if beside:
        call = replace(call, beside=beside)
    if "metadata" not in given:
        return call
    has_its_own = call.route in (routes.RESPONSES, routes.METRICS, *routes.AUDIO)
    if call.stream or has_its_own or not isinstance(given["metadata"], dict):
        return replace(call, warnings=("The job's metadata cannot come back with this kind of result.",))
    return replace(call, metadata=given["metadata"])


def read_request(typed_route: str, body: Body | None, method: str | None = None) -> Call:
    route = routes.allowed_route(typed_route, method)
    if routes.METHODS[route] == "GET":
        return Call(route, None, model_id=routes.model_in(typed_route))
    if not body:
        raise invalid_request(f"{route} needs a request body.", "Send it as openai_input, or as body beside route.")
    return Call(route, body | {"stream": _flag(body, "stream")} if "stream" in body else body)


def _plain(given: Body) -> Call:
    warnings: list[str] = []
    body = _flattened(given, warnings)
    as_chat = _flag(body, "apply_chat_template")
    body.pop("apply_chat_template", None)
    body["stream"] = _flag(body, "stream")
    _keep_one_input(body, warnings)
    if as_chat and "prompt" in body:
        body["messages"] = _as_messages(body.pop("prompt"))
    route = routes.CHAT if "messages" in body else routes.COMPLETIONS
    return Call(route, body, plain=True, warnings=tuple(warnings), metadata=_object(given, "metadata"))


def _flattened(given: Body, warnings: list[str]) -> Body:
    body = {key: value for key, value in given.items() if key not in _NOT_PARAMETERS}
    for key, value in (_object(given, "sampling_params") or {}).items():
        if value is None:
            continue
        if body.get(key, value) != value:
            warnings.append(f"sampling_params.{key} overrides {key}.")
        body[key] = value
    for key in _WITHOUT_EFFECT:
        if key in body:
            del body[key]
            warnings.append(f"{key} has no effect.")
    return body


def _keep_one_input(body: Body, warnings: list[str]) -> None:
    if "messages" in body and "prompt" in body:
        unused = body.pop("prompt" if body["messages"] else "messages")
        if unused:
            warnings.append("messages overrides prompt.")
    if isinstance(body.get("messages"), str):
        body["prompt"] = body.pop("messages")


def _as_messages(prompt: Any) -> list[Any]:
    if not isinstance(prompt, list):
        return [{"role": "user", "content": prompt}]
    if all(isinstance(message, dict) for message in prompt):
        return prompt
    fix = "Send one prompt for each job, or a list of messages."
    raise invalid_request("With apply_chat_template, prompt cannot be a batch or token ids.", fix, "prompt")


def _flag(fields: Body, key: str) -> bool:
    value = fields.get(key)
    try:
        return value not in (None, "") and parse_bool(str(value) if isinstance(value, str | int) else "")
    except ValueError:
        raise invalid_request(f"{key} must be true or false.", f"Correct {key}.", key) from None


def _text(fields: Body, key: str) -> str | None:
    value = fields.get(key)
    if value is None or isinstance(value, str):
        return value
    raise invalid_request(f"{key} is {_kind(value)}, not a string.", _SHAPES, key)


def _object(fields: Body, key: str) -> Body | None:
    value = fields.get(key)
    if value is None or isinstance(value, dict):
        return value
    raise invalid_request(f"{key} is {_kind(value)}, not an object.", f"Send {key} as a JSON object.", key)


def _kind(value: Any) -> str:
    kinds = {str: "a string", list: "an array", dict: "an object", bool: "a boolean", type(None): "null"}
    return kinds.get(type(value), "a number")
