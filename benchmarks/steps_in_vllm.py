"""The part of benchmarks.steps that runs in vLLM's interpreter, on the null GPU.

It imports vLLM once. For each line of JSON on standard input, it starts an engine in a fork and writes its counts.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import sys
import time
import traceback
from pathlib import Path

import psutil

MAX_ENGINE_BYTES = 6 * 2**30
PROMPT_TOKENS = 64
TIMED_STEPS = 40


def do_what_every_engine_would():
    """These imports and a first compile take longer than all else. They use the card, so the forks must be let in."""
    import torch

    torch.cuda._is_in_bad_fork = lambda: False
    importlib.import_module("vllm.utils.system_utils").cuda_is_initialized = lambda: False
    for name in ("vllm.v1.attention.backends.flashinfer", "vllm.compilation.backends"):
        importlib.import_module(name)
    square = torch.empty(64, 64, device="cuda", dtype=torch.bfloat16)
    with torch.inference_mode():
        torch.compile(lambda x: (x @ x).relu().sum(-1))(square)
    torch.compiler.reset()
    gc.freeze()


def counts():
    driver = ctypes.CDLL("libcuda.so.1")
    names = ("kernels", "kernels_in_graphs", "graphs")
    return {name: ctypes.c_long.in_dll(driver, f"null_gpu_{name}").value for name in names}


def measure(step):
    """The time is the thread's own, and the least of many, so that other work on the machine does not count."""
    step()
    before = counts()
    step()
    launched = {name: count - before[name] for name, count in counts().items()}
    times_s = []
    for _ in range(TIMED_STEPS):
        began_s = time.thread_time()
        step()
        times_s.append(time.thread_time() - began_s)
    return launched | {"host_ms": round(1000 * min(times_s), 2)}


def start(arguments, features):
    from vllm import EngineArgs, LLMEngine

    inside = importlib.import_module("vllm_worker.inside.features")
    core = importlib.import_module("vllm_worker.inside.core")
    for feature in inside.find(features).values():
        feature.install()
    return LLMEngine.from_engine_args(EngineArgs.from_cli_args(core.parse(arguments)))


def measure_steps(worker):
    runner = worker.model_runner

    found = {"prompt": measure(lambda: runner._dummy_run(PROMPT_TOKENS))}
    if worker.model_config.runner_type == "generate":
        found["decode"] = measure(lambda: runner._dummy_run(1, uniform_decode=True))
    modules = runner.get_model().modules()
    found["has_gemmas_norm"] = any(type(module).__name__ == "GemmaRMSNorm" for module in modules)
    return found


def wait_within_memory(engine):
    """With no kernels, a size that is read from the card can be garbage, and would fill the host's memory."""
    while engine.status() != psutil.STATUS_ZOMBIE:
        if engine.memory_info().rss > MAX_ENGINE_BYTES:
            engine.kill()
        time.sleep(0.1)
    return engine.wait()


def run_in_a_fork(order):
    """The result appears whole. It is null if the engine has failed."""
    draft = Path(order["result"]).with_suffix(".draft")
    draft.write_text("null")
    pid = os.fork()
    if pid == 0:
        try:
            os.environ.update(order["env"])
            engine = start(order["arguments"], order["features"])
            draft.write_text(json.dumps(engine.collective_rpc(measure_steps)[0]))
        except BaseException:
            traceback.print_exc()
        finally:
            for rank in psutil.Process().children(recursive=True):
                rank.kill()
            os._exit(0)
    print(f"The engine has ended with {wait_within_memory(psutil.Process(pid))}.", flush=True)
    draft.rename(order["result"])


def main(launcher, *stand_ins):
    runpy.run_path(launcher)["_load_package"]()
    fork = importlib.import_module("vllm_worker.inside.features.fork")
    fork.import_vllm(["fork", "cuda_start"])
    for file in stand_ins:
        runpy.run_path(file)
    do_what_every_engine_would()
    for line in sys.stdin:
        run_in_a_fork(json.loads(line))


if __name__ == "__main__":
    main(*sys.argv[1:])
