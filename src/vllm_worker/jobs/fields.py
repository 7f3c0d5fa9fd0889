"""A field of a request is honoured, translated or refused. vLLM would drop one that it does not know without a word."""

from collections.abc import Collection
from typing import Any

from vllm_worker.config.values import closest
from vllm_worker.failures import Failure, invalid_request, quoted, since_0_5
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import Body, Call

# Other APIs' and older vLLMs' names. Each counts only on a route that lacks it, and the first name that it has wins.
_LENGTH = ("max_tokens", "max_output_tokens", "max_completion_tokens")
_OTHER_NAMES = {
    **dict.fromkeys(("max_new_tokens", *_LENGTH), _LENGTH),
    "stop_sequences": ("stop",),
    "stop": ("stop_sequences",),
    "num_return_sequences": ("n",),
    "guided_decoding": ("structured_outputs",),
}
# These go into an object: its name, and their key in it.
_PARTS = {
    **{f"guided_{kind}": ("structured_outputs", kind) for kind in ("json", "regex", "choice", "grammar")},
    "guided_whitespace_pattern": ("structured_outputs", "whitespace_pattern"),
    "structural_tag": ("structured_outputs", "structural_tag"),
    "enable_thinking": ("chat_template_kwargs", "enable_thinking"),
}
# These are about a provider's records, bills, caches, back ends or speed. No answer depends on them.
_BOOKKEEPING = frozenset(
    """user metadata client_metadata store service_tier safety_identifier prompt_cache_key prompt_cache_options
    prompt_cache_retention cache_control prediction stream_options storage_routing inference_geo speed betas diagnostics
    billing_policy user_profile_id workspace_id context_management guided_decoding_backend return_documents""".split()  # noqa: SIM905
)
# With this value, each asks for what happens anyway.
_AS_WITHOUT = {"modalities": ["text"], "verbosity": "medium", "best_of": 1, "n": 1, "do_sample": True, "stream": False}
_EMPTY: tuple[Any, ...] = (None, "", [], {})
_OF_A_PLAIN_JOB = ("sampling_params", "prompt", "messages", "apply_chat_template", "body", "route")


def translated(call: Call, given: Body, known: Collection[str], warnings: list[str]) -> Body:
    """Returns the body under vLLM's names for this route. `known` holds those names."""
    body: Body = {}
    for name, value in given.items():
        _put(body, name, value, known)
    if body.get("best_of") == body.get("n", 1):  # then it never did anything
        del body["best_of"]
    if body.get("early_stopping") is False or not body.get("use_beam_search"):  # it is about beam search alone
        body.pop("early_stopping", None)
    if body.get("do_sample") is False and "temperature" in known:
        _make_greedy(body, warnings)
    if call.plain:
        _as_a_plain_job_means_it(call.route, body)
    return body


def without_unknown(call: Call, body: Body, known: Collection[str], ignored: Collection[str]) -> Body:
    """Raises Failure for a field that vLLM would drop, if the answer may depend on it."""
    unknown = [name for name in body if name not in known]
    for name in unknown:
        changes_nothing = name in _BOOKKEEPING or body[name] in _EMPTY or body[name] == _AS_WITHOUT.get(name)
        if not (changes_nothing or name in ignored or "*" in ignored):
            raise _unknown(call, name, known)
    return {name: value for name, value in body.items() if name in known} if unknown else body


def check_beside(call: Call, known: Collection[str], warnings: list[str]) -> None:
    """What looks like no parameter passes with a word, as RunPod's gateway may add keys of its own."""
    parameters = [*known, *_OTHER_NAMES, *_PARTS, *_OF_A_PLAIN_JOB, "stream"]
    for name, value in call.beside.items():
        if call.body is None or value == call.body.get(name, _AS_WITHOUT.get(name)):
            continue
        if closest(name, parameters, cutoff=0.85):
            fix = since_0_5("Move it into openai_input, or into body beside route.")
            raise invalid_request(f"{quoted(name)} stands beside the request, where it has no effect.", fix, name[:80])
        warnings.append(f"{quoted(name)} has no effect.")


def _put(body: Body, name: str, value: Any, known: Collection[str]) -> None:
    holder = body
    if name not in known and name in _PARTS and _PARTS[name][0] in known:
        outer, name = _PARTS[name]
        holder = _own_object(body, outer)
    elif name not in known:
        name = next((other for other in _OTHER_NAMES.get(name, ()) if other in known), name)

    if isinstance(value, dict) and isinstance(holder.get(name), dict) and holder is body:
        for key, inner in value.items():
            _set_once(_own_object(body, name), key, inner)
    else:
        _set_once(holder, name, value)


def _own_object(body: Body, name: str) -> Body:
    """It is a copy, so that the caller's request stays as it came."""
    if not isinstance(body.setdefault(name, {}), dict):
        raise _given_twice(name)
    copy = body[name] = dict(body[name])
    return copy


def _set_once(holder: Body, name: str, value: Any) -> None:
    if holder.get(name) is None:
        holder[name] = value
    elif value is not None and holder[name] != value:
        raise _given_twice(name)


def _given_twice(name: str) -> Failure:
    return invalid_request(f"{name[:80]} is given twice, with different values.", "Keep one of them.", name[:80])


def _make_greedy(body: Body, warnings: list[str]) -> None:
    del body["do_sample"]
    if body.get("temperature"):
        warnings.append("do_sample is false, which overrides temperature.")
    body["temperature"] = 0


def _as_a_plain_job_means_it(route: str, body: Body) -> None:
    """It has one name for the length. And logprobs is a count for completions, but a switch for chat."""
    if "max_completion_tokens" in body:
        _set_once(body, "max_tokens", body.pop("max_completion_tokens"))
    logprobs = body.get("logprobs")
    if route == routes.CHAT and type(logprobs) is int:
        body |= {"logprobs": True, "top_logprobs": body.get("top_logprobs", logprobs)}
    elif route == routes.COMPLETIONS and isinstance(logprobs, bool):
        count = body.pop("top_logprobs", 0)
        body["logprobs"] = count if logprobs else None


def _unknown(call: Call, name: str, known: Collection[str]) -> Failure:
    guess = closest(name, known)
    fix = f"Did you mean {guess}?" if guess else "Remove it."
    if call.plain:
        kind = "messages" if call.route == routes.CHAT else "prompt"
        return invalid_request(f"{quoted(name)} is not a parameter of a {kind} job.", fix, name[:80])
    fix = since_0_5(f"{fix} If its client cannot leave it out, add it to IGNORED_REQUEST_FIELDS on the endpoint.")
    return invalid_request(f"{quoted(name)} is not a parameter that vLLM has for {call.route}.", fix, name[:80])
