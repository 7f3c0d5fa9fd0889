"""From the evidence of a dead engine to the first cause."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_worker.engine.diagnosis import remedies, rules, wording
from vllm_worker.engine.diagnosis.fixes import unless_a_clash, with_the_settings_named
from vllm_worker.engine.diagnosis.pasted_log import by_rule
from vllm_worker.engine.diagnosis.remedies import CurrentSettings, Remedy
from vllm_worker.engine.diagnosis.suspects import Clues
from vllm_worker.engine.diagnosis.tracebacks import FatalException, Link
from vllm_worker.engine.diagnosis.wording import failure_of, is_only_a_death, quoting
from vllm_worker.failures import CODES, Cause, Code, Failure, Fault
from vllm_worker.logs import redact

# Only these come from torch, CUDA or the system. A ValueError and its like can hold a request's words.
_SYSTEM_ERRORS = {"RuntimeError", "MemoryError", "OSError"}
_NATIVE_LINE = re.compile(
    r"^(?: +what\(\): +(?:\[[^\]]*\] *)*(?:Process group watchdog thread terminated with exception: )?"
    r"|terminate called after throwing an instance of ')(?:\[[^\]]*\] *)*(.*)"
)
# The phases in which cards first talk to each other. torch.compile can trace a large model silently for a while.
_SILENCE_OF_CARDS_THAT_HANG_S = {"setup": 90, "compile": 180}


@dataclass(frozen=True)
class Evidence:
    was_ready: bool
    errors: list[FatalException] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    exit_codes: list[int] = field(default_factory=list)
    oom_killed: bool = False
    phase: str | None = None
    requests: Sequence[Any] | None = None  # in flight. Without them, nothing that a serving engine said is quoted


def diagnose_death(evidence: Evidence, now: CurrentSettings) -> Failure:
    found = _while_serving(evidence, now) if evidence.was_ready else _while_starting(evidence, now)
    if found is None or is_only_a_death(found):
        # SIGKILL alone proves nothing.
        found = failure_of(rules.HOST_OOM, now) if evidence.oom_killed else _plain_death(evidence, now)
    if not evidence.was_ready and evidence.phase and found.code == Code.ENGINE_DEAD:
        found = found.because(phase=evidence.phase)

    error = _first_error(evidence)
    if error is None:
        return found
    found = found.because(**_origin(error, found))
    link = error["chain"][0]
    found = quoting(unless_a_clash(found, _clues(error, evidence), now), link["types"][0], _quote(link, evidence))
    return with_the_settings_named(found, _clues(error, evidence), now)


def _clues(error: FatalException, evidence: Evidence) -> Clues:
    """Once an engine serves, a request can have written the message. It cannot have written the frames."""
    link = error["chain"][0]
    text = "" if evidence.was_ready else redact(link["message"])
    frames = [f"{file} {function}" for file, function in zip(error.get("files", ()), error["functions"], strict=False)]
    return Clues(link["types"][0], text, tuple(frames), None if evidence.was_ready else evidence.phase)


def _origin(error: FatalException, failure: Failure) -> dict[str, str]:
    """An error that only passed through a feature counts against it if no rule has another cause."""
    origin = {}
    if error.get("package"):
        origin["package"] = error["package"]
    was_raised_by_a_feature = error.get("package") == "vllm_worker"
    if error.get("features") and (was_raised_by_a_feature or is_only_a_death(failure)):
        origin["feature"] = error["features"][-1]
    return origin


def hung(silent_s: float, now: CurrentSettings, *, was_stopped: bool = False) -> Failure:
    failure = failure_of(rules.HUNG, now, {"stalled_s": f"{silent_s:g}"}).because(
        signal="SIGSTOP" if was_stopped else None
    )
    failure.message = f"The engine had work but took no step for {silent_s:g} s (ENGINE_STALL_TIMEOUT)."
    return failure


def stalled_start(silent_s: float, phase: str, now: CurrentSettings, *, ran_out_of_time: bool) -> Failure:
    """A start that is given up before its time is a fork that neither printed nor computed."""
    longer = Remedy("raise VLLM_STARTUP_TIMEOUT if this phase is merely slow", lambda _: ran_out_of_time)
    return Failure(
        Code.STARTUP_TIMEOUT,
        f"The engine's start made no progress for {silent_s:g} s, in the phase '{phase}'.",
        f"Retry. {remedies.advice((longer, remedies.NO_P2P, Remedy('choose another GPU type')), now)}",
        {"stalled_s": silent_s},
        cause=Cause(phase=phase, feature=None if ran_out_of_time else "fork"),
        cures=_cures_for_a_stall(phase, now),
    )


def start_timeout_s(timeout_s: float, phase: str, now: CurrentSettings) -> float:
    """RunPod gives a start 7 minutes. So a hang that has a cure is not waited out, unless the user says how long."""
    if "VLLM_STARTUP_TIMEOUT" in now.set_by_the_user or not _cures_for_a_stall(phase, now):
        return timeout_s
    return min(timeout_s, _SILENCE_OF_CARDS_THAT_HANG_S[phase])


def _cures_for_a_stall(phase: str, now: CurrentSettings) -> tuple[dict[str, str], ...]:
    return remedies.cures((remedies.NO_P2P,), now, {}) if phase in _SILENCE_OF_CARDS_THAT_HANG_S else ()


def _first_error(evidence: Evidence) -> FatalException | None:
    """Passes over vLLM's reports that the engine has died, which come later and say nothing."""
    for error in evidence.errors:
        if not _is_aftermath(error["chain"][0], evidence.was_ready):
            return error
    return None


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


