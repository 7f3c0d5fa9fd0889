"""Requests that vLLM would answer wrongly, or die of. Those that newer releases refuse are refused here on any."""

from collections.abc import Iterator
from typing import Any

from vllm_worker.config.front_end import is_on
from vllm_worker.engine.engine import Engine
from vllm_worker.failures import invalid_request, since_0_5
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import Body, Call
from vllm_worker.jobs.input_items import check_input_items
from vllm_worker.jobs.limits import as_batch, check_text_to_tokenize
from vllm_worker.jobs.replies import forces_a_tool

_STORE = "VLLM_ENABLE_RESPONSES_API_STORE"
# In chat_template_kwargs, these would reach the tokenizer and not the template.
_OF_THE_TOKENIZER = frozenset(
    """tokenize padding truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs
    processor_kwargs""".split()  # noqa: SIM905
)
_HOLD_TOKEN_IDS = (
    *("prompt", "input", "tokens", "query", "items", "token_ids", "prompt_token_ids"),
    *("stop_token_ids", "allowed_token_ids", "label_token_ids", "logprob_token_ids"),
)


def check_route_rules(call: Call, body: Body, engine: Engine) -> None:
    deployment = engine.deployment
    check_on_any_route(body, engine)
    if body.get("encoding_format") in ("bytes", "bytes_only") and not call.is_over_http:
        message = "Raw bytes cannot be returned: a job's result is JSON."
        raise invalid_request(message, "Set encoding_format to base64, which holds the same bytes.", "encoding_format")
    if call.route == routes.RESPONSES:
        _check_stateless(body, keeps_state=is_on(deployment.env, _STORE), over_http=call.is_over_http)
        check_input_items(body.get("input"))
    if call.route in routes.TOKENIZING:
        check_text_to_tokenize(body, engine.facts.max_model_len, deployment.settings)
    elif body.get("tools") and engine.tools_refusal:
        _check_tools(body, engine)
    if call.route in (routes.EMBEDDINGS, routes.INVOCATIONS):
        _check_whose_tokens(body, engine)


def check_on_any_route(body: Body, engine: Engine) -> None:
    template_arguments = body.get("chat_template_kwargs")
    if not isinstance(template_arguments, dict):
        template_arguments = {}
    has_template = body.get("chat_template") is not None or template_arguments.get("chat_template") is not None
    if has_template and not engine.options.get("trust_request_chat_template"):
        fix = "Leave it out, or set TRUST_REQUEST_CHAT_TEMPLATE=true on the endpoint if you trust every caller."
        raise invalid_request("A request may not bring its own chat template.", fix, "chat_template")
    for key in _OF_THE_TOKENIZER.intersection(template_arguments):
        raise invalid_request(
            f"chat_template_kwargs may not set the tokenizer's {key}.", "Leave it out.", "chat_template_kwargs"
        )
    if engine.options.get("skip_tokenizer_init"):  # vLLM then checks no id
        _check_token_ids(body, engine)


def _check_token_ids(body: Body, engine: Engine) -> None:
    vocabulary = engine.facts.vocabulary
    for key in _HOLD_TOKEN_IDS:
        if vocabulary and not all(0 <= token < vocabulary for token in _numbers_in(body.get(key))):
            message = f"{key} has a token id outside the model's vocabulary."
            raise invalid_request(message, f"Send ids from 0 to {vocabulary - 1}.", key)


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, list):
        for item in value:
            yield from (
                [int(item)] if isinstance(item, str) and item.isdecimal() and len(item) < 20 else _numbers_in(item)
            )
    elif isinstance(value, int | float):
        yield value


def _check_tools(body: Body, engine: Engine) -> None:
    """A grammar makes a forced call, whatever the model has seen."""
    choice = body.get("tool_choice")
    wants_none = "none" in (choice, isinstance(choice, dict) and choice.get("type"))
    if engine.tools_refusal and not (wants_none or forces_a_tool(body)):
        problem = engine.tools_refusal
        raise invalid_request(problem.message, since_0_5(problem.fix), "tools")


def _check_whose_tokens(body: Body, engine: Engine) -> None:
    """Some clients tokenize with OpenAI's vocabulary. The ids are then valid, and the vector is of another text."""
    has_ids = isinstance(as_batch(body.get("input"))[0], list) and bool(body["input"])
    are_its_own = engine.deployment.settings.allow_embedding_token_ids or engine.options.get("skip_tokenizer_init")
    if has_ids and not are_its_own:
        fix = (
            "Send text. In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings. "
            "If the ids are this model's own, set ALLOW_EMBEDDING_TOKEN_IDS=true on the endpoint."
        )
        raise invalid_request(
            "input holds token ids, which may be of another model's vocabulary.", since_0_5(fix), "input"
        )


def _check_stateless(body: Body, *, keeps_state: bool, over_http: bool) -> None:
    why = "the next request may reach another worker, so workers keep no responses"
    if body.get("previous_response_id") and not keeps_state:
        fix = "Send the whole conversation as input: the earlier input, its output items, and the new message."
        raise invalid_request(f"previous_response_id cannot be used: {why}.", fix, "previous_response_id")
    if body.get("background") and not (keeps_state and over_http):
        fix = "Leave it out. To fetch the answer later, send the request as a job to /run and ask /status."
        raise invalid_request(f"background cannot be used: {why}.", fix, "background")
