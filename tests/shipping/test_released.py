"""Programs that were written against a released version keep working."""

import asyncio
import pkgutil
import sys
from pathlib import Path

import pytest

from tests.support.models import LLAMA3_8B, card, setup_for
from tests.support.processes import run

# On each line, a module of version 0.1 and its public names.
RELEASED = [line.split() for line in Path(__file__).with_name("released_names.txt").read_text().splitlines()]
DOCUMENTED = """
from vllm_worker.cli import main
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import shipped_schema
from vllm_worker.engine.diagnosis import diagnose_log
from vllm_worker.failures import CODES, Failure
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
assert CODES["engine_dead"].status == Failure("engine_dead", "It died.", "Retry.").status == 503
"""


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line[0])
def test_every_released_name_is_there(line):
    module, *names = line
    for name in names:
        owner, _, member = name.rpartition(".")
        holder = pkgutil.resolve_name(f"{module}:{owner}")
        assert hasattr(holder, member) or member in getattr(holder, "__annotations__", ()), name


def test_the_documented_api_runs_and_resolves_for_a_type_checker(tmp_path):
    (tmp_path / "program.py").write_text(DOCUMENTED)
    run(sys.executable, "program.py", cwd=tmp_path)
    assert "Success" in run("mypy", "--strict", "program.py", cwd=tmp_path)


def test_parameters_are_taken_under_their_old_names(tmp_path):
    from vllm_worker.engine.recovery import Caution, after_death, safer_options
    from vllm_worker.fit.budget import Batch
    from vllm_worker.fit.plan import make_plan

    from vllm_worker.failures import Failure

    caution = after_death(caution=Caution(), failure=Failure("gpu_out_of_memory", "", ""))
    assert safer_options({}, caution=caution, batch=Batch(2048, 256)) == {"gpu_memory_utilization": 0.88}
    assert make_plan(case=setup_for(tmp_path, LLAMA3_8B, 15, card(44))).verdict == "fits"


async def test_the_old_classes_take_their_old_fields():
    from vllm_worker.engine.gate import Gate, Ticket
    from vllm_worker.engine.launcher import Engine
    from vllm_worker.engine.recovery import Caution, after_failed_start

    from vllm_worker.failures import Failure

    assert Caution(0, False, False, True).features(("fork", "resume")) == ("resume",)
    killed = Failure("engine_dead", "", "", {"signal": "SIGKILL"})
    second_try = after_failed_start(caution=Caution(spawn=True), failure=killed)
    assert (second_try.spawn, after_failed_start(second_try, killed)) == (True, None)
    assert Engine(None, None, None, True, True).parses_reasoning

    gate, tickets = Gate(), [Ticket(), Ticket([1], True)]
    entering = [asyncio.create_task(gate.enter(ticket)) for ticket in tickets]
    await asyncio.sleep(0)
    gate.open()
    assert (gate.inside, gate.is_isolating) == ({tickets[1]}, True)
    gate.leave(tickets[1])
    await asyncio.gather(*entering)
