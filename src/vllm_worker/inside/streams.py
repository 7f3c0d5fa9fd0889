"""Three additions to the engine's `generate`, for requests that come with a tape.

Taping: each output is noted on the tape.

Resuming: a stream that a crash cut off first gets the outputs on its tape, and then goes on from their tokens. To
vLLM's app it looks like a fresh request, so stop strings, parsers and usage come out as they would without the crash.

Pacing: outputs that come between two sends are joined, which saves a JSON event per token.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from vllm_worker.engine.protocol import CANNOT_RESUME, DIVERGED, RESUME_TOKEN_IDS
from vllm_worker.inside import tape as tapes
from vllm_worker.inside.pace import Pace
from vllm_worker.inside.patches import GENERATE
from vllm_worker.inside.tape import Entry, Tape

Outputs = AsyncGenerator[Any, None]
Choices = AsyncGenerator[Any, None]
# These tell the prompt's tokens from the reply's, so the tokens so far cannot stand in the prompt.
NEEDS_HISTORY = ("presence_penalty", "frequency_penalty", "bad_words", "thinking_token_budget", "repetition_detection")
_NO_ANSWER = ("abort", "error")


def install() -> None:
    GENERATE.wrap(_generate)


def _generate(
    generate: Callable[..., Outputs], engine: Any, prompt: Any, sampling_params: Any, request_id: str, **rest: Any
) -> Outputs:
    if (tape := tapes.current.get()) is None:
        return generate(engine, prompt, sampling_params, request_id, **rest)

    def start(prompt: Any, params: Any, suffix: str = "") -> Outputs:
        outputs = generate(engine, prompt, params, request_id + suffix, **rest)
        return _paced(outputs, tape.pace_s) if tape.pace_s and tape.may_join else outputs

    call, tape.calls = tape.calls, tape.calls + 1
    tape.prompt_tokens += len(prompt["prompt_token_ids"]) if _is_token_prompt(prompt) else 0
    is_repeatable = sampling_params.temperature == 0 or sampling_params.seed is not None
    if (_needs_history(sampling_params) and not is_repeatable) or not _is_token_prompt(prompt):
        tape.flags.add(CANNOT_RESUME)
    if earlier := [entry for entry in tape.earlier if entry.call == call]:
        return _Resumption(start, engine.renderer.tokenizer, prompt, sampling_params, tape, call).outputs(earlier)
    return _taped(start(prompt, sampling_params), tape, call)


def _needs_history(params: Any) -> bool:
    """By the parameters in force, which include those of generation_config.json."""
    return any(getattr(params, name) for name in NEEDS_HISTORY)


def _is_token_prompt(prompt: Any) -> bool:
    return isinstance(prompt, dict) and bool(prompt.get("prompt_token_ids")) and prompt.get("prompt_embeds") is None


def _entry(call: int, choice: Any) -> Entry:
    return Entry(call, choice.index, list(choice.token_ids), choice.finish_reason, choice.stop_reason)


async def _taped(outputs: Outputs, tape: Tape, call: int) -> Outputs:
    async with aclosing(outputs):
        async for output in outputs:
            tape.new += [_entry(call, choice) for choice in output.outputs if choice.finish_reason not in _NO_ANSWER]
            yield output


async def _paced(outputs: Outputs, pace_s: float) -> Outputs:
    """Joins what comes within the pace. The first and the last output never wait."""
    held, pace = None, Pace(pace_s)
    try:
        async with aclosing(outputs):
            async for output in outputs:
                if held is None:
                    held = output
                else:
                    held.add(output, aggregate=True)
                if held.finished or not pace.seconds_to_wait():
                    pace.note_sent()
                    ready, held = held, None
                    yield ready
    finally:
        pace.close()


@dataclass
class _Resumption:
    start: Callable[[Any, Any, str], Outputs]
    tokenizer: Any
    prompt: dict[str, Any]
    params: Any
    tape: Tape
    call: int

    async def outputs(self, earlier: list[Entry]) -> Outputs:
        # One detokenizer sees a choice's old tokens and its new, so a character or a stop string may span the crash.
        prompt_ids = self.prompt["prompt_token_ids"]
        request = SimpleNamespace(
            request_id="", sampling_params=self.params, prompt_token_ids=prompt_ids, prompt_embeds=None
        )
        detokenizers = [IncrementalDetokenizer.from_new_request(self.tokenizer, request) for _ in range(self.params.n)]
        unfinished: dict[int, list[int]] = {index: [] for index in range(self.params.n)}

        def output_for(choice: Any) -> Any:
            if choice.finish_reason:
                del unfinished[choice.index]
            return RequestOutput("", self.prompt.get("prompt"), prompt_ids, None, [choice], not unfinished)

        for entry in earlier:
            unfinished[entry.choice] += entry.token_ids
            yield output_for(_with_text(self._as_choice(entry), detokenizers[entry.choice]))
        if not unfinished:
            return
        rests = [self._rest(index, token_ids, detokenizers[index]) for index, token_ids in unfinished.items()]
        async with aclosing(merge_async_iterators(*rests)) as choices:
            async for _, choice in choices:
                if choice.finish_reason not in _NO_ANSWER:
                    self.tape.new.append(_entry(self.call, choice))
                yield output_for(choice)

    def _as_choice(self, entry: Entry) -> Any:
        """The app wants logprobs with each token. These are never seen: the caller has had the real ones."""
        logprobs = None if self.params.logprobs is None else [{token: Logprob(0.0, 1, "")} for token in entry.token_ids]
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
        params = self.params.clone()
        params.n, params.stop = 1, []
        is_seeded = params.seed is not None and params.temperature != 0
        if is_seeded:
            params.seed += index  # as vLLM seeds each choice
        if is_seeded or _needs_history(params):
            # Only a rerun restores a generator or a history. On a GPU it often says something else, so it is checked.
            async with aclosing(self.start(self.prompt, params.clone(), f"-again-{index}")) as outputs:
                has_caught_up = False
                async for choice in _beyond(token_ids, outputs):
                    has_caught_up = True
                    yield choice
            if has_caught_up:
                return
            if _needs_history(params):
                self.tape.flags.add(DIVERGED)
                yield CompletionOutput(index, "", [], None, None, finish_reason="error")
                return
        params.max_tokens -= len(token_ids)
        params.min_tokens = max(0, params.min_tokens - len(token_ids))
        if params.structured_outputs:
            params.extra_args = (params.extra_args or {}) | {RESUME_TOKEN_IDS: token_ids}
        longer = self.prompt | {"prompt_token_ids": [*self.prompt["prompt_token_ids"], *token_ids]}
        async with aclosing(self.start(longer, params, f"-rest-{index}")) as outputs:
            async for output in outputs:
                yield output.outputs[0]


async def _beyond(token_ids: list[int], outputs: Outputs) -> Choices:
    """What a rerun says after these tokens. Nothing, if it does not say them."""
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
    """Token by token, as vLLM does it, so that nothing follows a stop string."""
    ends_on_a_token = choice.finish_reason == "stop" and not isinstance(choice.stop_reason, str)
    for count, token_id in enumerate(choice.token_ids, 1):
        if stop_string := detokenizer.update([token_id], ends_on_a_token and count == len(choice.token_ids)):
            choice.finish_reason, choice.stop_reason = "stop", stop_string
            choice.token_ids, choice.logprobs = choice.token_ids[:count], choice.logprobs and choice.logprobs[:count]
            break
    choice.text = detokenizer.get_next_output_text(choice.finish_reason is not None, delta=True)
    return choice
