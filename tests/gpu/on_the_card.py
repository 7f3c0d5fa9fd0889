"""Runs in a Python that has torch: on_the_card.py LAUNCHER WHAT"""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path

import torch

runpy.run_path(sys.argv[1])["_load_package"]()
features = importlib.import_module("vllm_worker.inside.features")
fork = importlib.import_module("vllm_worker.inside.features.fork")


def describe():
    card = torch.cuda.get_device_properties(0)
    capability = float(f"{card.major}.{card.minor}")
    print(json.dumps([card.name, torch.cuda.device_count(), capability, torch.cuda.mem_get_info()[1]]))


def fork_twice():
    def works_in_a_fork():
        pid = os.fork()
        if pid == 0:
            try:
                torch.ones(8, device="cuda").add_(1)
                torch.cuda.synchronize()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1] == 0

    before = [fork._cuda_was_touched(), works_in_a_fork()]
    torch.cuda.is_available()  # what an import does that spoils forking
    print(json.dumps([before, [fork._cuda_was_touched(), works_in_a_fork()]]))


def run_out_of_memory():
    torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")


def write_to_nowhere():
    tensor = torch.zeros(1, device="cuda")
    nowhere = torch._C._construct_storage_from_data_pointer(2**46, tensor.device, 4096)
    if "NULL_GPU_FAULT_FILE" in os.environ:
        Path(os.environ["NULL_GPU_FAULT_FILE"]).touch()
    tensor.set_(nowhere).fill_(1)
    torch.cuda.synchronize()


def hold_memory():
    held = torch.ones(2**31, dtype=torch.uint8, device="cuda")
    print(len(held), flush=True)
    sys.stdin.read()


try:
    globals()[sys.argv[2]]()
except RuntimeError as error:
    features.report_fatal(error)
    raise
