"""The feature `resume`: a stream goes on after a crash, where it stopped.

A stream's tape holds every output of the engine as token ids, in the pieces in which vLLM's app got them. New entries
travel to the worker inside the stream, ahead of the events that they lead to. After a crash, the worker sends the
request again with its tape. The app first gets the outputs on the tape, and then new ones. To the app that is a fresh
request, so stop strings, parsers and usage come out as they would without the crash, on every route.
"""

import argparse
import copy
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from vllm_worker.engine import protocol
from vllm_worker.inside import features
from vllm_worker.inside.features import App, AsgiMessage, Feature, Generate, Hook, Outputs, Receive, Send

Choices = AsyncGenerator[Any, None]

_GRAMMARS = "vllm.v1.structured_output:StructuredOutputManager"
_DETOKENIZER = "vllm.v1.engine.detokenizer:IncrementalDetokenizer"
_CREATE_GRAMMAR = Hook(_GRAMMARS, "_create_grammar", ("request",))
_ADVANCE_GRAMMAR = Hook(_GRAMMARS, "accept_tokens", ("request", "new_token_ids"))
# These tell the prompt's tokens from the reply's, so the tokens so far cannot stand in the prompt.
_NEEDS_HISTORY = ("presence_penalty", "frequency_penalty", "bad_words", "thinking_token_budget", "repetition_detection")
_CACHE_COUNTS = ("num_cached_tokens", "num_cache_creation_tokens")
_NO_ANSWER = ("abort", "error")
_MOST_TOKENS_OF_A_CHARACTER = 4


class Entry(NamedTuple):
    call: int  # a request with several prompts calls `generate` once for each
    choice: int
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    token_lengths: list[int]  # with logprobs, from which the app counts text_offset
    cache_counts: list[int | None]  # only in a call's first entry


@dataclass
class Tape:
    earlier: list[Entry]
    calls: int = 0
    prompt_tokens: int = 0
    new: list[Entry] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)

    def note(self, call: int, choice: Any, cache_counts: list[int | None]) -> None:
        if choice.finish_reason in _NO_ANSWER:
            return
        token_ids = list(choice.token_ids)
        lengths = [
            len(each[token].decoded_token or "") for token, each in zip(token_ids, choice.logprobs or (), strict=False)
        ]
        self.new.append(
            Entry(call, choice.index, token_ids, choice.finish_reason, choice.stop_reason, lengths, cache_counts)
        )

    def take_news(self) -> bytes:
        """Returns an event with all that the worker has not had yet."""
        if not (self.new or self.flags):
            return b""
        news = {protocol.TAPE: self.new, protocol.PROMPT_TOKENS: self.prompt_tokens, **dict.fromkeys(self.flags, True)}
        self.new = []
        self.flags = set()
        return f"event: {protocol.TAPE}\ndata: {json.dumps(news)}\n\n".encode()


_current_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


class Resume(Feature):
    hooks = (
        _CREATE_GRAMMAR,
        _ADVANCE_GRAMMAR,
        features.GENERATE,
        Hook(_DETOKENIZER, "from_new_request", ("tokenizer", "request")),
        Hook(_DETOKENIZER, "update", ("new_token_ids", "stop_terminated")),
        Hook(_DETOKENIZER, "get_next_output_text", ("finished", "delta")),
        Hook("vllm.v1.structured_output.request:StructuredOutputRequest", "reasoning_ended"),
        *(Hook("vllm:SamplingParams", name) for name in ("clone", "extra_args", "min_tokens", *_NEEDS_HISTORY)),
    )

    def configure(self, args: argparse.Namespace) -> None:
        features.add_middleware(args, TapeMiddleware)

    def install(self) -> None:
        _CREATE_GRAMMAR.wrap_method(_create_resumed_grammar)

    def wrap_generate(self, generate: Generate, engine: Any) -> Generate:
        def generate_taped(prompt: Any, sampling_params: Any, request_id: str, *args: Any, **kwargs: Any) -> Outputs:
            def start(prompt: Any, params: Any, suffix: str) -> Outputs:
                return generate(prompt, params, request_id + suffix, *args, **kwargs)

            tape = _current_tape.get()
            if tape is None:
                return start(prompt, sampling_params, "")
            return _Call(start, engine.renderer.tokenizer, prompt, sampling_params, tape).outputs()

        return generate_taped


