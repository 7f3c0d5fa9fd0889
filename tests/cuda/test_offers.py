"""What the worker knows of an image's vLLM, held to that vLLM itself. tests/next runs these on the newer image."""

import re

import pytest

from tests.config.test_front_end import not_in_exactly_one_list, variables_of_the_front_end
from tests.support import ROOT
from tests.support.processes import run
from vllm_worker.commands.check_vllm import flag_breaches
from vllm_worker.config import images
from vllm_worker.config.front_end import SWITCHES, FrontEnd
from vllm_worker.config.schema import image_schema
from vllm_worker.engine.installation import Installation
from vllm_worker.fit import parsers
from vllm_worker.jobs import routes

pytestmark = pytest.mark.timeout(900)
ALL_ROUTES_ON = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_ENABLE_COHERE_API": "1"}
FLAGS_FOR_ROUTES = ["--enable-scale-out", "--enable-sleep-mode", "--enable-tokenizer-info-endpoint"]
NOT_PASSED_ON = {"/ping", "/v1/realtime"}  # docs/jobs.md lists them among the differences


@pytest.fixture(scope="module")
def installed(image):
    return Installation.find(image.env).stored_schema()


@pytest.fixture(scope="module")
def described(installed):
    found = [each for each in (images.DEFAULT, images.NEXT) if each.vllm == installed.version]
    assert found, "run make images"
    return found[0]


def is_served(path):
    with_every_switch = FrontEnd(switches=SWITCHES)
    return routes.usual_route(path) or with_every_switch.opens(path, over_http=True)


def test_every_route_and_setting_of_its_front_end_is_served_or_explained(image, installed):
    script = ROOT / "tests/support/in_engine/list_routes.py"
    env = ALL_ROUTES_ON | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    listed = run(image.env["ENGINE_PYTHON"], script, *FLAGS_FOR_ROUTES, env=env)
    paths = {re.sub(r"\{.*?\}", "id", path) for path in re.findall(r"^ROUTE (\S+)", listed, re.MULTILINE)}
    flags = {name.upper() for name, flag in installed.flags.items() if flag.group == "Frontend"}

    unserved = {path for path in paths if not is_served(path)}
    unlisted = not_in_exactly_one_list(flags | variables_of_the_front_end(installed.vllm_folder))
    assert {routes.CHAT, "/sleep"} <= paths
    assert (unserved, unlisted) == (NOT_PASSED_ON, [])


def test_it_has_all_that_the_worker_uses(installed):
    assert [*flag_breaches(installed), *installed.gaps] == []
    assert {"bitsandbytes", "gguf"} <= installed.quantizations


def test_fit_and_deploy_know_this_release(installed, described):
    assert installed.flags.keys() == described.flags.keys(), "run make images"
    assert sorted(installed.architectures) == described.architectures
    assert installed.variables == described.variables
    shipped = image_schema(described)
    for kind in ("tool_parsers", "reasoning_parsers", "quantizations", "reasoning_tokens"):
        assert getattr(installed, kind) == getattr(shipped, kind)
    assert {"awq", "fp8"} <= shipped.least_capabilities.keys()
    assert shipped.least_capabilities.items() <= installed.least_capabilities.items()  # which has the plugins' too


def test_every_parser_of_its_recipes_can_be_chosen_and_no_rule_contradicts_one(installed, described):
    """vLLM 0.32 ships no recipes, so it is held to those of the newer image."""
    recipes = described.parsers or images.NEXT.parsers
    recipes = {name: found for name, found in recipes.items() if name in installed.architectures}
    offered = installed.tool_parsers | installed.reasoning_parsers
    assert len(recipes) > 30
    for architecture, names in recipes.items():
        chosen = parsers.by_recipe(architecture) or parsers.by_family(architecture)
        if chosen is None:  # the model's template decides
            assert set(names) <= parsers.known_parsers(), architecture
            continue
        for ours, vllms in zip((chosen.tool, chosen.reasoning), names, strict=True):
            assert ours is None or ours in offered, architecture
            assert not (ours and vllms and parsers.contradicts(ours, vllms)), architecture
