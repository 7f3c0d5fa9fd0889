"""What a job has used: its time and its tokens."""

from dataclasses import dataclass, field
from typing import Any

from vllm_worker import clock
from vllm_worker.engine.protocol import Used
from vllm_worker.jobs import replies


@dataclass
class Usage:
    began_s: float = field(default_factory=clock.now_s)
    admitted_s: float | None = None
    first_token_s: float | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    is_stream_counted: bool = False  # by its tape, or by the usage that it asked for
    finish_reason: str | None = None

    def note_admitted(self) -> None:
        self.admitted_s = self.admitted_s or clock.now_s()

    def note_first_token(self) -> None:
        self.first_token_s = clock.now_s()

    def note_report(self, used: Used) -> None:
        self.prompt_tokens = used.prompt_tokens
        self.cached_tokens = used.cached_tokens
        self.tokens = max(self.tokens, used.output_tokens)

    def note_tape(self, prompt_tokens: int, tokens: int) -> None:
        self.prompt_tokens = prompt_tokens or self.prompt_tokens
        self.tokens = tokens or self.tokens
        self.is_stream_counted = self.is_stream_counted or bool(tokens)

    def note_end(self, reply: Any) -> None:
        """Takes a reply, or one of the last events of a stream, in the form of any of the APIs."""
        inner = reply.get("response", reply) if isinstance(reply, dict) else None
        if not isinstance(inner, dict):
            return
        self.finish_reason = replies.finish_reason(inner) or self.finish_reason
        usage = inner.get("usage")
        if isinstance(usage, dict):
            self.is_stream_counted = True
            self.tokens = usage.get("completion_tokens") or usage.get("output_tokens") or self.tokens
            self.prompt_tokens = usage.get("prompt_tokens") or usage.get("input_tokens") or self.prompt_tokens

    def for_the_log(self, *, is_completed: bool, was_refused: bool) -> dict[str, Any]:
        """A count that is not known is None."""
        knows_input = not self.admitted_s or self.prompt_tokens or was_refused
        knows_output = knows_input and (self.is_stream_counted or not self.first_token_s)
        was_cut_off = not is_completed and (self.prompt_tokens or self.first_token_s)
        return {
            "tokens_in": self.prompt_tokens if knows_input else None,
            "tokens_cached": self.cached_tokens,
            "tokens_out": self.tokens if knows_output else None,
            "finish_reason": self.finish_reason or ("abort" if was_cut_off else None),
        }

    def milliseconds(self) -> dict[str, int]:
        now_s = clock.now_s()
        admitted_s = self.admitted_s or now_s
        spans_s = {"wait_ms": admitted_s - self.began_s, "total_ms": now_s - self.began_s}
        if self.first_token_s:
            spans_s["first_token_ms"] = self.first_token_s - admitted_s
        return {name: round(1000 * seconds) for name, seconds in spans_s.items()}
