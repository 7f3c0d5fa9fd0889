"""An endpoint's variables: which are settings, which name local files, and which only a worker can read."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from vllm_worker.config import start_command, worker_vllm
from vllm_worker.config.flag_reader import read_config_file
from vllm_worker.config.flags import is_reserved
from vllm_worker.config.references import is_only_on_a_volume
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.config.secrets import REFERENCE
from vllm_worker.config.settings import VARIABLES
from vllm_worker.config.template import is_path, read_chat_template
from vllm_worker.config.values import tidy, unquote, variable_name
from vllm_worker.endpoint.shown import EXTRA_ARGS, arguments_in
from vllm_worker.failures import invalid_config

Variables = dict[str, str]

_CONFIG_FLAG = re.compile(r"""(?<!\S)--config[\s=]+("[^"]*"|'[^']*'|\S+)""")
_MACHINE_SPECIFIC = re.compile(
    r"ENGINE_\w*(PYTHON|METHOD)|BASE_PATH|BAKED_MODEL_DIR|DOWNLOAD_DIR|PORT\w*|HTTP_HOST"
    r"|VLLM_(CPU_\w+|\w+_(ROOT|DIR|PATH|IP|PORT)|WORKER_(?!MULTIPROC)\w+)"
)


def is_setting(name: str, schema: Schema) -> bool:
    """Says whether the worker reads it, and it means the same there as on this machine."""
    is_flag = name.lower() in schema.flags and name.isupper() and not is_reserved(name.lower())
    is_read = is_flag or name in VARIABLES or name.startswith("VLLM_")
    is_older_name = name in worker_vllm.TRANSLATED or name in worker_vllm.FALLBACKS
    return (is_read or is_older_name) and not _MACHINE_SPECIFIC.fullmatch(name)


def spelled(typed: str) -> str:
    """A setting gets the worker's own spelling, or it would lose to an older value that has it."""
    return variable_name(typed) if is_setting(variable_name(typed), shipped_schema()) else typed


def current(variables: Mapping[str, str]) -> Variables:
    """Returns those that are set, under today's names."""
    return worker_vllm.modernize(tidy(variables)).env


def is_reference(text: str) -> bool:
    return bool(REFERENCE.search(text))


def with_local_files(variables: Mapping[str, str], folder: Path = Path()) -> Variables:
    """A worker cannot read this machine's files, so their content takes the place of their names."""
    found = dict(variables)
    arguments = found.get("VLLM_EXTRA_ARGS", "")
    for flag in _CONFIG_FLAG.finditer(arguments):
        if _is_local(unquote(flag[1])):
            found["VLLM_EXTRA_ARGS"] = found["VLLM_EXTRA_ARGS"].replace(flag[0], "").strip()
            found = _joined(found, _content(folder / unquote(flag[1])), content_wins=True)
    config_file = tidy(found).get("VLLM_CONFIG_FILE")
    if config_file and _is_local(config_file):
        found = {name: text for name, text in found.items() if variable_name(name) != "VLLM_CONFIG_FILE"}
        found = _joined(found, _content(folder / Path(config_file).expanduser()), content_wins=False)
    template = tidy(found).get("CUSTOM_CHAT_TEMPLATE", "")
    if template and is_path(template) and (folder / template).is_file():
        found["CUSTOM_CHAT_TEMPLATE"], problems = read_chat_template(str(folder / template))
        if problems:
            raise invalid_config(problems)
    return found


def _is_local(path: str) -> bool:
    """An absolute path that is not here may be in the image or on the volume."""
    return not path.startswith("/") or Path(path).exists()


def _content(path: Path) -> Variables:
    variables, problems = read_config_file(path)
    if problems:
        raise invalid_config(problems)
    for_the_listener = ("HOST", "PORT", "CONFIG")
    flags = {name: text for name, text in variables.items() if name not in for_the_listener}
    return worker_vllm.modernize(flags, from_form=False).env


def _joined(variables: Variables, content: Variables, *, content_wins: bool) -> Variables:
    """A value that would be taken for an old form's default, and dropped, travels as a flag."""
    given = {} if content_wins else current(variables)
    added = {name: text for name, text in content.items() if name not in given}
    joined = variables | added
    for name in sorted(added.keys() - worker_vllm.modernize(added).env.keys()):
        text = joined.pop(name)
        flag = name.lower().replace("_", "-")
        words = {"true": f"--{flag}", "false": f"--no-{flag}"}.get(text.lower(), f"--{flag} {shlex.quote(text)}")
        joined["VLLM_EXTRA_ARGS"] = f"{words} {joined.get('VLLM_EXTRA_ARGS', '')}".strip()
    return joined


def for_planning(variables: Mapping[str, str]) -> Variables:
    """Leaves out what only a worker can read: RunPod's secrets, and files of settings on a volume."""
    readable = {name: text for name, text in variables.items() if not is_reference(text)}
    for name in (EXTRA_ARGS, start_command.VARIABLE):
        if is_reference(variables.get(name, "")):
            readable[name] = " ".join(
                each.text for each in arguments_in(variables[name]) if not is_reference(each.text)
            )
    if is_only_on_a_volume(unquote(readable.get("VLLM_CONFIG_FILE", ""))):
        del readable["VLLM_CONFIG_FILE"]
    if "VLLM_EXTRA_ARGS" in readable:
        readable["VLLM_EXTRA_ARGS"] = _CONFIG_FLAG.sub(_unless_on_a_volume, readable["VLLM_EXTRA_ARGS"])
    return readable


def with_the_way_to_the_hub(variables: Mapping[str, str]) -> Variables:
    """This machine's token and cache read the model. They are never a part of an endpoint."""
    its_own = {name: text for name, text in os.environ.items() if name.startswith("HF_") and name != "HF_OVERRIDES"}
    stated = {name: text for name, text in variables.items() if text and name != "ENGINE_PYTHON"}
    return for_planning(its_own) | stated


def _unless_on_a_volume(flag: re.Match[str]) -> str:
    return "" if is_only_on_a_volume(unquote(flag[1])) else flag[0]