@dataclass
class TapeMiddleware:
    """Takes the tape out of the request's envelope, and puts its news ahead of each part of the stream."""

    app: App

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        envelope_bytes = int(features.header(scope, protocol.ENVELOPE_HEADER) or 0)
        if not envelope_bytes:
            _current_tape.set(None)
            return await self.app(scope, receive, send)
        content = bytearray()
        while len(content) < envelope_bytes:
            message = await receive()
            if message["type"] != "http.request":
                return None
            content += message["body"]
        tape = Tape([Entry(*entry) for entry in json.loads(content[:envelope_bytes])[protocol.TAPE]])
        _current_tape.set(tape)
        is_stream = False

        async def send_with_news(message: AsgiMessage) -> None:
            nonlocal is_stream
            if is_stream:
                message = {**message, "body": tape.take_news() + message.get("body", b"")}
            is_stream = is_stream or message.get("status") == 200
            await send(message)

        rest = {**message, "body": bytes(content[envelope_bytes:])}
        return await self.app(scope, features.with_body_put_back(rest, receive), send_with_news)


class _Call:
    """One call of `generate`, for a request that has a tape."""

    def __init__(
        self, start: Callable[[Any, Any, str], Outputs], tokenizer: Any, prompt: Any, params: Any, tape: Tape
    ) -> None:
        self._start = start
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._params = params
        self._tape = tape
        self._number = tape.calls
        tape.calls += 1

    def outputs(self) -> Outputs:
        has_token_ids = _is_token_prompt(self._prompt)
        is_repeatable = self._params.temperature == 0 or self._params.seed is not None
        if has_token_ids:
            self._tape.prompt_tokens += len(self._prompt["prompt_token_ids"])
        if not has_token_ids or (_needs_history(self._params) and not is_repeatable):
            self._tape.flags.add(protocol.CANNOT_RESUME)
        earlier = [entry for entry in self._tape.earlier if entry.call == self._number]
        return self._resumed(earlier) if earlier else self._fresh()

    async def _fresh(self) -> Outputs:
        is_first = True
        async with aclosing(self._start(self._prompt, self._params, "")) as outputs:
            async for output in outputs:
                for choice in output.outputs:
                    cache_counts = [getattr(output, name, None) for name in _CACHE_COUNTS] if is_first else []
                    self._tape.note(self._number, choice, cache_counts)
                    is_first = False
                yield output

    async def _resumed(self, earlier: list[Entry]) -> Outputs:
        prompt_ids = self._prompt["prompt_token_ids"]
        request = SimpleNamespace(
            request_id="", sampling_params=self._params, prompt_token_ids=prompt_ids, prompt_embeds=None
        )
        # One detokenizer sees a choice's old tokens and its new, so a character or a stop string may span the crash.
        detokenizers = [
            IncrementalDetokenizer.from_new_request(self._tokenizer, request) for _ in range(self._params.n)
        ]
        unfinished: dict[int, list[int]] = {index: [] for index in range(self._params.n)}

        def output_for(choice: Any) -> Any:
            if choice.finish_reason:
                del unfinished[choice.index]
            output = RequestOutput("", self._prompt.get("prompt"), prompt_ids, None, [choice], not unfinished)
            vars(output).update(zip(_CACHE_COUNTS, earlier[0].cache_counts, strict=False))
            return output

        for entry in earlier:
            unfinished[entry.choice] += entry.token_ids
            yield output_for(_with_text(self._as_choice(entry), detokenizers[entry.choice]))
        if not unfinished:
            return
        rests = [self._rest(index, token_ids, detokenizers[index]) for index, token_ids in unfinished.items()]
        async with aclosing(merge_async_iterators(*rests)) as choices:
            async for _, choice in choices:
                self._tape.note(self._number, choice, [])
                yield output_for(choice)

    def _as_choice(self, entry: Entry) -> Any:
        """The app wants logprobs with each token. These are never seen: the caller has had the real ones."""
        tokens = zip_longest(entry.token_ids, entry.token_lengths, fillvalue=0)
        logprobs = None
        if self._params.logprobs is not None:
            logprobs = [{token: Logprob(0.0, 1, " " * length)} for token, length in tokens]
        ending = {"finish_reason": entry.finish_reason, "stop_reason": entry.stop_reason}
        return CompletionOutput(entry.choice, "", entry.token_ids, None, logprobs, **ending)

    async def _rest(self, index: int, token_ids: list[int], detokenizer: Any) -> Choices:
        async with aclosing(self._next_tokens(index, token_ids)) as choices:
            async for choice in choices:
                choice.index = index
                yield _with_text(choice, detokenizer)
                if choice.finish_reason:
                    return

    async def _next_tokens(self, index: int, token_ids: list[int]) -> Choices:
        params = self._params.clone()
        params.n = 1
        params.stop = []
        is_seeded = params.seed is not None and params.temperature != 0
        if is_seeded:
            params.seed += index  # as vLLM seeds each choice
        if is_seeded or _needs_history(params):
            # Only a rerun restores a generator or a history. On a GPU it often says something else, so it is checked.
            has_caught_up = False
            async with aclosing(self._start(self._prompt, params.clone(), f"-again-{index}")) as outputs:
                async for choice in _beyond(token_ids, outputs):
                    has_caught_up = True
                    yield choice
            if has_caught_up:
                return
            if _needs_history(params):
                self._tape.flags.add(protocol.DIVERGED)
                yield CompletionOutput(index, "", [], None, None, finish_reason="error")
                return
        params.max_tokens -= len(token_ids)
        params.min_tokens = max(0, params.min_tokens - len(token_ids))
        if params.structured_outputs:
            params.extra_args = (params.extra_args or {}) | {protocol.RESUME_TOKEN_IDS: token_ids}
        longer = self._prompt | {"prompt_token_ids": [*self._prompt["prompt_token_ids"], *token_ids]}
        async with aclosing(self._start(longer, params, f"-rest-{index}")) as outputs:
            so_far = list(token_ids)
            async for output in outputs:
                choice = output.outputs[0]
                for token_id, logprobs in zip(choice.token_ids, choice.logprobs or (), strict=False):
                    if len(so_far) < len(token_ids) + _MOST_TOKENS_OF_A_CHARACTER:
                        _complete_characters(logprobs, so_far, self._tokenizer)
                        so_far.append(token_id)
                yield choice


