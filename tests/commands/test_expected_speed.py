"""The speed that `smoke --full` measures, and the estimate beside it."""

import json
import re

import pytest

from tests.support.models import LLAMA3_8B, write_files
from vllm_worker.cost.expected_speed import expected_speed
from vllm_worker.cost.speed import Load
from vllm_worker.endpoint.full_smoke import tokens_per_s


@pytest.mark.parametrize(
    ("arrivals", "rate"),
    [([(5.0, 0), (9.0, 1), (9.5, 20), (11.0, 80), (12.0, 0)], 50), ([(9.0, 512), (9.1, 0)], None)],
)
def test_the_wait_for_the_first_token_and_for_the_end_do_not_count(arrivals, rate):
    assert tokens_per_s(arrivals) == rate


def test_the_estimate_is_fits_own_for_the_workers_cards(tmp_path, command):
    model = str(write_files(tmp_path / "model", {"config.json": json.dumps(LLAMA3_8B).encode()}))
    load = ("--input-tokens", "8", "--output-tokens", "512")
    planned = json.loads(command("fit", model, "--gpu", "A40", "--gpus", "2", *load, "--json").out)
    reported = {"model_name": model, "gpu": "NVIDIA A40", "tensor_parallel_size": "2"}

    said = expected_speed(reported, Load(input_tokens=8, output_tokens=512))
    assert int(re.match(r"fit estimates (\d+) \(\d+ to \d+\)", said)[1]) == round(1000 / planned["speed"]["token_ms"])


@pytest.mark.parametrize(
    ("reported", "reason"),
    [({}, "does not say"), ({"model_name": "/runpod-volume/x", "gpu": "NVIDIA A40"}, "no estimate")],
)
def test_without_an_estimate_it_says_why(reported, reason):
    assert reason in expected_speed(reported, Load())
