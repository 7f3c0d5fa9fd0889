"""Which tool parser a model family uses. Only ever a suggestion: a wrong parser fails silently."""

from vllm_worker.failures import Problem

# The first match wins.
_TOOL_PARSERS = (
    ("qwen3-coder", "qwen3_coder"),
    ("qwen3.", "qwen3_coder"),
    ("qwen", "hermes"),
    ("qwq", "hermes"),
    ("hermes", "hermes"),
    ("smollm", "hermes"),
    ("llama-4", "llama4_pythonic"),
    ("llama", "llama3_json"),
    ("stral", "mistral"),
    ("mixtral", "mistral"),
    ("gpt-oss", "openai"),
    ("deepseek-v3.1", "deepseek_v31"),
    ("deepseek-v3.2", "deepseek_v32"),
    ("deepseek-v4", "deepseek_v4"),
    ("deepseek", "deepseek_v3"),
    ("glm-4.7", "glm47"),
    ("glm", "glm45"),
    ("granite-4", "granite4"),
    ("granite", "granite"),
    ("gemma-4", "gemma4"),
    ("kimi-k2", "kimi_k2"),
    ("phi-4-mini", "phi4_mini_json"),
)


def needs_tool_parser(model_name: str) -> Problem:
    parser = next((parser for family, parser in _TOOL_PARSERS if family in model_name.lower()), None)
    advice = f"={parser}, the usual one for this family" if parser else " to the parser that the model's card names"
    message = "ENABLE_AUTO_TOOL_CHOICE needs TOOL_CALL_PARSER."
    return Problem("TOOL_CALL_PARSER", message, f"Set TOOL_CALL_PARSER{advice}.")
