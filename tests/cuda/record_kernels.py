"""Writes down which Triton kernels vLLM builds at a start, by watching one on the null GPU. For a new vLLM release.

make images runs it for each image: python -m tests.cuda.record_kernels ENGINE_PYTHON
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import rig
from tests.cuda import null_gpu
from vllm_worker.engine.installation import Installation
from vllm_worker.inside.features.prebuilt_kernels import RECIPES, VOCABULARY

HOOK = """
import triton
def note(**call):
    with open({record!r}, "a") as file:
        print(call["compile"]["specialization_data"], file=file)
triton.knobs.runtime.jit_cache_hook = note
"""


def recipe(line: str) -> dict[str, object]:
    """What Triton derives from the card is left out, so that one recipe serves all cards."""
    call = json.loads(line)
    names = list(call["signature"])
    values = {names[index]: value for (index,), value in zip(call["constant_keys"], call["constant_vals"], strict=True)}
    aligned = [names[index] for (index,), hints in zip(call["attrs_keys"], call["attrs_vals"], strict=True) if hints]
    return {
        "kernel": call["name"],
        "signature": call["signature"],
        "constants": {name: VOCABULARY if name == "VOCAB_SIZE" else value for name, value in values.items()},
        "hinted": [names[index] for (index,) in call["attrs_keys"]],
        "aligned": aligned,
        "options": {
            name: call["options"][name] for name in ("num_warps", "num_stages", "debug", "instrumentation_mode")
        },
    }


def write(record: Path, version: str) -> None:
    recipes = {json.dumps(recipe(line)) for line in record.read_text().splitlines()}
    (RECIPES / f"{version}.jsonl").write_text("".join(f"{line}\n" for line in sorted(recipes)))


def main(engine: Path) -> None:
    with tempfile.TemporaryDirectory() as home:
        record = Path(home) / "record"
        (Path(home) / "sitecustomize.py").write_text(HOOK.format(record=str(record)))
        env = {"HOME": home, "XDG_CACHE_HOME": home, "PYTHONPATH": home, "ENGINE_PYTHON": str(engine)}
        env |= null_gpu.build(engine, Path(home)) | {"MODEL_NAME": str(rig.model_folder(rig.SMOLLM2))}
        job = json.dumps({"input": {"route": "/health"}})
        subprocess.run(
            [*rig.OUR_WORKER, "--test_input", job], env=os.environ | env | {"START_MODE": "fast"}, check=True
        )
        write(record, Installation(engine).stored_schema().version)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
