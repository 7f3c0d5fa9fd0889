"""The feature `evidence`: the first exception of any process at once, and a pulse that tells a hang from a long step.

Without it, the worker reads exceptions from the log, and watches vLLM's counters.
"""

import asyncio
import logging
import sys
import traceback
from typing import Any

from vllm_worker.engine import protocol
from vllm_worker.inside.features import Feature, Hook, StepAsideError, report_fatal

# EngineCore answers any call only between two steps. This one changes nothing.
_HARMLESS_CALL = Hook("vllm.v1.engine.async_llm:AsyncLLM", "is_sleeping")
_PULSE_INTERVAL_S = 0.2


class Evidence(Feature):
    hooks = (_HARMLESS_CALL,)

    def install(self) -> None:
        """EngineDeadError carries no cause; only a log record does. A record factory survives any logging config."""
        make_record = logging.getLogRecordFactory()

        def make_and_report(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make_record(*args, **kwargs)
            error = sys.exception()
            if error and _is_fatal(record, error):
                report_fatal(error)
            return record

        logging.setLogRecordFactory(make_and_report)

    async def on_ready(self, engine: Any, facts: protocol.Facts) -> protocol.Facts:
        try:
            await _HARMLESS_CALL.get()(engine)
        except Exception as error:  # with no pulse, every long job would be taken for a hang
            raise StepAsideError(f"{_HARMLESS_CALL.name} raises {type(error).__name__}") from error
        self._pulsing = asyncio.create_task(_pulse(engine))
        return facts


def _is_fatal(record: logging.LogRecord, error: BaseException) -> bool:
    if record.levelno < logging.ERROR or not str(record.msg).startswith(protocol.FATAL_MESSAGES):
        return False
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return "start" in str(record.msg) or protocol.SURVIVED_CALLS.isdisjoint(functions)


async def _pulse(engine: Any) -> None:
    while not engine.errored:
        await asyncio.sleep(_PULSE_INTERVAL_S)
        try:
            await _HARMLESS_CALL.get()(engine)
        except Exception:  # a call that failed proves nothing
            continue
        protocol.send(protocol.Pulse())


FEATURE = Evidence()