def _complete_characters(logprobs: dict[int, Any], earlier_ids: list[int], tokenizer: Any) -> None:
    """The token that ends a character stands for all of it. vLLM looks for its other parts in the new reply only."""
    for token_id, logprob in logprobs.items():
        if logprob.decoded_token != "":
            continue
        for count in range(1, _MOST_TOKENS_OF_A_CHARACTER + 1):
            text = tokenizer.decode([*earlier_ids[-count:], token_id])
            if "\ufffd" not in text and tokenizer.decode([token_id]).endswith("\ufffd"):
                logprob.decoded_token = text
                break


def _needs_history(params: Any) -> bool:
    """Goes by the parameters in force, which include those of generation_config.json."""
    return any(getattr(params, name) for name in _NEEDS_HISTORY)


def _is_token_prompt(prompt: Any) -> bool:
    return isinstance(prompt, dict) and bool(prompt.get("prompt_token_ids")) and prompt.get("prompt_embeds") is None


async def _beyond(token_ids: list[int], outputs: Outputs) -> Choices:
    """Yields what a rerun says after these tokens, or nothing if it does not say them."""
    position = 0
    async for output in outputs:
        choice = output.outputs[0]
        owed = token_ids[position : position + len(choice.token_ids)]
        if list(choice.token_ids[: len(owed)]) != owed:
            return
        position += len(owed)
        choice.token_ids = choice.token_ids[len(owed) :]
        choice.logprobs = choice.logprobs and choice.logprobs[len(owed) :]
        if choice.token_ids or choice.finish_reason in _NO_ANSWER:
            yield choice


def _with_text(choice: Any, detokenizer: Any) -> Any:
    """Adds the text token by token, as vLLM does, so that nothing follows a stop string."""
    ends_on_a_token = choice.finish_reason == "stop" and not isinstance(choice.stop_reason, str)
    for count, token_id in enumerate(choice.token_ids, 1):
        stop_string = detokenizer.update([token_id], ends_on_a_token and count == len(choice.token_ids))
        if stop_string:
            choice.finish_reason = "stop"
            choice.stop_reason = stop_string
            choice.token_ids = choice.token_ids[:count]
            choice.logprobs = choice.logprobs and choice.logprobs[:count]
            break
    choice.text = detokenizer.get_next_output_text(choice.finish_reason is not None, delta=True)
    return choice


def _create_resumed_grammar(create: Callable[..., Any], manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """Shows the manager the request as it was before the crash: it knows where reasoning ends and grammar begins."""
    grammar = create(request, *args, **kwargs)
    token_ids = (request.sampling_params.extra_args or {}).get(protocol.RESUME_TOKEN_IDS)
    if not token_ids:
        return grammar
    state = copy.copy(request.structured_output_request)
    state.grammar = grammar
    as_it_was = SimpleNamespace(
        request_id=request.request_id,
        use_structured_output=True,
        structured_output_request=state,
        prompt_token_ids=request.prompt_token_ids[: -len(token_ids)],
        all_token_ids=list(request.prompt_token_ids),
        _all_token_ids=list(request.prompt_token_ids),
    )
    if not _ADVANCE_GRAMMAR.get()(manager, as_it_was, token_ids):
        raise ValueError("The grammar does not accept the tokens so far.")
    request.structured_output_request.reasoning_ended = state.reasoning_ended
    return grammar


FEATURE = Resume()
