"""Prints each name that a feature hooks, and that feature."""

import runpy
import sys

runpy.run_path(sys.argv[1])["_load_package"]()

from vllm_worker.config.features import FEATURES  # noqa: E402
from vllm_worker.inside import features  # noqa: E402

for name in FEATURES:
    for hook in features.load(name).hooks:
        print("HOOK", hook.name, name)
