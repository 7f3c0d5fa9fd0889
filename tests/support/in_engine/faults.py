"""A logits processor that misbehaves on request, inside the real model worker. Asked through `vllm_xargs`."""

import os
import sys
import time
from pathlib import Path

import torch
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

OOM = (
    "CUDA out of memory. Tried to allocate 896.00 MiB. GPU 0 has a total capacity of 44.35 GiB "
    "of which 493.75 MiB is free."
)


class Faults(AdapterLogitsProcessor):
    def __init__(self, *args):
        super().__init__(*args)
        if os.environ.get("FAULT_AT_START") == "unless_spawned" and "--multiprocessing-fork" not in sys.orig_argv:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if os.environ.get("FAULT_AT_START") == "oom" and args[0].cache_config.kv_cache_memory_bytes == 2**30:
            raise torch.OutOfMemoryError(OOM)

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        asked = params.extra_args or {}
        if "fault" not in asked:
            return None

        def misbehave(output_ids, logits):
            once = Path(asked["once"]) if "once" in asked else None
            if len(output_ids) < asked.get("after", 0) or (once and once.exists()):
                return logits
            if once:
                once.touch()
            if asked["fault"] == "slow":
                time.sleep(asked["seconds"])
                return logits
            raise torch.OutOfMemoryError(OOM) if asked["fault"] == "oom" else ValueError(asked["fault"])

        return misbehave
