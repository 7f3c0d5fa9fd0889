"""Work for a spare core while this process imports. Standard library only."""

import functools
import json
import os
from collections.abc import Callable
from typing import Any


def begin(compute: Callable[[], Any]) -> Callable[[], Any]:
    """Computes something like JSON in a fork, and gives the function that waits for it. Before there are threads."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            with os.fdopen(writing, "w") as pipe:
                json.dump(compute(), pipe)
        finally:
            os._exit(0)
    os.close(writing)

    @functools.cache
    def result() -> Any:
        with os.fdopen(reading) as pipe:
            text = pipe.read()
        os.waitpid(pid, 0)
        try:
            return json.loads(text)
        except ValueError:  # the fork failed, and this shows why
            return compute()

    return result
