"""From the evidence of a dead engine to the first cause."""

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, TypedDict

from vllm_worker.diagnosis import remedies, rules, wording
from vllm_worker.diagnosis.pasted_log import by_rule
from vllm_worker.diagnosis.remedies import Options, Remedy
from vllm_worker.diagnosis.wording import failure_of, quoting
from vllm_worker.failures import CODES, Failure, Fault

# Only these come from torch, CUDA or the system. A ValueError and its like can hold a request's words.
_SYSTEM_ERRORS = {"RuntimeError", "MemoryError", "OSError"}
_NATIVE_LINE = re.compile(
    r"^(?: +what\(\): +(?:\[[^\]]*\] *)*(?:Process group watchdog thread terminated with exception: )?"
    r"|terminate called after throwing an instance of ')(?:\[[^\]]*\] *)*(.*)"
)


class Link(TypedDict):
    types: list[str]  # its class, and then its bases
    message: str
    literals: NotRequired[str]


class Raised(TypedDict):
    """A fatal exception, as child/evidence.py wrote it."""

    chain: list[Link]  # it, and then its causes
    functions: list[str]


@dataclass(frozen=True)
class Evidence:
    was_ready: bool
    errors: list[Raised] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    exit_codes: list[int] = field(default_factory=list)
    oom_killed: bool = False
    phase: str | None = None
    requests: Sequence[Any] | None = None  # in flight. Without them, nothing that a serving engine said is quoted


def diagnose_death(evidence: Evidence, options: Options) -> Failure:
    found = (_while_serving if evidence.was_ready else _while_starting)(evidence, options)
    if found is None or found.code == "engine_dead":
        # SIGKILL alone proves nothing.
        found = failure_of(rules.HOST_OOM, options) if evidence.oom_killed else _plain_death(evidence, options)
    if not evidence.was_ready and evidence.phase and found.code == "engine_dead":
        found = replace(found, details=found.details | {"phase": evidence.phase})
    first = _first_exception(evidence)
    return quoting(found, first["types"][0], _quote(first, evidence)) if first else found


def hung(silent_s: float, options: Options, *, was_stopped: bool = False) -> Failure:
    details = {"stalled_s": f"{silent_s:g}", "signal": "SIGSTOP" if was_stopped else None}
    failure = failure_of(rules.HUNG, options, details)
    failure.message = f"The engine had work but took no step for {silent_s:g} s (ENGINE_STALL_TIMEOUT)."
    return failure


def fix_for_a_stalled_start(options: Options, ran_out_of_time: bool) -> str:
    longer = Remedy("raise VLLM_STARTUP_TIMEOUT if this phase is merely slow", lambda _: ran_out_of_time)
    return f"Retry. {remedies.advice((longer, remedies.NO_P2P, Remedy('choose another GPU type')), options)}"


def _first_exception(evidence: Evidence) -> Link | None:
    """Not vLLM's reports that the engine has died, which come later and say nothing."""
    links = (error["chain"][0] for error in evidence.errors)
    return next((link for link in links if not _is_aftermath(link, evidence.was_ready)), None)


def _is_aftermath(link: Link, was_ready: bool) -> bool:
    is_trusted = not was_ready or link["types"][0] == "RuntimeError"
    match = rules.DEAD.pattern.match if was_ready else rules.DEAD.pattern.search
    return link["types"][0] == "EngineDeadError" or bool(is_trusted and match(link["message"]))


def _quote(link: Link, evidence: Evidence) -> str:
    if not evidence.was_ready:
        return wording.one_line(link["message"])
    if evidence.requests is None:
        return ""
    return wording.without_requests(link["message"], link.get("literals", ""), evidence.requests)


def _while_starting(evidence: Evidence, options: Options) -> Failure | None:
    """No request has reached the engine yet, so all of its words can be trusted."""
    recorded = [
        " ".join([*error["functions"], *(f"{link['types'][0]}: {link['message']}" for link in error["chain"])])
        for error in evidence.errors
    ]
    errors_only = "\n".join(line for line in evidence.output if not re.search(r"\b(INFO|WARNING|DEBUG)\b", line))
    found = (by_rule(text, options) for text in (*recorded, errors_only))
    return next((failure for failure in found if failure and failure.code != "engine_dead"), None)


def _while_serving(evidence: Evidence, options: Options) -> Failure | None:
    """Requests can put any words into the log. Only an exception's type, and how its message begins, count here."""
    messages = []
    for link in evidence.errors[0]["chain"] if evidence.errors else ():
        if "OutOfMemoryError" in link["types"] and "RuntimeError" in link["types"]:
            return failure_of(rules.GPU_OOM, options, text=link["message"])
        if "MemoryError" in link["types"]:
            return failure_of(rules.HOST_OOM, options)
        if _SYSTEM_ERRORS.intersection(link["types"]):
            messages.append(link["message"])
    if -signal.SIGABRT in evidence.exit_codes or not messages:
        messages += [native[1] for line in evidence.output if (native := _NATIVE_LINE.match(line))]
    return _match_beginnings(messages, options)


def _match_beginnings(messages: Iterable[str], options: Options) -> Failure | None:
    engine_rules = [rule for rule in rules.RULES if CODES[rule.code].fault is Fault.ENGINE]
    matches = ((rule, message) for message in messages for rule in engine_rules if rule.pattern.match(message))
    return next((failure_of(rule, options, text=message) for rule, message in matches), None)


def _plain_death(evidence: Evidence, options: Options) -> Failure:
    signals = [_signal_name(-code) for code in evidence.exit_codes if code < 0]
    details: dict[str, Any]
    if _first_exception(evidence):
        how, details = "", {}
    elif signals:
        how, details = f" of {signals[0]}", {"signal": signals[0]}
    elif evidence.exit_codes:
        how, details = f" with exit code {evidence.exit_codes[0]}", {"exit_code": evidence.exit_codes[0]}
    else:
        how, details = "", {}
    return replace(failure_of(rules.DEAD, options), message=rules.DEAD.message.format(how=how), details=details)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
