"""From evidence, or from a log, to a failure."""

from vllm_worker.engine.diagnosis.pasted_log import diagnose_log

__all__ = ["diagnose_log"]
