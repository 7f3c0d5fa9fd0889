"""Writes down which Triton kernels vLLM builds at a start, by watching some on the null GPU. For a new vLLM release.

make images runs it for each image: python -m tests.cuda.record_kernels ENGINE_PYTHON
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks import families, rig
from tests.cuda import null_gpu
from vllm_worker.engine.installation import Installation
from vllm_worker.inside.features.kernel_list import KEY_HEADS, RECIPES, VALUE_HEADS, VOCABULARY

HOOK = """
import runpy
import triton

def note(**call):
    with open({record!r}, "a") as file:
        print(call["compile"]["specialization_data"], file=file)

triton.knobs.runtime.jit_cache_hook = note
for file in {stand_ins!r}:
    runpy.run_path(file)
"""
# With their real numbers of experts, by which vLLM chooses its kernels' tiles.
FAMILIES = [
    (families.QWEN35, {}),
    (families.QWEN35_EXPERTS, {"num_experts": 256}),
    (families.QWEN3_EXPERTS, {"num_experts": 128}),
    (families.GEMMA4, {}),
    (families.GPT_OSS, {"num_local_experts": 32}),
]
_NAMES_OF_HEADS = ("H", "Hg", "HV")


def recipe(line, text_config):
    """What Triton derives from the card is left out, so that one recipe serves all cards."""
    call = json.loads(line)
    names = list(call["signature"])
    values = {names[index]: value for (index,), value in zip(call["constant_keys"], call["constant_vals"], strict=True)}
    aligned = [names[index] for (index,), hints in zip(call["attrs_keys"], call["attrs_vals"], strict=True) if hints]
    return {
        "kernel": call["name"],
        "signature": call["signature"],
        "constants": {name: for_any_size(name, value, text_config) for name, value in values.items()},
        "hinted": [names[index] for (index,) in call["attrs_keys"]],
        "aligned": aligned,
        "options": {
            name: call["options"][name] for name in ("num_warps", "num_stages", "debug", "instrumentation_mode")
        },
    }


def for_any_size(name, value, text_config):
    if name == "VOCAB_SIZE":
        return VOCABULARY
    if name in _NAMES_OF_HEADS and value == text_config.get("linear_num_key_heads"):
        return KEY_HEADS
    if name in _NAMES_OF_HEADS and value == text_config.get("linear_num_value_heads"):
        return VALUE_HEADS
    return value


def watch_a_start(engine, scratch, variables, text_config):
    """Gives the recipes as JSON, in the order in which the start needed them."""
    record = scratch / "record"
    record.write_text("")
    hook = HOOK.format(record=str(record), stand_ins=[str(null_gpu.NO_MACHINE_CODE), str(null_gpu.NO_CUTE_LAUNCHES)])
    (scratch / "sitecustomize.py").write_text(hook)
    env = {"HOME": str(scratch), "XDG_CACHE_HOME": str(scratch), "PYTHONPATH": str(scratch)}
    env |= {"ENGINE_PYTHON": str(engine), "START_MODE": "fast", "ENGINE_FEATURES": "-prebuilt_kernels"}
    job = json.dumps({"input": {"route": "/health"}})
    subprocess.run([*rig.OUR_WORKER, "--test_input", job], env=os.environ | env | variables, check=True)
    return [json.dumps(recipe(line, text_config)) for line in record.read_text().splitlines()]


def main(engine, scratch):
    on_the_card = null_gpu.build(engine, scratch) | {"NULL_GPU": null_gpu.L40S}
    dense = {"MODEL_NAME": str(rig.model_folder(rig.SMOLLM2))}
    common = watch_a_start(engine, scratch, on_the_card | dense, {})

    model_types = defaultdict(set)
    for family, experts in FAMILIES:
        variables = replace(family, text=family.text | experts).write(scratch / "model", layers=4)
        for each in watch_a_start(engine, scratch, on_the_card | variables, family.text):
            model_types[each].add(family.model_type)

    # A family's own come first, as its first pass needs them. The sampler's come last.
    recipes = [
        json.loads(each) | {"model_types": sorted(types)} for each, types in model_types.items() if each not in common
    ]
    recipes += [json.loads(each) for each in dict.fromkeys(common)]
    file = RECIPES / f"{Installation(engine).stored_schema().version}.jsonl"
    file.write_text("".join(f"{json.dumps(each)}\n" for each in recipes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).absolute(), Path(folder))
