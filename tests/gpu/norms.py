"""Runs in a Python that has torch and Triton: norms.py LAUNCHER DEVICE. Prints each case in which the norms differ."""

import functools
import importlib
import json
import runpy
import sys

import torch

runpy.run_path(sys.argv[1])["_load_package"]()
norm_kernel = importlib.import_module("vllm_worker.inside.features.norm_kernel")

EPSILON = 1e-6
WIDTHS = (128, 256, 1152, 2048, 5120, 5376)  # of the heads and the layers of Gemma 3 and Qwen3.5


def by_the_formula(hidden, residual, weight, offset=1):
    """In float64, and rounded once."""
    rows = hidden.double() if residual is None else (hidden.float() + residual.float()).double()
    normed = rows / (rows.square().mean(-1, keepdim=True) + EPSILON).sqrt() * (weight.double() + offset)
    if residual is None:
        return normed.to(hidden.dtype)
    return normed.to(hidden.dtype), rows.to(hidden.dtype)


def agrees(width, dtype, device, **flaw):
    weight = torch.linspace(-2, 2, width).to(dtype).to(device)
    ours = functools.partial(norm_kernel.gemma_norm, weight=weight, epsilon=EPSILON)
    return norm_kernel.agree(ours, functools.partial(by_the_formula, weight=weight, **flaw), width, dtype, device)


def main(device):
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    differ = [f"{width} of {dtype}" for dtype in dtypes for width in WIDTHS if not agrees(width, dtype, device)]
    print(json.dumps({"differ": differ, "notices_a_flaw": not agrees(256, torch.bfloat16, device, offset=1.03)}))


if __name__ == "__main__":
    main(torch.device(sys.argv[2]))
