import re

import pytest

from tests.support.front_end import HONOURED_BY_THE_WORKER, HONOURED_BY_VLLM
from vllm_worker.config import front_end, images
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.front_end import read_front_end
from vllm_worker.engine.installation import engine_environment

LISTS = [
    HONOURED_BY_VLLM,
    HONOURED_BY_THE_WORKER,
    " ".join(front_end.WITHOUT_EFFECT.values()).split(),
    [switch.variable for switch in front_end.SWITCHES],
]


def variables_of_the_front_end(vllm_folder):
    folders = ("entrypoints", "renderers", "multimodal/media", "tool_parsers", "parser", "plugins")
    files = [vllm_folder / "connections.py", *(file for name in folders for file in (vllm_folder / name).rglob("*.py"))]
    return {name for file in files for name in re.findall(r"envs\.(VLLM_\w+)", file.read_text())}


def not_in_exactly_one_list(names):
    listed = [name for each in LISTS for name in each]
    return [name for name in sorted(names) if listed.count(name) != 1]


def test_every_flag_and_variable_of_vllms_front_end_is_in_exactly_one_list(schema):
    flags = {
        name.upper()
        for image in (images.DEFAULT, images.NEXT)
        for name, flag in image.flags.items()
        if flag.get("group") == "Frontend"
    }
    variables = variables_of_the_front_end(schema.vllm_folder)
    assert min(len(flags), len(variables)) > 40
    assert not_in_exactly_one_list(flags | variables) == []


def notes(schema, **env):
    return read_deployment({"MODEL_NAME": "org/model"} | env, schema).notes


@pytest.mark.parametrize("variable", LISTS[2])
def test_a_setting_without_effect_is_named_with_its_reason(schema, variable):
    if variable.lower() in schema.flags or variable.startswith("VLLM_"):
        (note,) = notes(schema, **{variable: "1"})
        assert note.startswith(f"Ignoring {variable}: ")
    assert not any("Ignoring" in note for note in notes(schema, **{variable: "0"}))


def test_also_as_a_flag(schema):
    assert "Ignoring SSL_CERTFILE: " in notes(schema, VLLM_EXTRA_ARGS="--ssl-certfile a.pem")[0]


@pytest.mark.parametrize("typed", ['["https://a.example"]', "https://a.example", "['https://a.example']"])
def test_origins_as_people_type_them(schema, typed):
    deployment = read_deployment({"MODEL_NAME": "org/model", "ALLOWED_ORIGINS": typed}, schema)
    assert deployment.options["allowed_origins"] == '["https://a.example"]'
    assert read_front_end(deployment.env).allowed_origins == ["https://a.example"]


def test_a_switch_reaches_vllm_as_it_reads_it():
    assert engine_environment({"VLLM_SERVER_DEV_MODE": "True"}, None)["VLLM_SERVER_DEV_MODE"] == "1"


@pytest.mark.parametrize(
    "path", ["/v1/load_lora_adapter", "/v1/./load_lora_adapter", "/a/../sleep", "/%73leep", "//sleep"]
)
def test_middleware_opens_its_own_routes_and_none_of_vllms(path):
    with_middleware = read_front_end({"MIDDLEWARE": "a.b"})
    assert with_middleware.opens("/own/route", over_http=True)
    assert not with_middleware.opens(path, over_http=True)
