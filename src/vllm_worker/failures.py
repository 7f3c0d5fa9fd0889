"""The one failure type that callers see, and its codes."""

import errno
import json
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from vllm_worker.hiding import without_values


class Code(StrEnum):
    """Each equals its name in lower case, which is what callers see."""

    INVALID_REQUEST = auto()
    ROUTE_NOT_ALLOWED = auto()
    RESULT_TOO_LARGE = auto()
    INVALID_CONFIG = auto()
    MODEL_NOT_FOUND = auto()
    MODEL_GATED = auto()
    REVISION_NOT_FOUND = auto()
    UNSUPPORTED_MODEL = auto()
    QUANTIZATION_MISMATCH = auto()
    MODEL_DOES_NOT_FIT = auto()
    CONTEXT_DOES_NOT_FIT = auto()
    DISK_FULL = auto()
    GPU_OUT_OF_MEMORY = auto()
    HOST_OUT_OF_MEMORY = auto()
    GPU_FAULT = auto()
    ENGINE_DEAD = auto()
    ENGINE_HUNG = auto()
    GPU_UNAVAILABLE = auto()
    DOWNLOAD_FAILED = auto()
    STARTUP_TIMEOUT = auto()
    REQUEST_TIMEOUT = auto()
    WORKER_STOPPING = auto()
    WORKER_BUSY = auto()
    INTERNAL_ERROR = auto()


class Fault(Enum):
    REQUEST = "request"
    DEPLOYMENT = "deployment"
    ENGINE = "engine"
    HOST = "host"


class Kind(NamedTuple):
    fault: Fault
    status: int


CODES: dict[str, Kind] = {
    Code.INVALID_REQUEST: Kind(Fault.REQUEST, 400),
    Code.ROUTE_NOT_ALLOWED: Kind(Fault.REQUEST, 404),
    Code.RESULT_TOO_LARGE: Kind(Fault.REQUEST, 413),
    Code.INVALID_CONFIG: Kind(Fault.DEPLOYMENT, 500),
    Code.MODEL_NOT_FOUND: Kind(Fault.DEPLOYMENT, 500),
    Code.MODEL_GATED: Kind(Fault.DEPLOYMENT, 500),
    Code.REVISION_NOT_FOUND: Kind(Fault.DEPLOYMENT, 500),
    Code.UNSUPPORTED_MODEL: Kind(Fault.DEPLOYMENT, 500),
    Code.QUANTIZATION_MISMATCH: Kind(Fault.DEPLOYMENT, 500),
    Code.MODEL_DOES_NOT_FIT: Kind(Fault.DEPLOYMENT, 500),
    Code.CONTEXT_DOES_NOT_FIT: Kind(Fault.DEPLOYMENT, 500),
    Code.DISK_FULL: Kind(Fault.DEPLOYMENT, 500),
    Code.GPU_OUT_OF_MEMORY: Kind(Fault.ENGINE, 503),
    Code.HOST_OUT_OF_MEMORY: Kind(Fault.ENGINE, 503),
    Code.GPU_FAULT: Kind(Fault.ENGINE, 503),
    Code.ENGINE_DEAD: Kind(Fault.ENGINE, 503),
    Code.ENGINE_HUNG: Kind(Fault.ENGINE, 503),
    Code.GPU_UNAVAILABLE: Kind(Fault.HOST, 503),
    Code.DOWNLOAD_FAILED: Kind(Fault.HOST, 503),
    Code.STARTUP_TIMEOUT: Kind(Fault.HOST, 503),
    Code.REQUEST_TIMEOUT: Kind(Fault.HOST, 504),
    Code.WORKER_STOPPING: Kind(Fault.HOST, 503),
    Code.WORKER_BUSY: Kind(Fault.HOST, 429),
    Code.INTERNAL_ERROR: Kind(Fault.HOST, 500),
}


@dataclass(frozen=True, kw_only=True)
class Cause:
    """What the worker knows of why something failed. Its decisions rest on this, and never on a message."""

    phase: str | None = None
    signal: str | None = None
    exception: str | None = None  # the type of the first one
    exception_text: str | None = None
    hardware: bool = False  # such as an ECC error, which no request and no setting causes
    feature: str | None = None  # the evidence points to this feature
    package: str | None = None  # whose code raised the exception
    missing_setting: str | None = None  # every request of this kind fails without it
    healed: bool = False  # a log shows that the worker has served since

    # Callers are not shown these.
    options: frozenset[str] = frozenset()  # of vLLM's, which the error names or whose code raised it
    ways_out: tuple[str, ...] = ()
    is_explained: bool = False  # a rule knows it
    is_in_vllms_words: bool = False  # that rule only repeats vLLM's refusal of the settings
    is_of_the_system: bool = False  # an error of the operating system, of CUDA or of a cache
    is_about_size: bool = False  # the model is too large for the GPUs
    is_about_length: bool = False  # a request is too long for the context
    is_about_the_model: bool = False  # with no rule, the evidence points to the model rather than to a setting
    has_wrong_graphs: bool = False  # an engine answers otherwise with its CUDA graphs than without
    is_a_clash: bool = False  # the installed packages are incomplete, or do not match

    def as_details(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SHOWN_OF_A_CAUSE if getattr(self, name)}


