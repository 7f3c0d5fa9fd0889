"""Tells the worker of requests that are about to reach their max_tokens, so that it can fetch their successors in time.

A request asks for that in a header, with its number and the seconds of notice that it wants.
"""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm_worker.engine import protocol
from vllm_worker.engine.countdown import Countdown
from vllm_worker.engine.protocol import NOTICE_HEADER
from vllm_worker.inside import evidence
from vllm_worker.inside.patches import NEW_REQUEST, PROCESS_OUTPUTS
from vllm_worker.inside.tape import AsgiMessage, Receive, Send


@dataclass(frozen=True)
class _Wish:
    number: int
    notice_s: float


_wish: ContextVar[_Wish | None] = ContextVar("wish", default=None)
_awaited: WeakKeyDictionary[Any, tuple[_Wish, Countdown]] = WeakKeyDictionary()  # by vLLM's state of the request


class NoticeMiddleware:
    def __init__(self, app: Callable[[AsgiMessage, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        asked = dict(scope.get("headers", ())).get(NOTICE_HEADER.encode(), b"").split()
        _wish.set(_Wish(int(asked[0]), float(asked[1])) if asked else None)
        await self._app(scope, receive, send)


def install(pipe: int) -> None:
    NEW_REQUEST.wrap(_note_wish)
    PROCESS_OUTPUTS.wrap(partial(_give_notice, pipe))


def _note_wish(new_state: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    state = new_state(*args, **kwargs)
    if (wish := _wish.get()) and state.max_tokens_param:
        _awaited[state] = wish, Countdown(state.max_tokens_param)
    return state


def _give_notice(
    pipe: int, process: Callable[..., Any], processor: Any, outputs: list[Any], *args: Any, **kwargs: Any
) -> Any:
    result = process(processor, outputs, *args, **kwargs)
    now_s, numbers = time.monotonic(), []
    for output in outputs if _awaited else ():
        state = processor.request_states.get(output.request_id)
        if state and state in _awaited and output.new_token_ids:
            wish, countdown = _awaited[state]
            if countdown.seconds_left(len(output.new_token_ids), now_s) <= wish.notice_s:
                numbers.append(wish.number)
                del _awaited[state]
    if numbers:
        evidence.send(pipe, protocol.Ending(tuple(numbers)))
    return result
