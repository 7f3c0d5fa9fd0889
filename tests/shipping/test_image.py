"""The image, built on the CPU engine. tests/cuda builds it on the official one, in every run."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support import ROOT
from tests.support.endpoint import completion, deployed
from tests.support.hub import Repo
from tests.support.image import DOCKERFILE, build_image, form_defaults
from tests.support.processes import run
from vllm_worker.config import images
from vllm_worker.engine.installation import Installation


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = build_image(tmp_path_factory.mktemp("image"), Installation.find(os.environ).python)
    yield image
    shutil.rmtree(image.root)


def test_the_dockerfile_passes_its_linter():
    assert run("hadolint", ROOT / "Dockerfile") == ""


@pytest.mark.thorough
def test_the_image_has_plugins_bytecode_and_a_filled_registry_cache(image):
    installation = Installation.find(image.env)
    assert {"bitsandbytes", "gguf"} <= installation.stored_schema().quantizations
    assert list((installation.home / "modelinfos").glob("*LlamaForCausalLM*"))
    assert list(image.root.glob("opt/worker/lib/*/site-packages/vllm_worker/__pycache__/cli.*"))


@pytest.mark.thorough
def test_the_bitsandbytes_plugin_serves_on_this_vllm(image, smollm2_folder):
    with deployed(image.env | {"MODEL_NAME": str(smollm2_folder), "LOAD_FORMAT": "bitsandbytes"}) as endpoint:
        assert endpoint.output(completion("1, 2, 3, 4, 5,", max_tokens=2))["choices"][0]["text"] == " 6"
        assert "quantization=bitsandbytes" in endpoint.worker.log


@pytest.mark.thorough
def test_without_a_model_nothing_is_baked(image):
    image.run_step("bake.sh", MODEL_NAME="", BAKED_MODEL_DIR=str(image.root / "nothing"))
    assert not (image.root / "nothing").exists()


@pytest.mark.thorough
def test_a_baked_model_answers_the_hubs_tests_on_the_forms_defaults_with_no_network(image, hub, smollm2_folder):
    env, tests = form_defaults(), json.loads((ROOT / ".runpod/tests.json").read_text())
    env |= {pair["key"]: pair["value"] for pair in tests["config"]["env"]} | {"HF_ENDPOINT": hub.url}
    name = env["MODEL_NAME"]
    hub.repos[name] = Repo({file.name: file.read_bytes() for file in smollm2_folder.iterdir()}, gated=True)

    (secret := image.root / "run/secrets/HF_TOKEN").parent.mkdir(parents=True)
    secret.write_text(hub.token + "\n")
    arguments = dict(re.findall(r'^ARG (\w+)="(.*)"', DOCKERFILE, re.MULTILINE)) | {"MODEL_NAME": name}
    assert hub.token not in image.run_step("bake.sh", **arguments, HF_ENDPOINT=hub.url, HOME=str(image.root / "home"))
    secret.unlink()
    assert subprocess.run(["grep", "-rqF", hub.token, image.root]).returncode == 1

    hub.requests.clear()
    with deployed(env | image.env, image.words(r"ENTRYPOINT \[(.*)\]")) as endpoint:
        outputs = [endpoint.output(test["input"]) for test in tests["tests"]]
        assert f"Weights are in {image.root}/baked-model" in endpoint.worker.log
    assert [output.get("model") or output["data"][0]["id"] for output in outputs] == [name] * len(outputs)
    assert hub.requests == []


def test_the_lines_that_the_manual_says_to_edit_are_in_the_dockerfile():
    rows = re.findall(r"\| `(ARG [^`]+)` \| `(ARG [^`]+)` \|", (ROOT / "docs/deploying.md").read_text())
    assert len(rows) == 3
    assert {old for old, _ in rows} <= set(DOCKERFILE.splitlines())
    assert f"ARG VLLM_VERSION=v{images.NEXT.vllm}" in {new for _, new in rows}
