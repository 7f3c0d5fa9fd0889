"""From a log, of this worker or of any vLLM, to the first cause."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_worker.engine.diagnosis import rules, tracebacks
from vllm_worker.engine.diagnosis.fixes import as_lasting_exception, unless_a_clash, with_the_settings_named
from vllm_worker.engine.diagnosis.logged_settings import settings_in
from vllm_worker.engine.diagnosis.remedies import CurrentSettings, Options
from vllm_worker.engine.diagnosis.suspects import Clues
from vllm_worker.engine.diagnosis.wording import failure_of, one_line, quoting
from vllm_worker.failures import CODES, Code, Failure, Fault, invalid_request
from vllm_worker.logs import redact

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LOG_PREFIX = re.compile(
    r"^.{0,200}?(ERROR|WARNING|INFO|DEBUG|CRITICAL) (\d\d-\d\d [\d:.]+ )?\[?[\w/.]+:\d+\] ?"
    r"|^.{0,80}?\(\w+ pid=\d+[^)]*\) ?"
)
# What Docker, Compose, journald and RunPod put before each line.
_COLLECTORS_PREFIX = re.compile(
    r"^(?:[\w.-]{1,60} +\| ?)?(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]+(?:Z|[+-][\d:]+)?\]? (?:std(?:out|err) [FP] )?)?"
    r"(?:\w{3} +\d+ [\d:]+ \S+ \S+\[\d+\]: )?",
    re.MULTILINE,
)
_IS_CHATTER = re.compile(r"(?<!NCCL )(?<![_=])(?:INFO|DEBUG)[ :](?!.*No available shared memory broadcast)")
_IS_WARNING = re.compile(r"WARNING \d\d-\d\d|\w+Warning: ")
# Lines in which vLLM or the SDK print a request or a reply.
_QUOTES_A_REQUEST = re.compile(
    r"(Received|Added) request|Request \S+ details|Generated response|Dumping (input|scheduler)|SamplingParams\("
    r"|(Stream|Handler|Generator) output:|\bprompt(_text)?[\"']?[:=] ?[\"']|[\"'](content|input)[\"']: ?[\"']"
)
_NAMES_THE_MODEL = re.compile(
    r"""(?:\b(?:model|model_tag|served_model_name|tokenizer)['"]?[=:] ?\[?|MODEL_NAME=)['"]([^'"\n]{8,200})['"]"""
)
_OWN_VERDICT = re.compile(
    rf"(?:Every job will be answered with this\.|The worker exits\.) ({'|'.join(CODES)}): (.*?) Fix: (.*)"
)
_EXCEPTION = re.compile(
    r"(?:^|[\]:] )(?:\w+\.)*([A-Z]\w*(?:Error|Exception)|Exception)(?:: (.*)|\(['\"](.*)['\"]\)$|:?$)"
)
_FAILED_TOOL = re.compile(r"^\S*(sh|env|gcc|g\+\+|cc1plus|nvcc|ld)\b.*: (.*not found|fatal error: .*|No such file.*)")
_LOADS_WEIGHTS = re.compile(r"Failed to load model|\b(load_model|create_weights|load_weights)\b")
_LINES_OF_A_TRACEBACK = 400
_LINES_OF_A_MESSAGE = 4
_HAS_SERVED = re.compile(r"Application startup complete|Ready (again )?after|\bexecute_model\b|\bstep_fn\b")
_FAILED_START = re.compile(r"failed to start|initialization failed")
_CRASH = re.compile(
    r"EngineCore encountered a fatal|output_handler failed|Dumping input data|Background loop has errored"
    r"|Engine ?DeadError|The engine is down"
)
_IS_ALIVE = re.compile(r'"POST /\S* HTTP/[\d.]+" [24]\d\d|Avg generation throughput: [1-9]| completed: route=')
# vLLM's front end logs these for one request, and goes on.
_OF_ONE_REQUEST = re.compile(
    r"(ERROR|WARNING) [\d\-:. ]*\[[\w/]*(serving\w*|_parser|chat_utils|server_utils|error_response)\.py:\d+\]"
    r"|VLLMValidationError|This model's maximum context length is"
)
_OF_THE_FRONT_END = re.compile(r'Exception in ASGI application|HTTP/[\d.]+" 500')
_REFUSES_TOOLS = re.compile(r"tool choice requires --enable-auto-tool-choice|Every request with tools fails")
_LONGEST_LINE = 4000
_MOST_CHARACTERS = 300_000  # the rules take a second for this much
_MAY_MATTER = re.compile(r"rror|ERROR|xception|emory|ailed|illed|ault|died|CUDA|NCCL|timed? ?out|No space")


