"""What only a real card can show. It needs no vLLM and no model: only torch, in the Python at TORCH_PYTHON."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.processes import wait_until
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.engine import protocol
from vllm_worker.engine.diagnosis.causes import Evidence, diagnose_death
from vllm_worker.engine.diagnosis.remedies import CurrentSettings
from vllm_worker.engine.diagnosis.tracebacks import read_traceback
from vllm_worker.engine.installation import LAUNCHER
from vllm_worker.fit.probe import probe
from vllm_worker.units import GIB


def command(what):
    return [os.environ["TORCH_PYTHON"], Path(__file__).with_name("on_the_card.py"), LAUNCHER, what]


def probed():
    return probe(replace(WITHOUT_ENGINE, device="cuda"), os.environ)


def test_the_probe_sees_what_cuda_sees():
    name, count, capability, total_bytes = json.loads(subprocess.check_output(command("describe")))
    hardware = probed()
    assert (hardware.name, hardware.count, hardware.capability) == (name, count, capability)
    assert hardware.total_bytes == pytest.approx(total_bytes, rel=0.005)


def test_a_fork_can_use_the_card_exactly_when_the_fork_server_thinks_so():
    assert json.loads(subprocess.check_output(command("fork_twice"))) == [[False, True], [True, False]]


@pytest.mark.parametrize(
    ("what", "code", "words"),
    [("run_out_of_memory", "gpu_out_of_memory", "it asked for"), ("write_to_nowhere", "gpu_fault", "CUDA fault")],
)
def test_a_real_error_is_diagnosed_from_its_report_and_from_the_log(tmp_path, what, code, words):
    env = os.environ | {protocol.PIPE_VARIABLE: str(tmp_path / "messages")}
    log = subprocess.run(command(what), env=env, capture_output=True, text=True).stderr
    reported = protocol.decode((tmp_path / "messages").read_text()).error
    for error in (reported, read_traceback(log.splitlines(), was_ready=True)):
        failure = diagnose_death(Evidence(was_ready=True, errors=[error]), CurrentSettings())
        assert (failure.code, words in failure.message) == (code, True)


def test_the_fused_norm_gives_the_formulas_numbers():
    output = subprocess.check_output(
        [os.environ["TORCH_PYTHON"], Path(__file__).with_name("norms.py"), LAUNCHER, "cuda"]
    )
    assert json.loads(output) == {"differ": [], "notices_a_flaw": True}


def test_memory_comes_back_after_a_kill():
    free_bytes = probed().free_bytes
    with subprocess.Popen(command("hold_memory"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            held_bytes = int(holder.stdout.readline())
            assert probed().free_bytes <= free_bytes - held_bytes
        finally:
            holder.kill()
    assert wait_until(lambda: probed().free_bytes > free_bytes - GIB // 4, 10)  # as long as a restart waits
