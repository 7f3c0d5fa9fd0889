"""A start that does not compile: its norm's numbers, its launches and its graphs."""

import contextlib
import json
import os
import re
import subprocess

import pytest

from benchmarks import families, steps
from tests.cuda import null_gpu
from tests.cuda.test_worker import wait_for
from tests.support import ROOT
from tests.support.endpoint import deployed
from vllm_worker.config import images
from vllm_worker.engine import protocol
from vllm_worker.engine.installation import LAUNCHER, engine_environment
from vllm_worker.fit import variants

pytestmark = pytest.mark.timeout(900)
# Here the fused norm says that it differs. Nothing else can make it, as the null GPU runs no kernel.
WITH_A_NORM_THAT_DIFFERS = """
import torch
torch.logical_not = lambda _, out: out.copy_(torch.ones(out.shape, dtype=torch.bool, device="cpu"))
"""


def test_the_fused_norm_gives_vllms_numbers_in_tritons_interpreter_and_notices_if_not(on_gpu):
    command = [on_gpu["ENGINE_PYTHON"], ROOT / "tests/support/in_engine/norm_against_vllm.py", LAUNCHER]
    env = engine_environment(os.environ | on_gpu | {"TRITON_INTERPRET": "1"}, None)
    found = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
    assert (found["worst"] <= 1.01, found["calls"] > 0, found["with_a_flaw"]) == (True, True, "WrongNumbersError")


@pytest.mark.thorough
def test_the_table_has_what_the_benchmark_measures_and_the_graphs_break_around_attention(engine_python, tmp_path):
    """The rig imports vLLM as the fork server does, before it knows that the graphs are to be breakable."""
    with contextlib.closing(steps.Rig(engine_python, "Ada", tmp_path, verbose=True)) as rig:
        comparison = rig.compare(families.QWEN35.write(tmp_path / "model", layers=4))
    row = json.loads(variants.table_file(rig.schema.version).read_text())["variants"][comparison.variant]

    assert comparison.fast["prompt"]["graphs"] == comparison.plain["prompt"]["graphs"] == 4 + 1
    assert comparison.launch_ratio == row["launch_ratios"]["Ada"] <= variants.MAX_LAUNCH_RATIO
    assert row["needs_fused_norm"]


@pytest.mark.thorough
def test_if_the_fused_norm_differs_on_the_card_it_goes_and_the_start_compiles(on_gpu, entrypoint, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(null_gpu.NO_MACHINE_CODE.read_text() + WITH_A_NORM_THAT_DIFFERS)
    env = families.QWEN35.write(tmp_path / "model", layers=4) | {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    with deployed(on_gpu | env, entrypoint) as endpoint:
        wait_for(endpoint, "Starting torch.compile")
        log = endpoint.worker.log
    assert "Chosen for the start: START_MODE=fast" in log
    assert (log.count("The start failed"), "The fused norm differs" in log) == (1, True)
    assert "fused_norm" not in re.search(r"ENGINE_FEATURES=(\S+)", log)[1]


NEVER_COMPILED = json.loads(variants.table_file(images.DEFAULT.vllm).read_text())["never_compiled"]


@pytest.mark.parametrize(
    "architectures", [["DeepseekV41ForCausalLM"], pytest.param(NEVER_COMPILED, marks=pytest.mark.thorough)]
)
def test_a_forked_engine_has_every_break_that_vllms_source_marks(on_gpu, architectures):
    command = [on_gpu["ENGINE_PYTHON"], ROOT / "tests/support/in_engine/unmarked.py", LAUNCHER, *architectures]
    env = engine_environment(os.environ | on_gpu | {protocol.PIPE_VARIABLE: os.devnull}, None)
    output = subprocess.check_output(command, env=env, text=True)
    results = [json.loads(line) for line in re.findall(r"^RESULT (.*)", output, re.MULTILINE)]
    assert [(name, marks > 0, unmarked) for name, marks, unmarked in results] == [
        (name, True, []) for name in architectures
    ]
