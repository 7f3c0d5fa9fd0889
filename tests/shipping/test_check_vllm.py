import os
import re
from dataclasses import replace

import pytest

from tests.support import ROOT
from tests.support.processes import run
from vllm_worker.commands.check_vllm import flag_breaches
from vllm_worker.config.front_end import SWITCHES, FrontEnd
from vllm_worker.config.schema import Flag
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.fit.parser_choice import TAKE_ALL_FOR_THOUGHT
from vllm_worker.fit.parsers import HARMLESS_TOOL_PARSERS
from vllm_worker.inside.features import Hook, StepAsideError
from vllm_worker.jobs import routes


def test_the_installed_vllm_has_all_that_the_worker_uses(schema):
    assert (flag_breaches(schema), schema.gaps) == ([], ())


def test_a_flag_that_went_or_changed_is_a_breach(schema):
    flags = {name: flag for name, flag in schema.flags.items() if name != "uds"} | {"max_loras": Flag("json")}
    assert flag_breaches(replace(schema, flags=flags)) == [
        "The flag max_loras is json; the worker takes it for int.",
        "The flag uds is gone; the worker takes it for text.",
    ]


@pytest.mark.parametrize("hook", [Hook("json", "gone"), Hook("no_such_module", "dumps"), Hook("json", "dumps", ("x",))])
def test_a_hook_whose_target_has_moved_is_noticed(hook):
    Hook(("no_such_module", "json"), "dumps", ("obj",)).check()
    with pytest.raises(StepAsideError):
        hook.check()


def test_every_route_of_vllms_is_served_or_has_a_switch():
    (entrypoints,) = Installation.find(os.environ).python.parents[1].glob("lib/*/site-packages/vllm/entrypoints")
    source = "".join(path.read_text() for path in entrypoints.rglob("*.py"))
    mounted = set(re.findall(r"""@\w+\.(?:get|post|put|delete|api_route|websocket)\(\s*"(/[^"]*)""", source))
    assert len(mounted) > 60
    everything_on = FrontEnd(SWITCHES)
    opened = {route for route in mounted if everything_on.opens(re.sub(r"\{\w+\}", "a", route), over_http=True)}
    # The worker answers /ping itself, and passes no WebSocket on. The other two are of vLLM's other servers.
    assert mounted - opened - routes.METHODS.keys() == {"/ping", "/v1/realtime", "/ready", "/readyz"}


def test_the_parsers_do_to_a_plain_request_what_the_worker_takes_them_to(schema, smollm2_folder):
    script = ROOT / "tests/support/in_engine/try_parsers.py"
    command = (Installation.find(os.environ).python, script, smollm2_folder, *HARMLESS_TOOL_PARSERS, "qwen3_coder")
    output = run(*command, env=engine_environment({}, schema))
    assert re.findall("CHANGES (.*)", output) == ["qwen3_coder"]
    assert sorted(re.findall("TAKES ALL (.*)", output)) == sorted(TAKE_ALL_FOR_THOUGHT)
