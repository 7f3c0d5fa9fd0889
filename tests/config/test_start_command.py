"""An endpoint's start command, which handler.py gets as its arguments."""

import pytest

from tests.support.processes import cli
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.start_command import VARIABLE
from vllm_worker.engine.installation import engine_environment
from vllm_worker.failures import Failure


@pytest.mark.parametrize(
    "command",
    [
        "--model org/named --max-model-len 4096",
        "--model=org/named --max_model_len=4096",
        "org/named --max-model-len 4096",
        "serve org/named --max-model-len 4096",
        "vllm serve org/named --max-model-len 4096",
        "python3 -m vllm.entrypoints.openai.api_server --model org/named --max-model-len 4096",
    ],
)
def test_it_is_read_as_vllm_serve_reads_it(schema, command):
    deployment = read_deployment({VARIABLE: command}, schema)
    assert (deployment.model.name, deployment.options["max_model_len"]) == ("org/named", 4096)
    assert deployment.notes == []


@pytest.mark.parametrize(
    "command",
    [
        "python3 /src/handler.py",
        "python -u handler.py",
        "/start.sh",
        "bash -c 'KEY=s3cret vllm serve org/other'",
        "sleep infinity",
        "KEY=s3cret ./run now",
        "--rp_log_level DEBUG",
        "it's broken",
    ],
)
def test_another_programs_is_passed_over_with_a_warning(schema, command):
    deployment = read_deployment({"MODEL_NAME": "org/model", VARIABLE: command}, schema)
    assert (deployment.model.name, deployment.options) == ("org/model", {})
    (note,) = deployment.notes
    assert note.startswith("Ignoring the start command")
    assert "s3cret" not in note


def test_it_overrules_a_variable_and_says_so_but_not_the_extra_arguments(schema):
    env = {"MODEL_NAME": "org/model", "MAX_NUM_SEQS": "8", "VLLM_EXTRA_ARGS": "--seed 3"}
    deployment = read_deployment(env | {VARIABLE: "--max-num-seqs 9 --seed 4"}, schema)
    assert deployment.options == {"max_num_seqs": 9, "seed": 3}
    assert deployment.notes == ["The start command overrules MAX_NUM_SEQS."]


def test_a_mistyped_flag_in_it_is_named(schema):
    with pytest.raises(Failure, match=r"The start command .*max-model-length"):
        read_deployment({VARIABLE: "--model org/model --max-model-length 9"}, schema)


def test_a_key_in_it_does_not_reach_the_engine(schema):
    assert "s3cret" not in str(engine_environment({VARIABLE: "--api-key s3cret"}, schema))


def test_the_other_commands_still_refuse_what_they_do_not_know():
    done = cli("diagnose", "log.txt", "--nonsense")
    assert done.returncode == 2
    assert "--nonsense" in done.stderr
