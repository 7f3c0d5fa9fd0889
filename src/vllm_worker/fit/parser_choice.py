"""The parsers that vLLM gets: the user's, or those that the model's files call for. A wrong one is refused."""

import re
from collections.abc import Iterator

from vllm_worker.config.flags import AUTO, AUTO_CONTEXT, Options
from vllm_worker.failures import Code, Failure, Problem, since_0_5
from vllm_worker.fit.case import Case
from vllm_worker.fit.parsers import HARMLESS_TOOL_PARSERS, Parsers, contradicts, parsers_for, takes_tools
from vllm_worker.model.tokenizer import behaviour_of

# With these, a reply that never closes a thought is all thought, and its content is empty.
TAKE_ALL_FOR_THOUGHT = (
    *("deepseek_r1", "qwen3", "mimo", "glm45", "glm47", "holo2", "kimi_k2", "minimax_m2", "nemotron_v3", "ernie45"),
    *("seed_oss", "step3", "step3p5", "deepseek_v4", "deepseek_v41", "granite_thinking_parser", "hy_v4", "kimi_k3"),
    *("ling3", "minicpmv", "plamo3"),
)


def options_with_parsers(case: Case) -> Options:
    """Returns the user's options, with `auto` resolved. It cannot fail, so a refusal shows the choice too."""
    options = {"max_model_len": AUTO_CONTEXT} | case.options
    found = _found(case)
    if _gets_a_tool_parser_unasked(case, found):
        options["tool_call_parser"] = AUTO
    if options.get("tool_call_parser") == AUTO:
        options["tool_call_parser"] = found.tool
    if options.get("reasoning_parser") == AUTO:
        options["reasoning_parser"] = found.reasoning

    if options.get("tool_call_parser"):
        options.setdefault("enable_auto_tool_choice", True)
    elif "tool_call_parser" in options:
        options.pop("enable_auto_tool_choice", None)
    return {name: value for name, value in options.items() if value is not None}


def notes_on_parsers(case: Case) -> Iterator[str]:
    found = _found(case)
    if found.tool and _leaves_tools_open(case) and not _gets_a_tool_parser_unasked(case, found):
        yield f"The model can call tools. TOOL_CALL_PARSER=auto turns that on ({found.tool})."
    if found.reasoning and "reasoning_parser" not in case.options and found.tool != "openai":  # vLLM sets gpt-oss's
        yield f"The model thinks aloud. REASONING_PARSER=auto moves that out of content ({found.reasoning})."
    wrong = _wrong_tool_parser(case)
    if wrong:
        yield f"{wrong.message} Requests with tools are refused. {wrong.fix}"


def check_reasoning_parser(case: Case) -> Failure | None:
    stated = _stated(case, "reasoning_parser")
    found = _found(case).reasoning
    name = case.metadata.checkpoint.name
    if stated and found and contradicts(stated, found):
        message = f"REASONING_PARSER is {stated}, but the files of {name} call for {found}."
    elif stated in TAKE_ALL_FOR_THOUGHT and not found and _does_not_think(case):
        message = f"REASONING_PARSER is {stated}, but {name} does not think, so every reply's content would be empty."
    else:
        return None
    return Failure(Code.INVALID_CONFIG, message, since_0_5("Set REASONING_PARSER=auto. FIT_CHECK=warn keeps this one."))


def tools_refusal(case: Case) -> Problem | None:
    """Says why a request that leaves the choice of a tool to the model could never get a call."""
    if takes_tools(case.metadata):
        return _wrong_tool_parser(case)
    message = "The model would not see the tools, as its chat template ignores them."
    fix = "Leave them out, force one with tool_choice, or set CUSTOM_CHAT_TEMPLATE to a template that shows them."
    return Problem("CUSTOM_CHAT_TEMPLATE", message, fix)


def _found(case: Case) -> Parsers:
    """Returns only those that this vLLM has, and that can run on this vocabulary."""
    schema = case.schema
    found = parsers_for(case.metadata, case.metadata.chat_template)
    reasoning = _if_offered(found.reasoning, schema.reasoning_parsers)
    lacks_a_token = case.metadata.missing_tokens.intersection(schema.reasoning_tokens.get(reasoning or "", ()))
    return Parsers(_if_offered(found.tool, schema.tool_parsers), None if lacks_a_token else reasoning)


def _if_offered(parser: str | None, offered: frozenset[str]) -> str | None:
    return parser if parser in offered or not offered else None


def _leaves_tools_open(case: Case) -> bool:
    return "tool_call_parser" not in case.options and case.options.get("enable_auto_tool_choice") is not False


def _gets_a_tool_parser_unasked(case: Case, found: Parsers) -> bool:
    is_wanted = found.tool in HARMLESS_TOOL_PARSERS or case.options.get("enable_auto_tool_choice")
    return bool(found.tool and is_wanted and _leaves_tools_open(case))


def _stated(case: Case, option: str) -> str | None:
    """A plugin's parser is not ours to judge."""
    has_plugin = "tool_parser_plugin" in case.options or "reasoning_parser_plugin" in case.options
    parser: str | None = case.options.get(option)
    return None if has_plugin or parser == AUTO else parser


def _wrong_tool_parser(case: Case) -> Problem | None:
    stated = _stated(case, "tool_call_parser")
    found = _found(case).tool
    if not (stated and found and contradicts(stated, found)):
        return None
    message = f"TOOL_CALL_PARSER is {stated}, but the model's files call for {found}, so its calls would stay text."
    return Problem("TOOL_CALL_PARSER", message, "Set TOOL_CALL_PARSER=auto. FIT_CHECK=warn keeps this one.")


def _does_not_think(case: Case) -> bool:
    """Its template has no switch for thinking, and its prompt does not ask for it."""
    template = case.metadata.chat_template
    switches = case.options.get("default_chat_template_kwargs", {})
    if not template or switches.get("enable_thinking") is False:  # the parser then expects no thought
        return False
    prompt = behaviour_of(template).prompt
    has_a_switch = re.search(r"\b(enable_)?thinking\b|reasoning_effort", template)
    return prompt is not None and not has_a_switch and not re.search("think|thought|reason", prompt, re.IGNORECASE)


def check_vocabulary(case: Case) -> Failure | None:
    parser = case.options.get("reasoning_parser", "")
    lacking = sorted(case.metadata.missing_tokens.intersection(case.schema.reasoning_tokens.get(parser, ())))
    if not lacking:
        return None
    message = f"REASONING_PARSER={parser} needs the token {lacking[0]}, which {case.metadata.checkpoint.name} lacks."
    return Failure(Code.INVALID_CONFIG, message, "Set REASONING_PARSER=auto, or unset it.")
