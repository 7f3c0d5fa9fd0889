"""The feature `evidence`: the first exception of any process is reported at once.

Without it, the worker reads exceptions from the log.
"""

import logging
import sys
import traceback
from typing import Any

from vllm_worker.engine import protocol
from vllm_worker.inside.features import Feature, report_fatal


class EvidenceFeature(Feature):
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


def _is_fatal(record: logging.LogRecord, error: BaseException) -> bool:
    if record.levelno < logging.ERROR or not str(record.msg).startswith(protocol.FATAL_MESSAGES):
        return False
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return "start" in str(record.msg) or protocol.SURVIVED_CALLS.isdisjoint(functions)


FEATURE = EvidenceFeature()
