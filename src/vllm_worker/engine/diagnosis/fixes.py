"""The fix for an error, from the settings that it touches and the place that raised it. Pure decisions."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vllm_worker.config.images import NEWER_IMAGE
from vllm_worker.engine.diagnosis import places, suspects
from vllm_worker.engine.diagnosis.remedies import CurrentSettings
from vllm_worker.engine.diagnosis.suspects import Clues
from vllm_worker.engine.diagnosis.wording import is_only_a_death
from vllm_worker.failures import Code, Failure

_MAX_LISTED = 8
# For these, a rule knows the kind of error and not what led to it.
_KINDS_WITH_MANY_CAUSES = (
    Code.UNSUPPORTED_MODEL,
    Code.MODEL_NOT_FOUND,
    Code.QUANTIZATION_MISMATCH,
    Code.GPU_FAULT,
    Code.ENGINE_HUNG,
)
_NETWORK_EXCEPTIONS = ("Connection", "HTTP", "SSL", "Proxy", "Timeout", "URLError", "gaierror")
_SYSTEM_ERROR = re.compile(
    r"\[Errno |^(Permission|BrokenPipe|BlockingIO|ChildProcess|Interrupted|EOF|ZMQ|Dist\w+|Accelerator)Error"
    r"|^(Runtime|Assertion)Error.*\b(CUDA|NCCL|Gloo|cuBLAS|cuDNN|NVML|start new thread|os error)\b"
    r"|torch_compile_cache|inductor_cache|/\.?triton/",
    re.IGNORECASE,
)


def with_the_settings_named(failure: Failure, clues: Clues, now: CurrentSettings) -> Failure:
    """Takes what the rules have made of an exception."""
    clues = replace(clues, text=clues.text.partition(" [type=")[0])  # from there on, pydantic repeats all settings
    touched = suspects.touched(clues, now.given, may_be_more=not now.is_complete)
    if is_only_a_death(failure):
        is_about_the_model = not touched and not places.of_the_installation(clues) and _shows_the_model(clues)
        failure = replace(failure, is_about_the_model=is_about_the_model)
        return _with_steps(failure, touched, _steps(clues, touched, now))
    if "reason" in failure.details and "flag" not in failure.details:  # vLLM has refused the settings in its own words
        steps = _about_settings(clues, touched) or [*_what_was_set(now), f"use {NEWER_IMAGE}"]
        return _with_steps(failure, touched, steps)

    unnamed = [name for name in touched if name not in failure.fix]
    if failure.code not in _KINDS_WITH_MANY_CAUSES or not unnamed:
        return failure
    rules_own = (failure.remedy or failure.fix).rstrip(".")
    steps = [_take_away(unnamed), rules_own[0].lower() + rules_own[1:]]
    if all(map(suspects.is_common, unnamed)):  # a rule's own remedy is likelier than one of those
        steps.reverse()
    return _with_steps(failure, touched, steps)


def as_lasting_exception(failure: Failure) -> Failure:
    """Judges an exception that ends every start and that no rule knows."""
    exception = failure.cause.exception or ""
    text = failure.cause.exception_text or ""
    quote = f"{exception}: {text}".rstrip(": ")
    if any(mark in exception for mark in _NETWORK_EXCEPTIONS):
        fix = "Retry later. A network volume or a baked image lets workers start without the network."
        return Failure(Code.DOWNLOAD_FAILED, f"A download failed while vLLM started: {quote}.", fix, failure.details)
    if is_of_the_system(exception, text):  # two starts on one host say nothing about the others
        return replace(failure, fix=failure.fix.replace("Retry.", "Retry on another worker.", 1))

    fix = failure.remedy or failure.fix
    if failure.is_about_the_model:
        return Failure(Code.UNSUPPORTED_MODEL, f"vLLM cannot load this model: {quote}.", fix, failure.details)
    return Failure(Code.INVALID_CONFIG, f"vLLM does not start with these settings: {quote}.", fix, failure.details)


def is_of_the_system(exception: str, text: str) -> bool:
    """Says whether it is an error of the operating system, of CUDA or of a cache, which another host may not have."""
    return bool(_SYSTEM_ERROR.search(f"{exception}: {text}"))


def _shows_the_model(clues: Clues) -> bool:
    is_about_a_flag = suspects.named_in(clues.text)
    return not is_about_a_flag and (places.shows_the_models_files(clues) or places.shows_the_models_code(clues))


def _steps(clues: Clues, touched: Sequence[str], now: CurrentSettings) -> list[str]:
    """Returns what to try, the likeliest to help first."""
    installation = places.of_the_installation(clues)
    if installation:
        return [installation, _take_away(touched)] if touched else [installation]

    steps = [*_about_settings(clues, touched), *places.ways_around(clues, now)]
    if "[Errno " in clues.text:  # the operating system would refuse another vLLM too
        return [*steps, "check the file, folder or address that the error names", *_what_was_set(now)]

    newer_vllm = [f"use {NEWER_IMAGE}"]
    if places.shows_the_models_files(clues):
        newer_vllm.append("set MODEL_NAME to another checkpoint of the model")
    if touched:
        return steps + newer_vllm
    has_a_rare_setting = not all(map(suspects.is_common, now.given))
    if has_a_rare_setting:
        return steps + _what_was_set(now) + newer_vllm
    return steps + newer_vllm + _what_was_set(now)


def _about_settings(clues: Clues, touched: Sequence[str]) -> list[str]:
    steps = [_take_away(touched)] if touched else []
    spoken_of = [name for name in suspects.named_in(clues.text) if name not in touched]
    if spoken_of:
        steps.append(f"set {' or '.join(spoken_of)} as the message says")
    return steps


def _take_away(names: Sequence[str]) -> str:
    return f"correct or unset {' or '.join(names)}, which this error concerns"


def _what_was_set(now: CurrentSettings) -> list[str]:
    names = suspects.by_risk(now.given)[:_MAX_LISTED]
    if len(names) < 2:
        return [f"unset {name}, the only setting that bears on the engine" for name in names]
    return [f"take your settings away one at a time, {names[0]} first and then {', '.join(names[1:])}"]


def _with_steps(failure: Failure, touched: Sequence[str], steps: Sequence[str]) -> Failure:
    first, *others = steps
    rest = "".join(f" Otherwise, {step}." if place == 0 else f" Or {step}." for place, step in enumerate(others))
    remedy = f"{first[0].upper()}{first[1:]}.{rest}"
    fix = f"Retry. If it recurs, {first}.{rest}" if failure.fix.startswith("Retry") else remedy
    details = failure.details | ({"settings": list(touched)} if touched else {})
    return replace(failure, fix=fix, remedy=remedy, details=details)
