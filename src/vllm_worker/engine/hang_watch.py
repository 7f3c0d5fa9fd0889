"""Notices when an engine that has work stops taking steps."""

import asyncio
from collections.abc import Callable

from vllm_worker.engine import stall
from vllm_worker.engine.client import Client
from vllm_worker.engine.trial import Trial
from vllm_worker.tasks import first_of

_LOOKS_PER_TIMEOUT = 8


class HangWatch:
    """A step shows in vLLM's counters, or in the answer to a trial. A loop that turns and admits nothing is a hang."""

    def __init__(self, client: Client, meter: stall.Meter, limits: stall.Limits, *, on_cpu: bool) -> None:
        self._client = client
        self._meter = meter
        self._limits = limits
        self._timeout_s = limits.idle_s
        self._interval_s = limits.idle_s / _LOOKS_PER_TIMEOUT
        self._on_cpu = on_cpu
        self._silent_s = 0.0
        self._has_counters = True

    async def until_hung(self, has_work: Callable[[], bool], trial: Trial | None) -> None:
        watches = [self._count_silence(has_work), self._read_counters(has_work)]
        if trial:
            watches.append(self._try_when_silent(trial))
        await first_of(*watches)

    async def _count_silence(self, has_work: Callable[[], bool]) -> None:
        # The first look can come just after the work did, so one more than a timeout's worth is needed.
        while self._silent_s <= self._timeout_s + self._interval_s / 2:
            await asyncio.sleep(self._interval_s)
            if not has_work():
                self._silent_s = 0
                self._meter.forget()
                continue
            activity = self._meter.activity_in(self._interval_s)
            # Without counters, a full engine that computes may well be taking steps.
            trusts_computing = self._on_cpu or not self._has_counters
            self._silent_s = stall.while_serving(
                self._silent_s, self._interval_s, activity, self._limits, on_cpu=trusts_computing
            )

    async def _read_counters(self, has_work: Callable[[], bool]) -> None:
        before: list[str] = []
        while True:
            await asyncio.sleep(self._interval_s)
            if not has_work():
                continue
            metrics = await self._client.metrics()
            if not metrics:
                continue
            counters = stall.step_counters(metrics)
            self._has_counters = bool(counters)
            if counters != before:
                self._silent_s = 0
            before = counters

    async def _try_when_silent(self, trial: Trial) -> None:
        """The counters also stand still when the engine is done, and its jobs only wait for slow readers."""
        while True:
            await asyncio.sleep(self._interval_s)
            if self._silent_s >= self._timeout_s / 2 and await self._client.answers(*trial):
                self._silent_s = 0
