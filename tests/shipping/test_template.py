"""The Hub's form and tests, by the rules of RunPod's publishing guide."""

import json
import re

from builder.generate import generated
from tests.support import ROOT
from tests.support.image import form_defaults
from vllm_worker.config import images
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import SHIPPED_VLLM_VERSION
from vllm_worker.config.settings import VARIABLES
from vllm_worker.fit.hardware import POOLS, find_hardware

HUB, TESTS = (json.loads((ROOT / ".runpod" / name).read_text()) for name in ("hub.json", "tests.json"))
FIELDS = {field["key"]: field["input"] for field in HUB["config"]["env"]}


def test_generated_files_are_current():
    assert [path.name for path, text in generated().items() if path.read_text() != text] == [], "run make generate"


def test_the_listing_is_valid():
    config = HUB["config"]
    assert HUB["title"] and HUB["description"] and (ROOT / ".runpod/README.md").read_text()
    assert (HUB["type"], HUB["category"], config["runsOn"], config["gpuCount"]) == ("serverless", "language", "GPU", 1)
    assert config["containerDiskInGb"] > 0
    assert set(config["gpuIds"].split(",")) <= {pool.id for pool in POOLS}
    assert all(test["name"] and test["input"] and test["timeout"] >= 300_000 for test in TESTS["tests"])
    assert find_hardware(TESTS["config"]["gpuTypeId"], 1)


def test_the_form_is_short_and_explains_itself(schema):
    assert [key for key, field in FIELDS.items() if not field["advanced"]] == list(FIELDS)[:2]
    assert list(FIELDS)[:2] == ["MODEL_NAME", "HF_TOKEN"]
    assert all(field["description"].endswith(".") for field in FIELDS.values())
    assert [key for key in FIELDS if not (key.lower() in schema.flags or key in VARIABLES)] == ["RUNPOD_INIT_TIMEOUT"]


def test_no_default_overrides_the_planner_or_vllm(schema):
    form, bare = (read_deployment(env | {"MODEL_NAME": "org/model"}, schema) for env in (form_defaults(), {}))
    assert (form.settings, form.options) == (bare.settings, {"tool_call_parser": "auto", "reasoning_parser": "auto"})


def test_every_choice_of_the_form_is_one_that_the_worker_takes(schema):
    for key, field in FIELDS.items():
        for value in [option["value"] for option in field.get("options", ())] + [field.get("trueValue", "")]:
            assert read_deployment({key: value, "MODEL_NAME": "org/model"}, schema).notes == []


def test_the_presets_set_only_fields_of_the_form():
    assert all(preset["defaults"].keys() <= FIELDS.keys() for preset in HUB["config"]["presets"])


def test_the_image_has_the_tested_vllm_and_the_allowed_cuda(schema):
    (version,) = re.findall(r"ARG VLLM_VERSION=v(\S+)", (ROOT / "Dockerfile").read_text())
    assert version == SHIPPED_VLLM_VERSION == schema.version
    for allowed in (HUB["config"]["allowedCudaVersions"], TESTS["config"]["allowedCudaVersions"]):
        assert min(allowed) == images.DEFAULT.cuda
