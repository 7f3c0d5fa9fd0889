"""From a call to the body that vLLM gets. It runs before the job takes a place on the engine."""

import asyncio

from vllm_worker.adapters.store import unusable
from vllm_worker.config.front_end import is_on
from vllm_worker.config.values import closest
from vllm_worker.engine.engine import Engine
from vllm_worker.engine.installation import cache_home
from vllm_worker.failures import invalid_request, quoted
from vllm_worker.jobs import routes, speech
from vllm_worker.jobs.calls import Body, printable
from vllm_worker.jobs.job import Job
from vllm_worker.jobs.limits import check_input_items, check_limits, check_text_to_tokenize
from vllm_worker.jobs.media import inline_audio, inline_media
from vllm_worker.model.adapter_weights import ready_in_place

_STORE = "VLLM_ENABLE_RESPONSES_API_STORE"
# For any other field, null can mean only that it is not set, yet vLLM refuses it for some.
_NULL_HAS_A_MEANING = ("max_tokens", "tool_choice", "store")
TOOLS_UNSEEN = "The model has not seen the tools: its chat template ignores them. CUSTOM_CHAT_TEMPLATE can change that."


async def prepare(job: Job, engine: Engine) -> None:
    """Gives the job its body. Raises Failure. Of the engine, which may be down, it reads only what a restart keeps."""
    call = job.call
    if not call.plain:
        job.warnings += call.warnings
    if call.body is None:
        return
    deployment = engine.deployment
    settings = deployment.settings
    size_bytes = check_limits(call.body, settings, input_is_batch=call.route != routes.RESPONSES)
    if not job.memory.size_bytes:  # in HTTP mode, it was counted as it arrived
        job.memory.add(size_bytes)
    if call.metadata:
        check_limits({"metadata": call.metadata}, settings, input_is_batch=False)
    if call.opened:
        return await _prepare_opened(job, dict(call.body), engine)
    body = {key: value for key, value in call.body.items() if value is not None or key in _NULL_HAS_A_MEANING}
    if body.get("encoding_format") in ("bytes", "bytes_only") and job.pass_on is None:
        message = "Raw bytes cannot be returned: a job's result is JSON."
        raise invalid_request(message, "Set encoding_format to base64, which holds the same bytes.", "encoding_format")
    if call.route == routes.RESPONSES:
        _check_stateless(body, keeps_state=is_on(deployment.env, _STORE), over_http=call.headers is not None)
        check_input_items(body)
    if call.route in routes.TOKENIZING:
        check_text_to_tokenize(body, engine.facts.max_model_len, settings)
    if call.plain:
        body = translate(call.route, body, engine.schema.request_fields.get(call.route, frozenset()))
        if body.keys() != call.body.keys():
            check_limits(body, settings, input_is_batch=True)
        if call.stream and settings.plain_stream_format == "objects":
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    if body.get("model") in (None, ""):
        body["model"] = deployment.served_names[0]
    if isinstance(body.get("request_id"), str):  # vLLM logs it as it is
        body["request_id"] = printable(body["request_id"])
    default_length = settings.default_max_tokens if call.plain else settings.openai_default_max_tokens
    has_length = body.get("max_tokens") is not None or body.get("max_completion_tokens") is not None
    if default_length and not has_length and call.route in (routes.CHAT, routes.COMPLETIONS):
        body["max_tokens"] = default_length
        job.has_default_length = True
    if call.route == routes.MESSAGES:  # that API requires a length, so clients send the most that they can take
        job.has_default_length = True
    if body.get("tools") and body.get("tool_choice") != "none" and not engine.takes_tools:
        job.warnings.append(TOOLS_UNSEEN)
    if call.route in routes.AUDIO:
        body = speech.for_vllm(body)
        await inline_audio(body, deployment, job.aside, job.memory)
    else:
        await inline_media(body, deployment, job.aside, job.memory)
    job.body = body
    if call.route not in routes.WITHOUT_THE_MODEL:
        job.request = dict(body)  # the body may yet lose its default length
    return None


async def _prepare_opened(job: Job, body: Body, engine: Engine) -> None:
    await inline_media(body, engine.deployment, job.aside, job.memory)
    for key in ("lora_path", "src"):
        if job.call.route.endswith(("/load_lora_adapter", "/adapters")) and isinstance(body.get(key), str):
            body[key] = await asyncio.to_thread(_ready_adapter, body[key], engine)
    job.body = body
    if job.call.route.endswith(("/chat", "/generate")):
        job.request = body


def _ready_adapter(path: str, engine: Engine) -> str:
    try:
        return ready_in_place(path, cache_home(), engine.metadata.layout, engine.deployment.options)
    except OSError:
        return path  # vLLM judges what is no folder of safetensors
    except ValueError as reason:
        raise unusable(path, str(reason)) from None


def _check_stateless(body: Body, *, keeps_state: bool, over_http: bool) -> None:
    why = "the next request may reach another worker, so workers keep no responses"
    if body.get("previous_response_id") and not keeps_state:
        fix = "Send the whole conversation as input: the earlier input, its output items, and the new message."
        raise invalid_request(f"previous_response_id cannot be used: {why}.", fix, "previous_response_id")
    if body.get("background") and not (keeps_state and over_http):
        fix = "Leave it out. To fetch the answer later, send the request as a job to /run and ask /status."
        raise invalid_request(f"background cannot be used: {why}.", fix, "background")


_RENAMED = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "stop_sequences": "stop",
    "num_return_sequences": "n",
    "guided_decoding": "structured_outputs",
}
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


def translate(route: str, given: Body, known: frozenset[str]) -> Body:
    """Returns a plain job's parameters under vLLM's names. vLLM would drop an unknown one without a word."""
    body: Body = {}
    for name, value in given.items():
        current = _RENAMED.get(name, name)
        if name in _GUIDED:
            current = "structured_outputs"
            value = {name.removeprefix("guided_"): value}
        if body.setdefault(current, value) != value:
            raise invalid_request(f"{current} is given twice, with different values.", "Keep one of them.", current)
    if body.get("best_of") in (1, body.get("n", 1)):  # then it never did anything
        del body["best_of"]
    if body.get("early_stopping") is False or not body.get("use_beam_search"):  # it is about beam search alone
        body.pop("early_stopping", None)
    if isinstance(body.get("do_sample"), bool) and not body.pop("do_sample"):
        body["temperature"] = 0
    _logprobs(route, body)
    for name in body:
        if known and name not in known:
            guess = closest(name, known)
            kind = "messages" if route == routes.CHAT else "prompt"
            fix = f"Did you mean {guess}?" if guess else "Remove it."
            raise invalid_request(f"{quoted(name)} is not a parameter of a {kind} job.", fix, name[:80])
    return body


def _logprobs(route: str, body: Body) -> None:
    """It is a count for the engine and for completions, but a switch for chat."""
    value = body.get("logprobs")
    if route == routes.CHAT and type(value) is int:
        body |= {"logprobs": True, "top_logprobs": body.get("top_logprobs", value)}
    elif route == routes.COMPLETIONS and isinstance(value, bool):
        count = body.pop("top_logprobs", 0)
        body["logprobs"] = count if value else None
