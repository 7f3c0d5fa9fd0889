"""Times small kernels inside a CUDA graph on a real card, which gives a count of launches its meaning in seconds.

It needs only torch: python3 -m benchmarks.launch_cost
"""

import runpy
import statistics
from pathlib import Path

import torch

CALLS_IN_A_GRAPH = 500
REPLAYS = 30
HIDDEN_SIZE = 4096
EPSILON = 1e-6


def gemma_norm(hidden, residual, weight):
    """A norm with a float32 weight and a residual, one operation at a time, as Gemma 3 and Qwen3.5 have it."""
    summed = hidden.float() + residual.float()
    variance = summed.pow(2).mean(dim=-1, keepdim=True)
    normed = summed * torch.rsqrt(variance + EPSILON) * (weight.float() + 1.0)
    return normed.to(hidden.dtype), summed.to(hidden.dtype)


def kernels_in(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return len([event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA])


def microseconds_in_a_graph(call):
    """Gives the time of one call, for each replay."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_IN_A_GRAPH):
            call()
    graph.replay()

    times_us = []
    for _ in range(REPLAYS):
        began = torch.cuda.Event(enable_timing=True)
        ended = torch.cuda.Event(enable_timing=True)
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        times_us.append(1000 * began.elapsed_time(ended) / CALLS_IN_A_GRAPH)
    return times_us


def report(name, call):
    call()
    kernels = kernels_in(call)
    times_us = microseconds_in_a_graph(call)
    median_us = statistics.median(times_us)
    spread = f"{min(times_us):.2f} to {max(times_us):.2f}"
    print(f"{name}: {kernels} kernels, {median_us:.2f} us ({spread}), {median_us / kernels:.2f} us a kernel")


def load_our_kernel():
    """By its path, as the package itself needs more than torch."""
    file = Path(__file__).parents[1] / "src/vllm_worker/inside/features/norm_kernel.py"
    return runpy.run_path(str(file))["gemma_norm"]


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, one row of {HIDDEN_SIZE} values")
    hidden, residual, weight = torch.randn(3, 1, HIDDEN_SIZE, device="cuda", dtype=torch.bfloat16)
    compiled_norm = torch.compile(gemma_norm)
    report("An addition", lambda: hidden + residual)
    report("The norm, not compiled", lambda: gemma_norm(hidden, residual, weight))
    report("The norm, compiled", lambda: compiled_norm(hidden, residual, weight))
    fused_norm = load_our_kernel()
    report("The norm, as the feature fused_norm has it", lambda: fused_norm(hidden, residual, weight, EPSILON))


if __name__ == "__main__":
    main()