def _while_starting(evidence: Evidence, now: CurrentSettings) -> Failure | None:
    """No request has reached the engine yet, so all of its words can be trusted."""
    recorded = [
        " ".join([*error["functions"], *(f"{link['types'][0]}: {link['message']}" for link in error["chain"])])
        for error in evidence.errors
    ]
    errors_only = "\n".join(line for line in evidence.output if not re.search(r"\b(INFO|WARNING|DEBUG)\b", line))
    found = (by_rule(text, now) for text in (*recorded, errors_only))
    return next((failure for failure in found if failure and not is_only_a_death(failure)), None)


def _while_serving(evidence: Evidence, now: CurrentSettings) -> Failure | None:
    """Requests can put any words into the log. Only an exception's type, and how its message begins, count here."""
    messages = []
    for link in evidence.errors[0]["chain"] if evidence.errors else ():
        if "OutOfMemoryError" in link["types"] and "RuntimeError" in link["types"]:
            return failure_of(rules.GPU_OOM, now, text=link["message"])
        if "MemoryError" in link["types"]:
            return failure_of(rules.HOST_OOM, now)
        if _SYSTEM_ERRORS.intersection(link["types"]):
            messages.append(link["message"])
    if -signal.SIGABRT in evidence.exit_codes or not messages:
        messages += [words for line in evidence.output for words in _NATIVE_LINE.findall(line)]
    for message in messages:
        for rule in rules.RULES:
            found = rule.pattern.match(message)
            if found and CODES[rule.code].fault is Fault.ENGINE:
                return failure_of(rule, now, found.groupdict(), message)
    return None


def _plain_death(evidence: Evidence, now: CurrentSettings) -> Failure:
    death = failure_of(rules.DEAD, now)
    if _first_error(evidence) or not evidence.exit_codes:
        return death
    signals = [_signal_name(-code) for code in evidence.exit_codes if code < 0]
    if signals:
        return replace(death, message=f"The engine died of {signals[0]}.").because(signal=signals[0])
    exit_code = evidence.exit_codes[0]
    return replace(death, message=f"The engine died with exit code {exit_code}.", details={"exit_code": exit_code})


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
