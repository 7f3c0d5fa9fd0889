"""Which tool and reasoning parsers a model needs, from its own files. None where unsure, as a wrong one does harm."""

import functools
from dataclasses import dataclass

from vllm_worker.config import images
from vllm_worker.model.parts import Metadata
from vllm_worker.model.tokenizer import Behaviour, behaviour_of

# A request without tools gets the same reply with these as without. The others look for their tags in every reply.
HARMLESS_TOOL_PARSERS = (
    "hermes",
    "llama3_json",
    "llama4_json",
    "openai",
    "deepseek_v3",
    "deepseek_v31",
    "granite4",
    "olmo3",
    "longcat",
)


@dataclass(frozen=True)
class Parsers:
    tool: str | None = None
    reasoning: str | None = None


# vLLM formats these models' prompts in code, whatever their template says.
_BY_MODEL_TYPE = {
    "gpt_oss": Parsers("openai", "openai_gptoss"),
    "deepseek_v32": Parsers("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": Parsers("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": Parsers("deepseek_v41", "deepseek_v41"),
    "kimi_k3": Parsers("kimi_k3", "kimi_k3"),
}
# These write calls with tags that others use too, but have a parser of their own.
_OWN_PARSERS = {
    "step3p5": Parsers("step3p5", "step3p5"),
    "ernie4_5_moe": Parsers("ernie45", "ernie45"),
    "hunyuan_v1_moe": Parsers("hunyuan_a13b", "hunyuan_a13b"),
    "jamba": Parsers("jamba"),
    "laguna": Parsers("poolside_v1", "poolside_v1"),
}
# The same, by the beginning of the architecture's name.
_BY_ARCHITECTURE = {
    "BailingMoeV3": Parsers("ling3", "ling3"),
    "Dots3Note": Parsers("dots", "qwen3"),
    "HYV3": Parsers("hy_v3", "hy_v3"),
    "HYV4": Parsers("hy_v4", "hy_v4"),
    "Inkling": Parsers("inkling", "inkling"),
    "InternS1For": Parsers("internlm", "deepseek_r1"),
    "K2Horizon": Parsers("k2_horizon", "k2_horizon"),
    "MiMoV2Flash": Parsers("mimo", "qwen3"),
    "MiMoV2": Parsers("mimo", "mimo"),
    "MiniCPM5": Parsers("minicpm5"),
    "MiniMaxM3": Parsers("minimax_m3", "minimax_m3"),
    "MuseGlimmer": Parsers("muse_glimmer", "muse_glimmer"),
    "Step3p7": Parsers("step3p5", "step3p5"),
}
_MARKS_OF_THOUGHT = ("<think", "<mm:think>", "<ifm|think", "<|content_thinking|>", "<|eom|>")
# The parsers of a row read the same tags, or formats that one model knows. To name another of them is no mistake.
_KIN = (
    "hermes qwen3_json granite4 xlam",
    "qwen3_coder qwen3_xml mimo step3p5",
    "glm45 glm47 ling3 poolside_v1",
    "llama3_json llama4_json llama4_pythonic pythonic xlam",
    "qwen3 deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 holo2 kimi_k2 ling3 mimo minicpmv minimax_m2 "
    "minimax_m2_append_think nemotron_v3 olmo3 step3 step3p5",
)
_BAR = "\uff5c"  # DeepSeek's
# The first row whose marks are all in the template wins.
_TOOL_MARKS = (
    (("<|tool_calls_section_begin|>",), "kimi_k2"),
    (("<minimax:tool_call>",), "minimax_m2"),
    (("]<]minimax[>[",), "minimax_m3"),
    (("<dots_function_call>",), "dots"),
    (("<ifm|tool_call",), "k2_horizon"),
    (("<atem:invoke",), "muse_glimmer"),
    (("<|content_invoke_tool_json|>",), "inkling"),
    (("<|action_start|>", "<|plugin|>"), "internlm"),
    (("<function name=", "<param name="), "minicpm5"),
    (("<seed:tool_call>",), "seed_oss"),
    (("<longcat_tool_call>",), "longcat"),
    (("<|tool_call>", "<tool_call|>"), "gemma4"),
    (("<start_function_call>",), "functiongemma"),
    (("<|tools_prefix|>",), "apertus"),
    (("<|tool_list_start|>",), "lfm2"),
    (("<|tool_call_start|>",), "lfm2"),
    (("[TOOL_CALLS]",), "mistral"),
    ((f"<{_BAR}tool\u2581sep{_BAR}>", "```json"), "deepseek_v3"),
    ((f"<{_BAR}tool\u2581sep{_BAR}>",), "deepseek_v31"),
    (("<tool_call>", "<arg_key>", "[gMASK]"), "glm47"),
    (("<tool_call>", "<arg_key>", "<role>"), "ling3"),
    (("<arg_key>",), None),
    (("<tool_call>", "<function=", "<parameter="), "qwen3_coder"),
    (("<tool_call>", "<|start_of_role|>"), "granite4"),
    (("<|tool_call|>", "<|start_of_role|>"), "granite"),
    (("<tool_call>", "arguments", "<|im_start|>"), "hermes"),
    (("<function_calls>", "<functions>", "<|im_start|>"), "olmo3"),
    (('"parameters"', "<|header_start|>", "ipython"), "llama4_json"),
    (('"parameters"', "<|start_header_id|>", "ipython"), "llama3_json"),
)
_REASONING_MARKS = (
    (("<|channel>", "<|think|>"), "gemma4"),
    (("<mm:think>",), "minimax_m3"),
    (("<ifm|think",), "k2_horizon"),
    (("<|content_thinking|>",), "inkling"),
    (("<atem:invoke", "<|eom|>"), "muse_glimmer"),
    (("<think>", "<arg_key>", "<role>"), "ling3"),
    (("<seed:think>",), "seed_oss"),
    (("[THINK]", "[INST]"), "mistral"),
    (("<think>", "<minimax:tool_call>"), "minimax_m2"),
    (("<think>", "[gMASK]", "enable_thinking"), "glm47"),
    (("<think>", "<|im_middle|>"), "kimi_k2"),
    (("<think>", f"<{_BAR}Assistant{_BAR}>", "thinking"), "deepseek_v3"),
    (("</think>", f"<{_BAR}Assistant{_BAR}>"), "deepseek_r1"),
)


def parsers_for(metadata: Metadata, template: str | None) -> Parsers:
    model_type = metadata.checkpoint.model_type
    if model_type in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[model_type]
    architecture = "".join(metadata.checkpoint.architectures[:1])
    from_a_recipe = by_recipe(architecture)
    if from_a_recipe:
        return from_a_recipe
    family = by_family(architecture)
    if template is None:
        return family or Parsers("mistral" if metadata.has_mistral_tokenizer else None)
    behaviour = behaviour_of(template)
    own = _OWN_PARSERS.get(model_type, family)
    if own:
        thinks = any(mark in template for mark in _MARKS_OF_THOUGHT)
        return Parsers(own.tool if behaviour.takes_tools else None, own.reasoning if thinks else None)
    tool = _by_marks(_TOOL_MARKS, template) if behaviour.takes_tools else None
    reasoning = _by_marks(_REASONING_MARKS, template) or _by_opening(behaviour, template, model_type)
    return Parsers(tool or ("mistral" if metadata.has_mistral_tokenizer else None), reasoning)


def by_family(architecture: str) -> Parsers | None:
    return next((parsers for name, parsers in _BY_ARCHITECTURE.items() if architecture.startswith(name)), None)


def by_recipe(architecture: str) -> Parsers | None:
    """vLLM's recipe for an architecture decides where it names a parser that is newer than the rules here."""
    names = images.NEXT.parsers.get(architecture, ())
    return Parsers(*names) if any(name and name not in known_parsers() for name in names) else None


@functools.cache
def known_parsers() -> frozenset[str | None]:
    """Returns those that the rules can choose, and their kin."""
    of_families = [*_BY_MODEL_TYPE.values(), *_OWN_PARSERS.values(), *_BY_ARCHITECTURE.values()]
    names = [name for parsers in of_families for name in (parsers.tool, parsers.reasoning)]
    names += [name for _, name in (*_TOOL_MARKS, *_REASONING_MARKS)]
    return frozenset([*names, *" ".join(_KIN).split()])


def contradicts(stated: str, found: str) -> bool:
    """vLLM's `hf` reads the format from the model's own files."""
    are_kin = any({stated, found} <= set(row.split()) for row in _KIN)
    return stated not in (found, "hf") and not are_kin


def takes_tools(metadata: Metadata) -> bool:
    """Returns False only where a template is in charge, and never looks at them."""
    if metadata.checkpoint.model_type in _BY_MODEL_TYPE or metadata.has_mistral_tokenizer or not metadata.chat_template:
        return True
    return behaviour_of(metadata.chat_template).takes_tools


def _by_marks(rows: tuple[tuple[tuple[str, ...], str | None], ...], template: str) -> str | None:
    return next((parser for marks, parser in rows if all(mark in template for mark in marks)), None)


def _by_opening(behaviour: Behaviour, template: str, model_type: str) -> str | None:
    """In Qwen's format, only a model that thinks unasked gets a parser. Another's answer would pass for thought."""
    if "<|im_start|>" not in template or behaviour.opening.endswith("</think>"):
        return None
    if behaviour.opening_without_thinking.endswith("</think>"):
        return "nemotron_v3" if model_type == "nemotron_h" else "qwen3"
    if behaviour.opening.endswith("<think>"):
        return "olmo3" if model_type == "olmo3" else "deepseek_r1"
    return None
