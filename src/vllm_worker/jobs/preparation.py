"""From a call to the body that vLLM gets. It runs before the job takes a place on the engine."""

import asyncio
from typing import Any

from vllm_worker.adapters.store import unusable
from vllm_worker.config.values import parse_list
from vllm_worker.engine.engine import Engine
from vllm_worker.engine.installation import cache_home
from vllm_worker.jobs import fields, routes, speech
from vllm_worker.jobs.calls import Body, printable
from vllm_worker.jobs.job import Job
from vllm_worker.jobs.limits import check_limits
from vllm_worker.jobs.media import inline_audio, inline_media
from vllm_worker.jobs.replies import no_such_model
from vllm_worker.jobs.route_rules import check_on_any_route, check_route_rules
from vllm_worker.jobs.tenants import with_own_caches
from vllm_worker.model.adapter_weights import ready_in_place

# For any other field, null can mean only that it is not set, yet vLLM refuses it for some.
_NULL_HAS_A_MEANING = ("max_tokens", "tool_choice", "store")


async def prepare(job: Job, engine: Engine) -> None:
    """Gives the job its body. Raises Failure. Of the engine, which may be down, it reads only what a restart keeps."""
    call = job.call
    if not call.plain:
        job.warnings += call.warnings
    if call.body is None:
        return
    _check_size(job, call.body, engine)
    if call.opened:
        await _prepare_opened(job, dict(call.body), engine)
        return

    body = {key: value for key, value in call.body.items() if value is not None or key in _NULL_HAS_A_MEANING}
    body = _in_vllms_words(job, body, engine)
    check_route_rules(call, body, engine)
    body = _with_defaults(job, body, engine)
    job.body = await _with_media_inlined(job, body, engine)
    if call.route not in routes.WITHOUT_THE_MODEL:
        job.ticket.request = dict(job.body)  # the body may yet lose its default length


def _check_size(job: Job, body: Body, engine: Engine) -> None:
    settings = engine.deployment.settings
    size_bytes = check_limits(body, settings, input_is_batch=job.call.route != routes.RESPONSES)
    if not job.memory.size_bytes:  # in HTTP mode, it was counted as it arrived
        job.memory.add(size_bytes)
    if job.call.metadata:
        check_limits({"metadata": job.call.metadata}, settings, input_is_batch=False)


def _in_vllms_words(job: Job, given: Body, engine: Engine) -> Body:
    """With no list of a route's fields, as for a vLLM whose source has moved, vLLM gets them as they came."""
    call = job.call
    settings = engine.deployment.settings
    known = engine.schema.request_fields.get(call.route, frozenset())
    fields.check_beside(call, known, job.warnings)
    if not known:
        return given
    if not call.plain and given.keys() <= known:
        return given

    body = fields.translated(call, given, known, job.warnings)
    if body.keys() != given.keys():
        check_limits(body, settings, input_is_batch=call.route != routes.RESPONSES)
    if "middleware" in engine.options and not call.plain:  # it may read fields of its own
        return body
    return fields.without_unknown(call, body, known, parse_list(settings.ignored_request_fields or ""))


def _with_defaults(job: Job, given: Body, engine: Engine) -> Body:
    call = job.call
    settings = engine.deployment.settings
    known = engine.schema.request_fields.get(call.route, frozenset())
    body = dict(given)
    body["model"] = _model_for_vllm(body.get("model"), engine)
    if isinstance(body.get("request_id"), str):  # vLLM logs it as it is
        body["request_id"] = printable(body["request_id"])
    if call.plain and call.stream and settings.plain_stream_format == "objects":
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    if not engine.facts.generates:
        _with_pooling_defaults(body, known, engine)
    _give_a_length(job, body, engine)
    _stop_at_the_turns_end(body, known, engine)
    return with_own_caches(body, call.tenant) if call.tenant and "cache_salt" in known else body


def _model_for_vllm(asked: Any, engine: Engine) -> Any:
    """An adapter in MODEL_NAME has one name in vLLM, and no request reaches its base."""
    names = engine.deployment.served_names
    if asked in (None, "") or (engine.metadata.tune and asked in names):
        return names[0]
    if engine.metadata.tune:
        raise no_such_model(asked)
    return asked


def _stop_at_the_turns_end(body: Body, known: frozenset[str], engine: Engine) -> None:
    mark = engine.metadata.turn_end.text
    is_a_chat = "messages" in body or "instructions" in known
    key = "stop" if "stop" in known else "stop_sequences"
    if mark and is_a_chat and key in known and not body.get("ignore_eos"):
        given = body.get(key) or []
        body[key] = [*given, mark] if isinstance(given, list) else [given, mark]


def _with_pooling_defaults(body: Body, known: frozenset[str], engine: Engine) -> None:
    if engine.deployment.settings.truncate_long_inputs and "truncate_prompt_tokens" in known:
        body.setdefault("truncate_prompt_tokens", -1)
    if body.get("dimensions") == engine.facts.embedding_size:  # vLLM takes none for a model of one size
        del body["dimensions"]


def _give_a_length(job: Job, body: Body, engine: Engine) -> None:
    call = job.call
    settings = engine.deployment.settings
    default_length = settings.default_max_tokens if call.plain else settings.openai_default_max_tokens
    has_length = body.get("max_tokens") is not None or body.get("max_completion_tokens") is not None
    if default_length and not has_length and call.route in (routes.CHAT, routes.COMPLETIONS):
        body["max_tokens"] = default_length
        job.has_default_length = True
    if call.route == routes.MESSAGES:  # that API requires a length, so clients send the most that they can take
        job.has_default_length = True


async def _with_media_inlined(job: Job, body: Body, engine: Engine) -> Body:
    if job.call.route in routes.AUDIO:
        body = speech.for_vllm(body)
        await inline_audio(body, engine.deployment, job.aside, job.memory)
    else:
        await inline_media(body, engine.deployment, job.aside, job.memory)
    return body


async def _prepare_opened(job: Job, body: Body, engine: Engine) -> None:
    call = job.call
    check_on_any_route(body, engine)
    if engine.metadata.tune and call.route.endswith(("/chat", "/generate", "render")):
        body["model"] = _model_for_vllm(body.get("model"), engine)
    await inline_media(body, engine.deployment, job.aside, job.memory)
    for key in ("lora_path", "src"):
        if call.route.endswith(("/load_lora_adapter", "/adapters")) and isinstance(body.get(key), str):
            body[key] = await asyncio.to_thread(_ready_adapter, body[key], engine)
    if call.route.endswith(("/chat", "/generate")):
        body = with_own_caches(body, call.tenant) if call.tenant else body
        job.ticket.request = body
    job.body = body


def _ready_adapter(path: str, engine: Engine) -> str:
    try:
        return ready_in_place(path, cache_home(), engine.metadata.layout, engine.deployment.options)
    except OSError:
        return path  # vLLM judges what is no folder of safetensors
    except ValueError as reason:
        raise unusable(path, str(reason)) from None
