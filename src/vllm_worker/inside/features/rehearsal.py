"""The feature `rehearsal`, which startup/rehearsal.py runs. Here, such an engine only gives way to the download."""

import argparse
import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from vllm_worker.engine import protocol
from vllm_worker.inside.features import Feature, is_cuda_build

_NICENESS = 10


class Rehearsal(Feature):
    def applies(self, wanted: Collection[str]) -> bool:
        return "fork" in wanted and is_cuda_build()

    def configure(self, args: argparse.Namespace) -> None:
        if protocol.REHEARSAL_VARIABLE in os.environ:
            os.nice(_NICENESS)
            with contextlib.suppress(OSError):  # if RAM runs out, it is the first to be killed
                Path("/proc/self/oom_score_adj").write_text("1000")


FEATURE = Rehearsal()
