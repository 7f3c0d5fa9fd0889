"""The feature `usage`: the worker learns what a request has used, also if it never gets the reply.

vLLM says so only at a request's end, and names its cached tokens only if every reply is to have them.
"""

import argparse
import asyncio
import contextlib
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.sampling_params import RequestOutputKind

from vllm_worker.engine import protocol
from vllm_worker.inside import features
from vllm_worker.inside.features import App, AsgiMessage, Feature, Generate, Hook, Outputs, Receive, Send

_BETWEEN_REPORTS_S = 1


class Tokens(NamedTuple):
    prompt: int
    cached: int
    output: int


@dataclass
class Tally:
    number: int
    by_call: dict[str, Tokens] = field(default_factory=dict)  # a request with several prompts has one for each

    def report(self, call: str, tokens: Tokens) -> None:
        self.by_call[call] = tokens
        sums = [sum(counts) for counts in zip(*self.by_call.values(), strict=True)]
        with contextlib.suppress(OSError):  # a line of the log is not worth a request
            protocol.send(protocol.Used(self.number, *sums))


_current_tally: ContextVar[Tally | None] = ContextVar("tally", default=None)


@dataclass
class TallyMiddleware:
    app: App

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        number = features.header(scope, protocol.USAGE_HEADER)
        _current_tally.set(Tally(int(number)) if number else None)
        await self.app(scope, receive, send)


class UsageFeature(Feature):
    hooks = (features.GENERATE, Hook("vllm.v1.engine.detokenizer:IncrementalDetokenizer", "num_output_tokens"))

    def configure(self, args: argparse.Namespace) -> None:
        features.add_middleware(args, TallyMiddleware)

    async def on_ready(self, engine: Any, facts: protocol.Facts) -> protocol.Facts:
        for name in ("request_states", "external_req_ids"):
            if not hasattr(getattr(engine, "output_processor", None), name):
                raise features.StepAsideError(f"vLLM's output processor has no {name}")
        return facts

    def wrap_generate(self, generate: Generate, engine: Any) -> Generate:
        def generate_counted(prompt: Any, sampling_params: Any, request_id: str, *args: Any, **kwargs: Any) -> Outputs:
            outputs = generate(prompt, sampling_params, request_id, *args, **kwargs)
            tally = _current_tally.get()
            if tally is None:
                return outputs
            is_silent = sampling_params.output_kind == RequestOutputKind.FINAL_ONLY
            return _Call(tally, request_id, engine.output_processor).counted(outputs, is_silent=is_silent)

        return generate_counted


class _Call:
    def __init__(self, tally: Tally, request_id: str, processor: Any) -> None:
        self._tally = tally
        self._id = request_id
        self._processor = processor
        self._timer: asyncio.TimerHandle | None = None

    async def counted(self, outputs: Outputs, *, is_silent: bool) -> Outputs:
        """The first output has the prompt's figures. A request that gives none until its end is looked up meanwhile."""
        if is_silent:
            self._look_later()
        is_first = True
        try:
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    if is_first:
                        written = sum(len(choice.token_ids) for choice in output.outputs)
                        tokens = Tokens(len(output.prompt_token_ids or ()), output.num_cached_tokens or 0, written)
                        self._tally.report(self._id, tokens)
                    is_first = False
                    yield output
        finally:
            if self._timer:
                self._timer.cancel()

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_BETWEEN_REPORTS_S, self._look)

    def _look(self) -> None:
        choices = [self._processor.request_states[each] for each in self._processor.external_req_ids.get(self._id, ())]
        if choices:
            written = sum(choice.detokenizer.num_output_tokens() for choice in choices)
            self._tally.report(self._id, Tokens(choices[0].prompt_len, choices[0].num_cached_tokens, written))
        self._look_later()


FEATURE = UsageFeature()
