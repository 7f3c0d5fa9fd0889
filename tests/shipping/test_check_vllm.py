import os
from dataclasses import replace

from tests.support.processes import run
from vllm_worker.commands.check_vllm import flag_breaches
from vllm_worker.config.schema import Flag
from vllm_worker.engine.installation import Installation, engine_environment


def test_the_installed_vllm_has_all_that_the_worker_uses(schema):
    assert flag_breaches(schema) == []
    command = Installation.find(os.environ).command("contract", "--model=/model")
    assert "BREACH" not in run(*command, env=engine_environment({}, schema))


def test_a_flag_that_went_or_changed_is_a_breach(schema):
    flags = {name: flag for name, flag in schema.flags.items() if name != "uds"} | {"max_loras": Flag("json")}
    assert flag_breaches(replace(schema, flags=flags)) == [
        "The flag max_loras is json; the worker takes it for int.",
        "The flag uds is gone; the worker takes it for text.",
    ]
