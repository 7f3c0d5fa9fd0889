"""The --write of `fit` and `deploy`."""

import sys
from pathlib import Path

from vllm_worker.commands.screen import say
from vllm_worker.endpoint import file
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.failures import Code, Failure


def write(target: str, endpoint: Endpoint) -> None:
    text = file.as_text(endpoint)
    if target == "-":
        sys.stdout.write(text)
        return
    try:
        with Path(target).open("x", encoding="utf-8") as new_file:
            new_file.write(text)
    except OSError as error:
        fix = "Name a new file, or pass `--write -` to print it."
        raise Failure(Code.INVALID_CONFIG, f"{target} cannot be written: {error.strerror}.", fix) from None
    say(f"Wrote {target}. Next: vllm-worker deploy --file {target}")
