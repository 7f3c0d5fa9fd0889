"""From a rule that has matched, or an exception that no rule knows, to a failure that any caller may read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson

from vllm_worker.engine.diagnosis import remedies, rules
from vllm_worker.engine.diagnosis.remedies import CurrentSettings
from vllm_worker.engine.diagnosis.rules import Rule
from vllm_worker.failures import CODES, Code, Failure, Fault
from vllm_worker.logs import redact
from vllm_worker.units import GIB

_SIZE = r"([\d.]{1,12}) (bytes|KiB|MiB|GiB)"
_MIB_PER_UNIT = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}
_OOM_FIGURES = (
    ("requested_mib", re.compile(rf"Tried to allocate {_SIZE}"), 1),
    ("free_mib", re.compile(rf"{_SIZE} (?:is )?free"), 1),
    ("total_gib", re.compile(rf"total capaci?ty of {_SIZE}"), 2**10),
    ("total_gib", re.compile(rf"{_SIZE} total capacity"), 2**10),
)
_SYSTEM_ERROR = re.compile(
    r"\[Errno |^(Permission|BrokenPipe|BlockingIO|ChildProcess|Interrupted|EOF|ZMQ|Dist\w+|Accelerator)Error"
    r"|^(Runtime|Assertion)Error.*\b(CUDA|NCCL|Gloo|cuBLAS|cuDNN|NVML|start new thread|os error)\b"
    r"|torch_compile_cache|inductor_cache|/\.?triton/",
    re.IGNORECASE,
)


def failure_of(
    rule: Rule, now: CurrentSettings, groups: Mapping[str, str | None] | None = None, text: str = ""
) -> Failure:
    details: dict[str, Any] = {name: _as_number(redact(value)) for name, value in (groups or {}).items() if value}
    if rule.code == Code.GPU_OUT_OF_MEMORY:
        details |= _oom_figures(text)
    words = _Words(
        details,
        how="",
        figures=_oom_words(details),
        lower_share=max(0.05, round(now.share - 0.04, 2)),
        fewer_seqs=max(1, now.options.get("max_num_seqs", 128) // 2),
        fewer_gpus=max(2, now.options.get("tensor_parallel_size", 4) // 2),
        free_share=_free_share(details),
        workspace_bytes=max(GIB, 2 * details.get("wanted_bytes", 0)),  # it holds more than that one buffer
        variable=str(details.get("flag")).upper().replace("-", "_"),
    )
    remedy = remedies.filled_in(remedies.advice(rule.remedies, now) if rule.remedies else rule.fix, words)
    may_pass = CODES[rule.code].fault is Fault.ENGINE and rule.remedies and rule is not rules.WEIGHTS_OOM
    fix = f"Retry. If it recurs, {remedy[0].lower()}{remedy[1:]}" if may_pass else remedy
    return Failure(
        rule.code,
        rule.message.format_map(words),
        fix,
        details,
        remedy=remedy,
        may_pass_elsewhere=rule is rules.NO_FUSED_WORKSPACE,  # the cards of another host may be linked
        cures=remedies.cures(rule.remedies, now, words),
        cause=rule.cause,
    )


def _free_share(details: Mapping[str, Any]) -> float:
    try:
        return float(max(0.01, round(details["free_gib"] / details["total_gib"] - 0.02, 2)))
    except (KeyError, TypeError, ZeroDivisionError):
        return 0.5


def is_only_a_death(failure: Failure) -> bool:
    return failure.code == Code.ENGINE_DEAD and not failure.cause.is_explained


def quoting(failure: Failure, exception: str, text: str) -> Failure:
    """Adds the first exception to the failure. A rule that repeats vLLM's own words has it already."""
    quote = f"{exception}: {text}".rstrip(": ")
    failure = failure.because(
        exception=exception, exception_text=text, is_of_the_system=bool(_SYSTEM_ERROR.search(quote))
    )
    if is_only_a_death(failure):
        return replace(failure, message=rules.DEAD.message.format(how=f" of {quote}"))
    if failure.cause.is_in_vllms_words:
        return failure
    return replace(failure, message=f"{failure.message} ({quote})")


class _Words(dict[str, Any]):
    def __missing__(self, key: str) -> str:
        return "unknown"


def _as_number(text: str) -> int | float | str:
    if re.fullmatch(r"\d{1,18}(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return text


def _oom_figures(text: str) -> dict[str, float]:
    figures = {}
    for name, pattern, mib_per_unit in _OOM_FIGURES:
        size = pattern.search(text)
        if size is None:
            continue
        number = _as_number(size[1])
        if not isinstance(number, str):
            figures[name] = round(number * _MIB_PER_UNIT[size[2]] / mib_per_unit, 2)
    return figures


def _oom_words(details: Mapping[str, Any]) -> str:
    if not {"requested_mib", "free_mib", "total_gib"} <= details.keys():
        return ""
    words = ": it asked for {requested_mib:.0f} MiB with {free_mib:.0f} MiB of {total_gib:g} GiB free"
    return words.format_map(details)


_MOST_CHARACTERS = 300
_WORD = re.compile(r"\w+")
_QUOTED = re.compile(r"""(?<!\w)(['"`]).*?(\1(?!\w)|$)""")
_NUMBER_WITHOUT_A_UNIT = re.compile(r"(?<![\w.])\d+(?!\w|\.\d| [KMG]iB| bytes)")
_GAP = "…"
_IN_ANY_TEXT = frozenset(("a", "and", "for", "in", "is", "not", "of", "on", "the", "to"))


def one_line(message: str) -> str:
    return " ".join(redact(message).split())[:_MOST_CHARACTERS].rstrip(".")


def without_requests(message: str, literals: str, requests: Sequence[Any]) -> str:
    """What is in quotes, or in any of the requests, is left out, unless the code that raised it has those words.

    So are whole numbers. They may be token ids, which spell a prompt or a reply and stand in no request.
    """
    own_words = set(_WORD.findall(literals)) | _IN_ANY_TEXT
    text = _QUOTED.sub(lambda found: found[0] if found[0] in literals else _GAP, one_line(message))
    text = _NUMBER_WITHOUT_A_UNIT.sub(lambda found: found[0] if found[0] in own_words else _GAP, text)
    sent = [orjson.dumps(request, default=str).lower() for request in requests]

    def shown(word: re.Match[str]) -> str:
        is_theirs = word[0] not in own_words and any(_occurs(word[0], body) for body in sent)
        return _GAP if is_theirs else word[0]

    return re.sub(rf"{_GAP}(\W*{_GAP})+", _GAP, _WORD.sub(shown, text))


def _occurs(word: str, body: bytes) -> bool:
    """A short word counts only by itself, as it is a part of many others."""
    needle = word.encode().lower()
    if len(word) > 3 or not word.isascii():
        return needle in body
    return needle in body and bool(re.search(rb"(\b|\\n)%s\b" % needle, body))
