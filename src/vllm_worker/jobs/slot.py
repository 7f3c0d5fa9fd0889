"""A call's place in the engine, as whoever hands out such places wants to hear of it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    notice_s: float = 0  # how long before its last token `on_ending` is wanted; 0 for never
    on_ending: Callable[[], None] = lambda: None
    on_answered: Callable[[], None] = lambda: None  # the engine is done with the call; uploads remain


UNWATCHED = Slot()