_SHOWN_OF_A_CAUSE = (
    *("phase", "signal", "exception", "exception_text", "hardware", "feature", "package", "missing_setting", "healed"),
)


@dataclass(eq=False)
class Failure(Exception):
    code: Code
    message: str
    fix: str
    details: dict[str, Any] = field(default_factory=dict)  # only for callers
    param: str | None = None
    http_status: int | None = None  # in place of the code's own
    recurs: bool = False  # a passing fault that has proved to be a lasting one
    remedy: str | None = None  # the fix without the advice to retry
    may_pass_elsewhere: bool = False  # a fault of the deployment on this card, but not on all that it can get
    cures: tuple[dict[str, str], ...] = ()  # variables that the worker may set by itself, the likeliest to help first
    cause: Cause = Cause()

    def __post_init__(self) -> None:
        self.details = self.details | self.cause.as_details()

    def because(self, **facts: Any) -> "Failure":
        """Returns it with more that is known of its cause."""
        return replace(self, cause=replace(self.cause, **facts))

    @property
    def loggable_reason(self) -> str:
        return self.reason_without(None)

    def reason_without(self, request: Any) -> str:
        """A refusal may quote the request."""
        return (without_values(self.message, request) if self.fault is Fault.REQUEST else self.message)[:300]

    def as_lasting(self) -> "Failure":
        return replace(self, fix=self.remedy or self.fix, recurs=True)

    @property
    def fault(self) -> Fault:
        return CODES[self.code].fault

    @property
    def retryable(self) -> bool:
        """May this same job succeed if it is sent again unchanged?"""
        return self.may_pass_elsewhere or (self.fault in (Fault.ENGINE, Fault.HOST) and not self.recurs)

    @property
    def status(self) -> int:
        if self.http_status:
            return self.http_status
        return 503 if self.may_pass_elsewhere else CODES[self.code].status

    def to_dict(self) -> dict[str, Any]:
        return {
            "code": str(self.code),
            "retryable": self.retryable,
            "status": self.status,
            "type": "invalid_request_error" if self.fault is Fault.REQUEST else "server_error",
            "message": self.message,
            "fix": self.fix,
            "details": self.details,
        } | ({"param": self.param} if self.param else {})

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def to_text(self) -> str:
        return f"{self.code}: {self.message}\nFix: {self.fix}"

    def __str__(self) -> str:
        return self.to_text().replace("\n", " ")


def invalid_request(message: str, fix: str, param: str | None = None) -> Failure:
    return Failure(Code.INVALID_REQUEST, message, fix, param=param)


class Problem(NamedTuple):
    variable: str
    message: str
    fix: str


def invalid_config(problems: list[Problem]) -> Failure:
    """Joins all bad settings into one failure, so that one edit of the form mends them."""
    return Failure(
        Code.INVALID_CONFIG,
        " ".join(problem.message for problem in problems),
        " ".join(problem.fix for problem in problems),
        {"problems": [problem._asdict() for problem in problems]},
    )


def since_0_5(fix: str) -> str:
    """Marks the fix for a refusal of what earlier versions took."""
    return f"{fix} This is new in version 0.5: see CHANGELOG.md."


def of_a_full_disk(error: BaseException) -> Failure | None:
    if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
        return None
    return Failure(Code.DISK_FULL, "The worker's disk is full.", "Enlarge the container disk, or free the volume.")


def unexpected(error: BaseException) -> Failure:
    """Stands for a bug of ours. Only the type is passed on, as an exception's text can hold a prompt."""
    return Failure(
        Code.INTERNAL_ERROR,
        f"The worker hit an unexpected {type(error).__name__}.",
        "Retry. If it happens again, report it with the worker's log.",
    )


def quoted(text: object, limit: int = 80) -> str:
    """Makes a user's value fit for a message: on one line, escaped, and short."""
    shown = str(text)
    return repr(shown[:limit] + ("..." if len(shown) > limit else ""))
