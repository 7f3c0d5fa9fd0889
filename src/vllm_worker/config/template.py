"""A custom chat template: found, and compiled before anything is downloaded."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from vllm_worker.failures import Problem, quoted

IMAGE_WORKSPACE = Path("/vllm-workspace")  # where vLLM's image works, and keeps examples/
_CODE_OR_NEW_LINE = re.compile(
    r"""(?P<code>\{[{%](?:'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[^'"])*?[%}]\}|\{#.*?#\})|\\n"""
)


def is_path(value: str) -> bool:
    return "{{" not in value and "{%" not in value


def find_template(value: str, folders: Sequence[Path]) -> Path | None:
    for folder in (Path(), IMAGE_WORKSPACE, *folders):
        try:
            if (folder / value).is_file():
                return folder / value
        except OSError:
            continue
    return None


def read_chat_template(value: str, folders: Sequence[Path] = ()) -> tuple[str, list[Problem]]:
    """`folders` hold the templates that vLLM ships."""
    if is_path(value):
        try:
            text = (find_template(value, folders) or Path(value)).read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            message = f"The template {quoted(value)} is not text in UTF-8."
            return value, [Problem("CUSTOM_CHAT_TEMPLATE", message, "Save it as UTF-8.")]
        except (OSError, ValueError):
            return value, [_problem(f"={quoted(value)} is neither Jinja text nor a file that can be read")]
        name = quoted(value)
        value = _unwrapped(text)
        if re.match(r"\s*<(!doctype|html)", value, re.IGNORECASE):
            return value, [_problem(f"={name} is a web page, not the raw file")]
        if is_path(value):
            return value, [_problem(f"={name} {'holds no Jinja' if value.strip() else 'is empty'}")]
    else:
        value = _with_new_lines(_unwrapped(value))
    return value, _compile(value)


def _unwrapped(text: str) -> str:
    """chat_template.json and tokenizer_config.json hold the template under a key."""
    try:
        template = json.loads(text)["chat_template"]
        if isinstance(template, list):
            template = next(entry["template"] for entry in template if entry["name"] == "default")
    except (ValueError, LookupError, TypeError, StopIteration, RecursionError):
        return text
    return template if isinstance(template, str) else ""


def _with_new_lines(template: str) -> str:
    """A form's field has one line, so people write \\n. Jinja reads that only between its braces."""
    if "\n" in template:
        return template
    return _CODE_OR_NEW_LINE.sub(lambda found: found["code"] or "{{ '\\n' }}", template)


def as_plain_jinja(template: str) -> str:
    """Transformers adds a {% generation %} block, which parses like this one."""
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)


def _compile(template: str) -> list[Problem]:
    import jinja2  # few deployments have a template, and the import is slow

    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).compile(as_plain_jinja(template))
    except jinja2.TemplateSyntaxError as error:
        return [_problem(f" does not compile at line {error.lineno}: {str(error.message).rstrip('.')}")]
    except (SyntaxError, RecursionError):
        return [_problem(" does not compile")]
    if "messages" not in template:
        return [_problem(" never reads `messages`, so the model would not see the question")]
    return []


def _problem(what: str) -> Problem:
    fix = "Set CUSTOM_CHAT_TEMPLATE to a Jinja chat template, or to the path of one."
    return Problem("CUSTOM_CHAT_TEMPLATE", f"CUSTOM_CHAT_TEMPLATE{what}.", fix)
