"""How soon a reply reaches its limit. This also runs in vLLM's interpreter."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Countdown:
    tokens_left: int
    _first_s: float | None = None
    _tokens_since: int = 0

    def seconds_left(self, new_tokens: int, now_s: float) -> float:
        """At the reply's own pace since its first output, which leaves out the queue and the prefill."""
        self.tokens_left -= new_tokens
        if self._first_s is None:
            self._first_s = now_s
            return math.inf
        self._tokens_since += new_tokens
        return self.tokens_left * (now_s - self._first_s) / self._tokens_since