def diagnose_log(text: str, options: Options | None = None) -> Failure | None:
    if text.lstrip().startswith(("{", "[")):
        text = "\n".join(_messages(text))
    text = _COLLECTORS_PREFIX.sub("", _COLOUR.sub("", text))
    verdicts = _OWN_VERDICT.findall(text)
    if verdicts:
        code, message, fix = verdicts[-1]
        return Failure(Code(code), message, fix)
    failure = _cause_in(text, options)
    if failure and failure.fault is not Fault.REQUEST and not _has_healed(text):
        return failure
    if failure and failure.fault is not Fault.REQUEST:
        message = f"The worker has restarted its engine, and serves again. Before that: {failure.message}"
        fix = f"Nothing, unless it recurs. Then: {failure.remedy or failure.fix}"
        failure = replace(failure, message=message, fix=fix).because(healed=True)
    return _lacking_parser(text) or failure


def _has_healed(text: str) -> bool:
    _, restarted, since = text.rpartition("Ready again after")
    return bool(restarted) and not (_CRASH.search(since) or _FAILED_START.search(since))


def _lacking_parser(text: str) -> Failure | None:
    if not _REFUSES_TOOLS.search(text):
        return None
    message = "Every request with tools fails, as the endpoint has no parser for the model's tool calls."
    return Failure(Code.INVALID_CONFIG, message, "Set TOOL_CALL_PARSER=auto, or name the model's parser.")


def _cause_in(text: str, options: Options | None) -> Failure | None:
    now = settings_in(text[:_MOST_CHARACTERS]) if options is None else CurrentSettings(options)
    for name in set(_NAMES_THE_MODEL.findall(text[:_MOST_CHARACTERS])):
        if by_rule(name, now):  # a model's name can read like an error
            text = text.replace(name, "MODEL")
    has_served = _HAS_SERVED.search(text) or _IS_ALIVE.search(text)
    has_crashed = _CRASH.search(text)
    if _FAILED_START.search(text) or not (has_served or has_crashed or _OF_ONE_REQUEST.search(text)):
        return _first_cause(text, now, was_serving=False)
    of_the_engine = "\n".join(line for line in text.splitlines() if not _OF_ONE_REQUEST.search(line, 0, 400))
    if _OF_THE_FRONT_END.search(text) and not (has_crashed or rules.DEAD.pattern.search(text[-_MOST_CHARACTERS:])):
        return _of_the_front_end(_first_cause(of_the_engine, now, was_serving=True)) or _of_one_request(text)
    last_words = _first_cause(_after_the_last_sign_of_life(of_the_engine), now, was_serving=True)
    if last_words and last_words.cause.exception and (has_crashed or not _OF_ONE_REQUEST.search(text)):
        return last_words
    found = _first_cause(of_the_engine, now, was_serving=True)
    if found and (
        found.cause.is_explained or has_crashed or rules.DEAD.pattern.search(of_the_engine[-_MOST_CHARACTERS:])
    ):
        return found
    return failure_of(rules.DEAD, now) if has_crashed else _of_one_request(text)


def _first_cause(text: str, now: CurrentSettings, *, was_serving: bool) -> Failure | None:
    lines, warnings = _telling_lines(text)
    first = _first_exception(lines)
    found = by_rule(" ".join(lines), now)
    if first is None:
        return found or by_rule(" ".join(warnings), now)
    if found is None or not found.cause.is_explained:
        found = failure_of(rules.DEAD, now).because(phase=first.phase)
    quoted = quoting(unless_a_clash(found, first, now), first.exception, _first_line(first))
    failure = with_the_settings_named(quoted, first, now)
    return failure if failure.cause.is_explained or was_serving else as_lasting_exception(failure)


def _first_line(clues: Clues) -> str:
    return one_line(clues.text.partition("\n")[0])


def _after_the_last_sign_of_life(text: str) -> str:
    """An engine has survived whatever it logged before it answered a request."""
    crash = _CRASH.search(text)
    signs = _IS_ALIVE.finditer(text, 0, crash.start() if crash else len(text))
    return text[max((sign.start() for sign in signs), default=0) :]


def _of_the_front_end(found: Failure | None) -> Failure | None:
    """vLLM's app has answered 500, and nothing shows a death."""
    if found is None or found.cause.is_explained:
        return found
    failure = Failure(
        Code.INTERNAL_ERROR, "The engine did not die. vLLM's front end failed a request.", found.remedy or found.fix
    )
    return quoting(failure, found.cause.exception or "", found.cause.exception_text or "")


