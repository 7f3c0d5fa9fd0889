"""The image with the newest vLLM, on a null GPU."""

import re

import pytest

from tests.cuda.checkpoints import DENSE, write_checkpoint
from tests.cuda.test_worker import (
    EAGER,
    deprecations_in,
    planned_and_measured_gib,
    wait_for,
    wait_for_the_second_engine,
)
from tests.support import CUDA_FEATURES
from tests.support.endpoint import completion, deployed
from tests.support.processes import run

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    ("asked", "on"),
    [("all", ", ".join(CUDA_FEATURES)), pytest.param("none", "none", marks=pytest.mark.thorough)],
    ids=["all", "none"],
)
def test_it_starts_and_survives_a_kernel_fault(on_gpu, entrypoint, varied, tmp_path, asked, on):
    env = {"ENGINE_FEATURES": asked, "START_MODE": "fast", "MAX_JOB_REPLAYS": "0"}
    with deployed(on_gpu | varied | env | {"NULL_GPU_FAULT_FILE": str(tmp_path / "fault")}, entrypoint) as endpoint:
        wait_for(endpoint, "Ready after")
        assert re.findall(r"The feature .* steps aside.*|The start failed.*", endpoint.worker.log) == []
        assert f"Features: {on}" in endpoint.worker.log
        assert "Graph capturing finished" in endpoint.worker.log
        assert deprecations_in(endpoint.worker.log) == []
        (tmp_path / "fault").touch()
        failure = endpoint.failure(completion())
        assert (failure["code"], failure["retryable"]) == ("gpu_fault", True)
        wait_for_the_second_engine(endpoint)


@pytest.mark.thorough
def test_the_plan_agrees_with_torchs_allocations(on_gpu, entrypoint, smollm2_folder, tmp_path):
    with deployed(on_gpu | EAGER | write_checkpoint(tmp_path, DENSE, smollm2_folder), entrypoint) as endpoint:
        wait_for(endpoint, "Ready after")
        log = endpoint.worker.log
    planned, measured = planned_and_measured_gib(log, "weights")
    assert planned == pytest.approx(measured, rel=0.03)
    planned, measured = planned_and_measured_gib(log, "KV cache")
    assert planned == pytest.approx(measured, abs=1)


@pytest.mark.thorough
def test_every_recipe_of_a_kernel_builds(image):
    command = image.root / "opt/worker/bin/vllm-worker"
    built = run(command, "build-kernels", "--architectures", "89", "--vocabularies", "49152", env=image.env)
    assert re.search(r"Built (\d+) of \1 ", built)
