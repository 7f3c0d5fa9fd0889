"""The feature `rehearsal`, which startup/rehearsal.py runs. Here, such an engine only gives way to the download."""

import argparse
import os
from collections.abc import Collection

from vllm_worker.engine import protocol
from vllm_worker.inside.features import Feature, is_cuda_build

_NICENESS = 10


class Rehearsal(Feature):
    def applies(self, wanted: Collection[str]) -> bool:
        return "fork" in wanted and is_cuda_build()

    def configure(self, args: argparse.Namespace) -> None:
        if protocol.REHEARSAL_VARIABLE in os.environ:
            os.nice(_NICENESS)


FEATURE = Rehearsal()
