"""The fix for an error, from the settings that it touches and the place that raised it. Pure decisions."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_worker.config.images import NEWER_IMAGE
from vllm_worker.engine.diagnosis import places, rules, suspects
from vllm_worker.engine.diagnosis.remedies import CurrentSettings
from vllm_worker.engine.diagnosis.suspects import Clues
from vllm_worker.engine.diagnosis.wording import failure_of, is_only_a_death
from vllm_worker.failures import Code, Failure

_MAX_LISTED = 8
_MAX_SPOKEN_OF = 3
# For these, a rule knows the kind of error and not what led to it.
_KINDS_WITH_MANY_CAUSES = (
    Code.UNSUPPORTED_MODEL,
    Code.MODEL_NOT_FOUND,
    Code.QUANTIZATION_MISMATCH,
    Code.GPU_FAULT,
    Code.ENGINE_HUNG,
)
_CAN_FAIL_AN_IMPORT = (Code.HOST_OUT_OF_MEMORY, Code.DISK_FULL)
_NETWORK_EXCEPTIONS = ("Connection", "HTTP", "SSL", "Proxy", "Timeout", "URLError", "gaierror")
_REPORT = "report it with the log, from its first error on"


def unless_a_clash(by_rule: Failure, clues: Clues, now: CurrentSettings) -> Failure:
    """After an import has failed, vLLM finds no device or no architecture. What a rule makes of that is aftermath."""
    if by_rule.code in _CAN_FAIL_AN_IMPORT or not places.is_a_failed_import(clues):
        return by_rule
    cause = by_rule.cause
    return failure_of(rules.DEAD, now).because(phase=cause.phase, feature=cause.feature, package=cause.package)


def with_the_settings_named(failure: Failure, clues: Clues, now: CurrentSettings) -> Failure:
    """Takes what the rules have made of an exception."""
    clues = replace(clues, text=clues.text.partition(" [type=")[0])  # from there on, pydantic repeats all settings
    failure = failure.because(options=failure.cause.options | suspects.options_shown(clues))
    touched = suspects.touched(clues, now.given, may_be_more=not now.is_complete)
    if is_only_a_death(failure):
        return _for_an_unknown_error(failure, clues, touched, now)
    if failure.cause.is_in_vllms_words:
        steps = _about_settings(clues, touched)
        return _with_steps(failure, touched, steps) if steps else failure
    if failure.code not in _KINDS_WITH_MANY_CAUSES or not touched:
        return failure

    rules_own = (failure.remedy or failure.fix).rstrip(".")
    steps = [_take_away(touched), rules_own[0].lower() + rules_own[1:]]
    if all(map(suspects.is_common, touched)):  # a rule's own remedy is likelier than one of those
        steps.reverse()
    return _with_steps(failure, touched, steps)


def as_lasting_exception(failure: Failure) -> Failure:
    """Judges an exception that ends every start and that no rule knows."""
    cause = failure.cause
    quote = f"{cause.exception}: {cause.exception_text or ''}".rstrip(": ")
    remedy = failure.remedy or failure.fix

    def judged(code: Code, message: str, fix: str = remedy) -> Failure:
        return Failure(code, f"{message}: {quote}.", fix, failure.details, cause=cause)

    if cause.is_a_clash:
        return judged(Code.INVALID_CONFIG, "The installed packages clash, or one is missing")
    if any(mark in (cause.exception or "") for mark in _NETWORK_EXCEPTIONS):
        fix = "Retry later. A network volume or a baked image lets workers start without the network."
        return judged(Code.DOWNLOAD_FAILED, "A download failed while vLLM started", fix)
    if cause.is_of_the_system:  # two starts on one host say nothing about the others
        return replace(failure, fix=f"Retry on another worker. If it recurs, {remedy[0].lower()}{remedy[1:]}")
    if cause.is_about_the_model:
        return judged(Code.UNSUPPORTED_MODEL, "vLLM cannot load this model")
    return judged(Code.INVALID_CONFIG, "vLLM does not start")


def _for_an_unknown_error(failure: Failure, clues: Clues, touched: list[str], now: CurrentSettings) -> Failure:
    installation = places.of_the_installation(clues)
    if installation:
        return _with_steps(failure.because(is_a_clash=True), [], [installation])

    shows_the_files = places.shows_the_models_files(clues)
    if shows_the_files:
        touched = touched or [name for name in suspects.BUILD_ANOTHER_MODEL if name in now.given]
    about_settings = _about_settings(clues, touched)
    steps = [*about_settings, *places.ways_around(clues, now)]
    if "[Errno " in clues.text:
        steps.append("check the file, folder or address that the error names")
    elif shows_the_files:
        steps.append("set MODEL_NAME to another checkpoint of the model")
    elif places.shows_the_models_code(clues):
        steps.append(f"use {NEWER_IMAGE}, as the code for this model has raised it")
    if not (about_settings or shows_the_files):
        steps += _what_was_set(now)

    shows_the_model = shows_the_files or places.shows_the_models_code(clues) or places.may_be_the_models(clues)
    failure = failure.because(is_about_the_model=shows_the_model and not about_settings)
    return _with_steps(failure, touched, steps or [_REPORT])


def _about_settings(clues: Clues, touched: Sequence[str]) -> list[str]:
    steps = [_take_away(touched)] if touched else []
    spoken_of = [name for name in suspects.named_in(clues.text) if name not in touched][:_MAX_SPOKEN_OF]
    if spoken_of:
        steps.append(f"look at {' or '.join(spoken_of)}, which the message names")
    return steps


def _take_away(names: Sequence[str]) -> str:
    return f"correct or unset {' or '.join(names)}, which this error concerns"


def _what_was_set(now: CurrentSettings) -> list[str]:
    names = suspects.by_risk(now.given)[:_MAX_LISTED]
    if len(names) < 2:
        return [f"try it without {name}, the only setting that bears on the engine" for name in names]
    return [f"take your settings away one at a time, {names[0]} first and then {', '.join(names[1:])}"]


def _with_steps(failure: Failure, touched: Sequence[str], steps: Sequence[str]) -> Failure:
    first, *others = steps
    rest = "".join(f" Otherwise, {step}." if place == 0 else f" Or {step}." for place, step in enumerate(others))
    remedy = f"{first[0].upper()}{first[1:]}.{rest}"
    fix = f"Retry. If it recurs, {first}.{rest}" if failure.retryable else remedy
    details = failure.details | ({"settings": list(touched)} if touched else {})
    return replace(failure, fix=fix, remedy=remedy, details=details)
