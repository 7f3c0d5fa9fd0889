"""Real outputs of TRL and PEFT. The worker's prompt and reply are those of Transformers, or it refuses at once."""

import json
import os

import pytest

from tests.support import ROOT
from tests.support.endpoint import chat, deployed
from tests.support.manual import guide
from tests.support.processes import cli, run
from vllm_worker.config.deployment import read_deployment
from vllm_worker.engine.installation import Installation
from vllm_worker.failures import Failure
from vllm_worker.model.parts import find_parts

ATTACHED = ["plain", "rslora", "rank_pattern", "alpha_pattern", "some_layers", "embeddings", "lm_head"]
MOST_NOISE = 0.001  # of a logprob; both compute in float32


@pytest.fixture(scope="module")
def outputs(smollm2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    env = {"PYTHONPATH": str(ROOT / ".venv-trainers"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    run(
        Installation.find(os.environ).python, ROOT / "tests/support/in_engine/train.py", smollm2_folder, folder, env=env
    )
    return folder


@pytest.fixture(scope="module")
def of_transformers(outputs):
    return json.loads((outputs / "answers.json").read_text())


def answer(endpoint, **fields):
    reply = endpoint.output(chat("Who are you?", max_tokens=8, return_token_ids=True, logprobs=True, **fields))
    (choice,) = reply["choices"]
    logprob = pytest.approx(choice["logprobs"]["content"][0]["logprob"], abs=MOST_NOISE)
    return {"prompt": reply["prompt_token_ids"], "reply": choice["token_ids"], "logprob": logprob}


def test_an_adapter_answers_every_request_with_its_own_template_and_end_token(outputs, of_transformers):
    name = str(outputs / "run/checkpoint-10")
    assert len(of_transformers["trl"]["reply"]) < 8
    with deployed({"MODEL_NAME": name}) as endpoint:
        assert answer(endpoint) == answer(endpoint, model=name) == of_transformers["trl"]
        assert [model.id for model in endpoint.openai.models.list()] == [name]
        assert cli("smoke", endpoint.url).returncode == 0


def test_a_merge_ends_where_its_template_ends_a_turn_whatever_lies_beside_it(outputs, of_transformers):
    with deployed({"MODEL_NAME": str(outputs / "merged")}) as endpoint:
        assert answer(endpoint) == of_transformers["trl"]


def test_each_kind_of_adapter_gives_pefts_numbers(outputs, of_transformers, smollm2_folder):
    modules = ",".join(f"{name}={outputs / name}" for name in ATTACHED)
    with deployed({"MODEL_NAME": str(smollm2_folder), "LORA_MODULES": modules}) as endpoint:
        answers = {name: answer(endpoint, model=name) for name in ATTACHED}
    assert answers == {name: of_transformers[name] for name in ATTACHED}
    assert [name for name in ATTACHED if answers[name] == of_transformers["base"]] == []


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("run", "checkpoint-5.*checkpoint-10"),
        ("dora", "DoRA.*merge_and_unload"),
        ("saved_modules", "modules_to_save.*merge_and_unload"),
        ("trained_tokens", "trained tokens.*merge_and_unload"),
        ("added_tokens", "tokens were added.*merge_and_unload"),
        ("classifier", "SEQ_CLS.*merge_and_unload"),
        ("unmerged", "merge_and_unload"),
    ],
)
def test_what_vllm_would_not_serve_rightly_is_refused_before_a_start(outputs, schema, name, said):
    with pytest.raises(Failure, match=said):
        find_parts(read_deployment({"MODEL_NAME": str(outputs / name)}, schema))


def test_the_guides_merge_makes_a_model_of_what_was_refused(outputs, schema, smollm2_folder, tmp_path):
    text = guide("fine-tunes")[0]
    (tmp_path / "output").mkdir()
    for file in [*(outputs / "dora").iterdir(), *smollm2_folder.glob("tokenizer*")]:
        (tmp_path / "output" / file.name).symlink_to(file)
    env = {"PYTHONPATH": str(ROOT / ".venv-trainers"), "HF_HUB_OFFLINE": "1"}
    run(Installation.find(os.environ).python, "-c", text, env=env, cwd=tmp_path)
    metadata = find_parts(read_deployment({"MODEL_NAME": str(tmp_path / "merged")}, schema)).metadata
    assert (metadata.tune, metadata.has_chat_template) == (None, True)