def _of_one_request(text: str) -> Failure | None:
    first = _first_exception(_telling_lines(text)[0])
    if first is None:
        return None
    message = _first_line(first)
    if "maximum context length" in message:
        fix = "Send a shorter prompt, ask for fewer tokens, or raise MAX_MODEL_LEN."
    elif "tool_parser" in text:
        fix = "If max_tokens cut a tool call short, raise it. Otherwise check TOOL_CALL_PARSER."
    else:
        fix = "Correct that request."
    return quoting(invalid_request("The engine did not die. One request failed.", fix), first.exception, message)


def by_rule(text: str, now: CurrentSettings) -> Failure | None:
    joined = " ".join(text.split())  # people paste messages that their terminal wrapped
    for rule in rules.RULES:
        found = rule.pattern.search(joined)
        if found is None:
            continue
        before = joined[max(0, found.start() - 3000) : found.start()]
        after = joined[found.start() :][:1500]
        is_of_the_weights = rule is rules.GPU_OOM and _LOADS_WEIGHTS.search(before + after[:60])
        return failure_of(rules.WEIGHTS_OOM if is_of_the_weights else rule, now, found.groupdict(), after)
    return None


def _messages(export: str) -> Iterator[str]:
    """Yields the lines of a JSON export, which is one document, or an object on each line."""
    try:
        documents = [json.loads(export)]
    except (ValueError, RecursionError):
        documents = [_json_or_text(line) for line in export.splitlines()]
    while documents:
        nested = []
        for document in documents:
            text = _message_of(document)
            if text is None:
                nested += _items_of(document)
            else:
                yield text
        documents = nested


def _json_or_text(line: str) -> Any:
    try:
        return json.loads(line) if line.startswith("{") else line
    except (ValueError, RecursionError):
        return line


def _message_of(entry: Any) -> str | None:
    if not isinstance(entry, dict):
        return entry if isinstance(entry, str) else None
    texts = (entry.get(key) for key in ("message", "log", "line", "msg", "text", "error"))
    text = next((text for text in texts if isinstance(text, str)), None)
    is_own_chatter = entry.get("source") in ("worker", "vllm") and entry.get("level") in ("INFO", "DEBUG")
    return f"INFO: {text}" if text and is_own_chatter else text


def _items_of(holder: Any) -> list[Any]:
    if isinstance(holder, dict):
        return [value for value in holder.values() if isinstance(value, dict | list)]
    return holder if isinstance(holder, list) else []


def _telling_lines(text: str) -> tuple[list[str], list[str]]:
    """Returns the warnings apart from the other lines, with no prefixes, chatter or quoted requests."""
    lines = [line[:_LONGEST_LINE] for line in text.splitlines() if not _IS_CHATTER.search(line, 0, 300)]
    if sum(map(len, lines)) > _MOST_CHARACTERS:
        lines = list({re.sub(r"\d+", "", line): line for line in lines if _MAY_MATTER.search(line)}.values())
    while sum(map(len, lines)) > _MOST_CHARACTERS:
        lines = lines[: len(lines) // 4] + lines[-len(lines) // 4 :]
    lines = [line for line in lines if not _QUOTES_A_REQUEST.search(line)]
    bare = [(_LOG_PREFIX.sub("", line), _IS_WARNING.search(line)) for line in lines]
    return [line for line, warns in bare if not warns], [line for line, warns in bare if warns]


def _first_exception(lines: list[str]) -> Clues | None:
    """vLLM's later reports that the engine has died say nothing."""
    for number, line in enumerate(lines):
        tool = _FAILED_TOOL.match(line)
        if tool:
            program, _, complaint = tool[0].partition(": ")
            return Clues(program, complaint, phase="compile")
        # A traceback's lines of source are indented, but so is a whole log that was pasted into a list or a quote.
        found = _EXCEPTION.match(line.lstrip()) if line.startswith("   ") else _EXCEPTION.search(line.lstrip())
        is_source = line.startswith("   ") and not (found and found[2])
        if found and not is_source and not rules.DEAD.pattern.search(line):
            is_loading = _LOADS_WEIGHTS.search(" ".join(lines[max(0, number - 40) : number]))
            text = "\n".join([found[2] or found[3] or "", *_rest_of_the_message(lines[number + 1 :])])
            frames = tracebacks.frames_of_the_last(lines[max(0, number - _LINES_OF_A_TRACEBACK) : number])
            return Clues(found[1], redact(text), frames, "weights" if is_loading else None)
    return None


def _rest_of_the_message(following: list[str]) -> Iterator[str]:
    for line in following[:_LINES_OF_A_MESSAGE]:
        if "Traceback" in line or tracebacks.FRAME.search(line) or _EXCEPTION.search(line.lstrip()):
            return
        yield line
