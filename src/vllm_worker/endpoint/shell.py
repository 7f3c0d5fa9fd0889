"""The shell's settings never reach an endpoint. One that was plainly meant for it stops the command."""

import re
from collections.abc import Collection, Mapping

from vllm_worker.config import worker_vllm
from vllm_worker.config.schema import shipped_schema
from vllm_worker.config.values import tidy
from vllm_worker.endpoint.variables import Variables, current, is_setting
from vllm_worker.failures import invalid_request, since_0_5

# Other programs read these too, so a shell may have them for any reason.
_NOT_ONLY_OURS = re.compile(
    r"(?!QUANTIZATION$|DTYPE$)[A-Z]+|\w*(API_KEY|_TOKEN)|TRUST_REMOTE_CODE|LOG_\w+|MODEL_NAME"
    r"|VLLM_(?!EXTRA_ARGS$|CONFIG_FILE$)\w+"
)


def left_behind(shell: Mapping[str, str], stated: Mapping[str, str], unset: Collection[str] = ()) -> list[str]:
    """Returns the shell's settings that the endpoint would not have. `stated` are those that it would."""
    known = current(stated)
    names = []
    for name in sorted(shell.keys() & tidy(shell).keys()):
        todays = worker_vllm.FALLBACKS.get(name, name)
        if is_setting(name, shipped_schema()) and todays not in known and todays not in unset:
            names.append(name)
    return names


def refuse_those_that_were_meant(
    shell: Mapping[str, str], typed: Variables, old: Variables, unset: Collection[str]
) -> None:
    in_the_shell = tidy(shell)
    unchanged = {name: text for name, text in current(old).items() if in_the_shell.get(name) == text}
    meant = [name for name in left_behind(shell, unchanged | typed, unset) if not _NOT_ONLY_OURS.fullmatch(name)]
    if meant:
        flags = " ".join(f"--env {name}" for name in meant)
        message = f"Your shell has {', '.join(meant)}, but the shell's settings never go to an endpoint."
        raise invalid_request(message, since_0_5(f"Add {flags} to send that, or unset it in the shell."))


def notes_on(shell: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    names = [name for name in left_behind(shell, env) if "_" in name and not name.startswith(("VLLM_", "HF_"))]
    return [f"Not taken from your shell: {', '.join(names)}. --env NAME hands one over."] if names else []
