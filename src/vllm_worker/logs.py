"""The worker's log: one line a record, on standard error, with secrets blanked."""

import logging
import os
import re
import traceback

log = logging.getLogger("vllm_worker")

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_SHORTEST_SECRET = 8  # blanking a shorter value would blank ordinary words


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, "***")
    return _HUB_TOKEN.sub("***", text)


_secrets: list[str] = []


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def configure() -> None:
    values = (value.strip(" \"'\r\n") for name, value in os.environ.items() if _SECRET_NAME.search(name))
    _secrets[:] = [value for value in values if len(value) >= _SHORTEST_SECRET]
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s worker: %(message)s", "%H:%M:%S"))
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


def log_bug(error: BaseException) -> None:
    """Logs where it happened but not its text, which can hold a prompt."""
    log.error("Unexpected %s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
