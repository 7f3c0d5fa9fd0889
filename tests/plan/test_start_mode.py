from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import LLAMA3_8B, setup_for
from vllm_worker.plan import report
from vllm_worker.plan.hardware import find_hardware
from vllm_worker.plan.setup import StoredCache
from vllm_worker.plan.start_mode import graph_sizes
from vllm_worker.plan.verdict import fallbacks, make_plan

POD = {"RUNPOD_POD_ID": "a", "WORKER_MODE": "http"}


@pytest.fixture
def setup(tmp_path, schema):
    return lambda card="A40", count=1, **env: setup_for(
        tmp_path, LLAMA3_8B, 15, find_hardware(card, count), schema, **env
    )


@pytest.mark.parametrize(
    ("where", "mode", "reason"),
    [
        ({}, "fast", "serverless"),
        (POD | {"RUNPOD_ENDPOINT_ID": "b"}, "fast", "serverless"),
        ({"count": 2}, "fast", "serverless"),
        ({"card": "H100"}, "fast", "serverless"),
        ({"card": "H100", "count": 2}, "throughput", "fusion"),
        (POD, "throughput", "no serverless"),
    ],
)
def test_auto_chooses_and_says_why(setup, where, mode, reason):
    plan = make_plan(setup(**where))
    (line,) = report.start_lines(setup(**where), plan)

    assert (f"START_MODE={mode}" in line, reason in line) == (True, True)
    assert (plan.options["compilation_config"].get("mode") == 0) == (mode == "fast")
    assert fallbacks(setup(**where), plan)["compilation_config"] == {"compilation_config": None}


def test_a_stored_cache_is_used_with_the_graphs_that_it_was_made_with(setup):
    compiled = make_plan(setup(START_MODE="throughput")).options
    assert make_plan(replace(setup(), stored_cache=StoredCache.WITH_OUR_GRAPHS)).options == compiled
    assert "compilation_config" not in make_plan(replace(setup(), stored_cache=StoredCache.WITH_VLLMS_GRAPHS)).options


def test_the_users_own_word_wins_with_no_warning(setup):
    plan = make_plan(setup(ENFORCE_EAGER="true"))
    assert ("compilation_config" in plan.options, plan.notes) == (False, [])


@given(st.integers(1, 2000), st.integers(1, 2000))
def test_fuzz_few_graphs_cover_every_batch_with_little_padding(concurrency, sequences):
    sizes = graph_sizes(concurrency, sequences)
    assert len(sizes) <= 20
    for batch in range(1, min(sequences, 512) + 1):
        padded = next(size for size in sizes if size >= batch)
        assert padded <= min(sequences, max(batch + 7, 1.5 * batch) if batch <= concurrency else 2 * batch)
