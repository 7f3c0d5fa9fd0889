"""Runs in vLLM's interpreter with TRITON_INTERPRET=1: norm_against_vllm.py LAUNCHER"""

import importlib
import json
import runpy
import sys

import torch
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

runpy.run_path(sys.argv[1])["_load_package"]()
fused_norm = importlib.import_module("vllm_worker.inside.features.fused_norm")
norm_kernel = importlib.import_module("vllm_worker.inside.features.norm_kernel")


def worst_error(width, dtype):
    """It is relative, and in units of the type's last digit."""
    layer = GemmaRMSNorm(width).to(dtype).requires_grad_(False)
    layer.weight.normal_()
    qkv = torch.randn(5, 4 * width).to(dtype)
    hidden, residual = torch.randn(2, 5, width).to(dtype)
    heads = qkv[:, width : 3 * width].unflatten(-1, (2, width))
    transposed = torch.randn(2, width, 3).to(dtype).transpose(1, 2)

    pairs = [(layer.forward_cuda(x), layer.forward_native(x)) for x in (hidden, heads, transposed)]
    pairs += zip(layer.forward_cuda(hidden, residual), layer.forward_native(hidden, residual), strict=True)
    errors = [(ours.float() - vllms.float()).abs() / vllms.float().abs().clamp(min=1e-3) for ours, vllms in pairs]
    return max(error.max().item() for error in errors) / torch.finfo(dtype).eps


def main():
    torch.manual_seed(0)
    fused_norm.FEATURE.install()
    kernel, calls = norm_kernel.gemma_norm, []
    norm_kernel.gemma_norm = lambda *arguments, **more: calls.append(1) or kernel(*arguments, **more)
    errors = [worst_error(width, dtype) for width in (256, 1152, 5120) for dtype in (torch.bfloat16, torch.float16)]

    norm_kernel.gemma_norm = lambda hidden, residual, weight, epsilon: kernel(hidden, residual, 1.02 * weight, epsilon)
    try:
        worst_error(128, torch.bfloat16)
        raised = None
    except Exception as error:
        raised = type(error).__name__
    print(json.dumps({"worst": max(errors), "calls": len(calls), "with_a_flaw": raised}))


with set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig(mode=0))):
    main()
