"""A custom chat template: found, and compiled before anything is downloaded."""

from pathlib import Path

from vllm_worker.failures import Problem, quoted


def read_chat_template(value: str) -> tuple[str, list[Problem]]:
    import jinja2  # few deployments have a template, and the import is slow

    if "{{" not in value and "{%" not in value:
        try:
            value = Path(value).read_text(encoding="utf-8-sig")
        except (OSError, ValueError):
            return value, [_problem(f"={quoted(value)} is neither Jinja text nor a file that can be read")]
    # Transformers adds a {% generation %} block, which parses like this one.
    source = value.replace("endgeneration", "endwith")
    for opening in ("{% ", "{%- ", "{%", "{%-"):
        source = source.replace(f"{opening}generation", f"{opening}with")
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).compile(source)
    except jinja2.TemplateSyntaxError as error:
        return value, [_problem(f" does not compile at line {error.lineno}: {str(error.message).rstrip('.')}")]
    except (SyntaxError, RecursionError):
        return value, [_problem(" does not compile")]
    return value, []


def _problem(what: str) -> Problem:
    fix = "Set CUSTOM_CHAT_TEMPLATE to a Jinja chat template, or to the path of one."
    return Problem("CUSTOM_CHAT_TEMPLATE", f"CUSTOM_CHAT_TEMPLATE{what}.", fix)
