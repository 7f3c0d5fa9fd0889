"""vLLM's own variables take the spellings of all others."""

import json
import os

import pytest

from tests.support.front_end import HONOURED_BY_THE_WORKER
from tests.support.processes import run
from vllm_worker.config import vllm_variables
from vllm_worker.config.deployment import read_deployment
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.failures import Failure

SWITCH_KINDS = (vllm_variables.SWITCH, vllm_variables.LENIENT_SWITCH, vllm_variables.LENIENT_WORD)
# It loads vLLM's list alone, which takes no time.
READ_BY_VLLM = """
import importlib.util, json, runpy, sys
folder = importlib.util.find_spec("vllm").submodule_search_locations[0]
readers = runpy.run_path(f"{folder}/envs.py")["environment_variables"]
print(json.dumps({name: readers[name]() for name in sys.argv[1:]}))
"""


def read(schema, **env):
    return read_deployment({"MODEL_NAME": "org/model"} | env, schema)


@pytest.mark.parametrize(("typed", "meant"), [("True", True), (' "yes" ', True), ("false", False), ("OFF", False)])
def test_vllm_reads_each_of_its_switches_as_it_was_meant(schema, typed, meant):
    switches = [name for name, kind in schema.variables.items() if kind in SWITCH_KINDS]
    env = engine_environment(dict.fromkeys(switches, typed), schema)
    passed_on = [name for name in switches if name in env and name not in HONOURED_BY_THE_WORKER]
    assert len(passed_on) > 80
    printed = run(Installation.find(os.environ).python, "-c", READ_BY_VLLM, *passed_on, env=env)
    assert json.loads(printed.splitlines()[0]) == dict.fromkeys(passed_on, meant)


@pytest.mark.parametrize("variable", ["VLLM_USE_DEEP_GEMM", "VLLM_MAX_N_SEQUENCES"])
def test_a_value_on_which_vllm_would_die_is_named_before_the_start(schema, variable):
    with pytest.raises(Failure, match=variable):
        read(schema, **{variable: "perhaps"})


def test_a_value_that_vllm_takes_for_false_is_only_a_warning(schema):
    (note,) = read(schema, VLLM_ALLOW_LONG_MAX_MODEL_LEN="perhaps").notes
    assert "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in note


@pytest.mark.parametrize("variable", ["FINGERPRINT_MODE", "MAMBA_CACHE_MODE"])
def test_none_stands_where_it_is_a_choice(schema, variable):
    assert read(schema, **{variable: " None "}).options == {variable.lower(): "none"}


def test_modelscope_is_refused_unless_nothing_is_downloaded(schema):
    with pytest.raises(Failure, match="VLLM_USE_MODELSCOPE"):
        read(schema, VLLM_USE_MODELSCOPE="true")
    assert read(schema, VLLM_USE_MODELSCOPE="true", MODEL_NAME="/models/mine").model.is_path
