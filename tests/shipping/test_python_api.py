"""The Python names that the manual shows."""

import sys

from tests.support.processes import run

DOCUMENTED = """
from vllm_worker.cli import main
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import shipped_schema
from vllm_worker.engine.diagnosis import diagnose_log
from vllm_worker.failures import CODES, Code, Failure
from vllm_worker.fit.advice import advised_plan
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.model.parts import find_parts


def verdict(model: str) -> str:
    deployment = read_deployment({"MODEL_NAME": model}, shipped_schema())
    case = Case.of(deployment, find_parts(deployment).metadata, find_hardware("A40", 1), shipped_schema())
    return advised_plan(case=case).verdict


failure: Failure | None = diagnose_log("torch.OutOfMemoryError: CUDA out of memory")
assert failure and failure.code == "gpu_out_of_memory" and callable(main)
assert CODES["engine_dead"].status == Failure(Code.ENGINE_DEAD, "It died.", "Retry.").status == 503
"""


def test_the_documented_api_runs_and_resolves_for_a_type_checker(tmp_path):
    (tmp_path / "program.py").write_text(DOCUMENTED)
    run(sys.executable, "program.py", cwd=tmp_path)
    assert "Success" in run("mypy", "--strict", "program.py", cwd=tmp_path)
