"""The Hub's form and tests, by the rules of RunPod's publishing guide."""

import json
import re

import pytest

from builder.generate import generated
from tests.support import ROOT
from tests.support.image import form_defaults
from tests.support.models import case_for
from vllm_worker.config import images
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import SHIPPED_VLLM_VERSION, shipped_schema
from vllm_worker.config.settings import VARIABLES
from vllm_worker.fit.hardware import POOLS, empty_cards, find_hardware
from vllm_worker.fit.verdict import make_plan

HUB, TESTS = (json.loads((ROOT / ".runpod" / name).read_text()) for name in ("hub.json", "tests.json"))
FIELDS = {field["key"]: field["input"] for field in HUB["config"]["env"]}
PRESETS = json.loads((ROOT / "builder/presets.json").read_text())


def test_generated_files_are_current():
    assert [path.name for path, text in generated().items() if path.read_text() != text] == [], "run make generate"


def test_the_listing_is_valid():
    config = HUB["config"]
    assert HUB["title"] and HUB["description"] and (ROOT / ".runpod/README.md").read_text()
    assert (HUB["type"], HUB["category"], config["runsOn"], config["gpuCount"]) == ("serverless", "language", "GPU", 1)
    assert config["containerDiskInGb"] > 0
    assert {entry for entry in config["gpuIds"].split(",") if entry[0] != "-"} <= {pool.id for pool in POOLS}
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


@pytest.mark.parametrize("preset", PRESETS, ids=lambda preset: preset["model"])
def test_each_preset_fits_every_card_that_the_form_allows_and_none_is_a_slice(preset, tmp_path):
    entries = HUB["config"]["gpuIds"].split(",")
    cards = [card for pool in POOLS if pool.id in entries for card in pool.cards if f"-{card.runpod_id}" not in entries]
    assert len(cards) == 4
    for card in cards:
        case = case_for(tmp_path, preset["config"], preset["checkpoint_gib"], empty_cards(card, 1), shipped_schema())
        plan = make_plan(case.with_options(preset.get("options", {})))
        assert (plan.failure, card.is_slice) == (None, False)
        assert plan.max_model_len >= 8000 or preset["task"] == "Speech to text"


def test_a_preset_that_chats_answers_without_thinking(schema):
    chatting = [preset["defaults"] for preset in HUB["config"]["presets"] if "REASONING_PARSER" in preset["defaults"]]
    arguments = [
        read_deployment(form_defaults() | env, schema).options["default_chat_template_kwargs"] for env in chatting
    ]
    assert [each["enable_thinking"] for each in arguments] == [False] * 3
