"""What is done about a request that vLLM finds too long for the context."""

from dataclasses import replace
from typing import Any

import orjson

from vllm_worker.engine.engine import Engine
from vllm_worker.failures import Failure
from vllm_worker.jobs import routes
from vllm_worker.jobs.calls import Body
from vllm_worker.jobs.job import Job
from vllm_worker.jobs.limits import as_batch, batch_length

_MOST_INPUTS_MEASURED = 32
_TRUNCATE = (
    "Shorten it, send truncate_prompt_tokens=-1, or set TRUNCATE_LONG_INPUTS=true on the endpoint to have it cut."
)


async def shorten_length(job: Job, engine: Engine) -> None:
    """Gives the reply what is left of the context."""
    assert job.body is not None
    job.has_default_length = False
    if job.call.route == routes.CHAT:
        del job.body["max_tokens"]  # vLLM then does it
        return
    if job.call.route == routes.MESSAGES:
        prompt_tokens = await _count_of_messages(engine, job.body)
    else:
        prompts = as_batch(job.body.get("prompt"))
        prompt_tokens = max([await _token_count(engine, job.body["model"], prompt) for prompt in prompts])
    job.body["max_tokens"] = max(1, engine.facts.max_model_len - prompt_tokens)


async def _count_of_messages(engine: Engine, body: Body) -> int:
    async with engine.client.request(routes.COUNT_TOKENS, body | {"stream": False}) as response:
        return int(orjson.loads(await response.read()).get("input_tokens", engine.facts.max_model_len))


async def with_the_input_at_fault(refusal: Failure, job: Job, engine: Engine) -> Failure:
    """vLLM does not say which input of a batch is too long."""
    body = job.body or {}
    if job.call.opened or not refusal.cause.is_about_length:
        return refusal
    most_tokens = engine.facts.max_model_len
    if engine.facts.generates:
        key = "messages" if job.call.route == routes.BATCH else "prompt"
        if batch_length(body.get(key)) == 1:
            return refusal
        reply_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
        most_tokens -= reply_tokens if isinstance(reply_tokens, int) else 1
    else:
        refusal = replace(refusal, fix=_TRUNCATE)
        key = next((key for key in ("input", "documents", "text_2", "data_2") if key in body), "input")

    inputs = {index: each for index, each in enumerate(as_batch(body.get(key))) if isinstance(each, str | list)}
    longest_first = sorted(inputs, key=lambda index: len(orjson.dumps(inputs[index])), reverse=True)
    for index in longest_first[:_MOST_INPUTS_MEASURED]:
        if await _token_count(engine, body["model"], inputs[index]) > most_tokens:
            return replace(refusal, message=f"{key}.{index} is too long. {refusal.message}", details={"index": index})
    return refusal


async def _token_count(engine: Engine, model: str, prompt: Any) -> int:
    is_chat = isinstance(prompt, list) and any(isinstance(message, dict) for message in prompt[:1])
    if isinstance(prompt, list) and not is_chat:
        return len(prompt)
    body = {"model": model, "messages" if is_chat else "prompt": prompt}
    async with engine.client.request(routes.TOKENIZE, body) as response:
        return int(orjson.loads(await response.read()).get("count", engine.facts.max_model_len))
