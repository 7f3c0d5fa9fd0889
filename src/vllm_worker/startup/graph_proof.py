"""Shows that an engine's breakable CUDA graphs answer as it does without them, by two ordinary requests.

A graph that does not break around attention replays one batch's data for all, and the answers are nonsense.
docs/architecture.md has the margin.
"""

import asyncio
import math
import os
from typing import Any

import aiohttp

from vllm_worker.engine.client import Client
from vllm_worker.engine.protocol import Facts
from vllm_worker.logs import log

LARGEST_NOISE = 0.5
# Any model goes on with it surely, and only by attending to what came before.
_TEXT = "Zorp lives in Quixley. Zorp lives in Quixley. Zorp lives in Quixley. Zorp lives"
_DECODED_TOKENS = 3
_TIMEOUT_S = 60  # its kernels may have to be built

Logprobs = dict[str, float]  # of the likeliest tokens at one place


async def distance(client: Client, facts: Facts, model: str) -> float | None:
    """Returns the share of the probability that differs, where it is most. None means that there was no comparison."""
    if not (facts.breakable_graph_tokens and facts.generates):
        return None
    if "NULL_GPU" in os.environ:  # stub drivers give no tokens, or garbage that kills vLLM's tokenizer
        log.info("The CUDA graphs are not proved, as a null GPU computes nothing.")
        return None
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await _compare(client, facts, model)
    except (aiohttp.ClientError, TimeoutError, LookupError) as error:  # as where there is no tokenizer
        log.info("The CUDA graphs could not be compared with a step that has none (%s).", type(error).__name__)
        return None


async def _compare(client: Client, facts: Facts, model: str) -> float:
    (by_graphs,) = await _complete(client, model, _TEXT, 1 + _DECODED_TOKENS)
    prompt = by_graphs["prompt_token_ids"]
    longer = prompt + by_graphs["token_ids"][:_DECODED_TOKENS]
    # The logprobs of one long prompt would take a gigabyte. So the two short ones share a step with long ones.
    padding = _padding(facts)
    choices = await _complete(client, model, [*padding[::2], prompt, longer, *padding[1::2]], 1)
    without_graphs = choices[len(padding[::2]) :][:2]

    of_the_prompt, *_, of_decoding = by_graphs["logprobs"]["top_logprobs"]
    pairs = zip((of_the_prompt, of_decoding), without_graphs, strict=True)
    return max(_apart(logprobs, choice["logprobs"]["top_logprobs"][0]) for logprobs, choice in pairs)


def _padding(facts: Facts) -> list[list[int]]:
    """Returns prompts of which every second one fills more than the largest graph. They share no prefix."""
    length = min(facts.breakable_graph_tokens + 1, facts.max_model_len - 1)
    count = 2 * math.ceil((facts.breakable_graph_tokens + 1) / length)
    return [[100 + number] * length for number in range(count)]


async def _complete(client: Client, model: str, prompt: Any, tokens: int) -> list[dict[str, Any]]:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "logprobs": 5}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "cache_salt": os.urandom(8).hex()}
    async with client.request("/v1/completions", body) as response:
        response.raise_for_status()
        choices: list[dict[str, Any]] = (await response.json())["choices"]
    return choices


def _apart(one: Logprobs, other: Logprobs) -> float:
    """A token that is not among the likeliest counts as having no probability."""
    gaps = [_probability(one.get(token)) - _probability(other.get(token)) for token in one.keys() | other.keys()]
    return max(sum(gap for gap in gaps if gap > 0), -sum(gap for gap in gaps if gap < 0))


def _probability(logprob: float | None) -> float:
    """With LOGPROBS_MODE, it may be a logit, which says nothing here."""
    return 0 if logprob is None or math.isnan(logprob) else math.exp(min(0, logprob))
