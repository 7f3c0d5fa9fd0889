import json

import pytest

from tests.support.models import LLAMA3_70B
from tests.support.processes import cli, run
from vllm_worker.config import images
from vllm_worker.fit.hardware import POOLS, find_hardware


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA3_70B))
    return str(tmp_path)


def test_json_for_one_card_reads_the_workers_variables(folder):
    card = ("--gpu-memory-gib", "79.1", "--compute-capability", "9.0", "--gpus", "2")
    done = cli("fit", folder, *card, "--checkpoint-gib", "131.4", "--json", env={"MAX_MODEL_LEN": "4096"})
    plan = json.loads(done.stdout)
    assert (plan["weights_gib_per_gpu"], plan["max_model_len"], plan["tensor_parallel_size"]) == (65.7, 4096, 2)


def test_all_pools_with_prices(folder):
    done = cli("fit", folder, "--verbose")
    assert done.returncode == 0
    assert all(f"\n{pool.id} " in done.stdout for pool in POOLS)
    assert "Use 2 x AMPERE_80" in done.stdout


@pytest.mark.parametrize(("gpu", "code"), [("A40", "model_does_not_fit"), ("A41", "invalid_config")])
def test_a_refusal_exits_with_1_but_is_one_object_in_json(folder, gpu, code):
    as_text, as_json = cli("fit", folder, "--gpu", gpu), cli("fit", folder, "--gpu", gpu, "--json")
    assert (as_text.returncode, as_json.returncode) == (1, 0)
    assert code in as_text.stdout + as_text.stderr
    assert (json.loads(as_json.stdout)["verdict"], json.loads(as_json.stdout)["failure"]["code"]) == ("no_fit", code)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("ampere-48", "AMPERE_48"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h200 nvl", "H200 NVL"),
        ("RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", "MIG 1g.24gb"),
        ("blackwell_96", "BLACKWELL_96"),
    ],
)
def test_gpu_names(typed, name):
    assert find_hardware(typed, 1).name == name


def test_a_reader_that_leaves_early_gets_no_traceback(folder):
    assert run("bash", "-c", f"vllm-worker fit {folder} | true") == ""


def only_in(image, other):
    return next(name for name in image.architectures if not images.implements(other.architectures, [name]))


@pytest.fixture
def newer(tmp_path):
    config = LLAMA3_70B | {"architectures": [only_in(images.NEXT, images.DEFAULT)]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def test_fit_says_which_image_a_model_needs(newer):
    plan = json.loads(cli("fit", newer, "--json").stdout)
    assert (plan["verdict"], plan["image"]["vllm"]) == ("fits", images.NEXT.vllm)
    text = " ".join(cli("fit", newer).stdout.split())
    assert f"whose tag ends in {images.NEXT.tag_suffix}" in text
    assert f"CUDA versions {images.NEXT.cuda} and later" in text


@pytest.mark.parametrize("image", [f"example/worker:v1.0.0{images.NEXT.tag_suffix}", "localhost:5000/own-build"])
def test_deploy_asks_for_the_newer_images_cuda(newer, image):
    body = json.loads(cli("deploy", newer, "--image", image, "--env", "FIT_CHECK=warn", "--dry-run").stdout)
    assert body["gpu"]["minCudaVersion"] == images.NEXT.cuda


def test_deploy_names_the_tag_that_has_the_architecture(newer):
    done = cli("deploy", newer, "--image", "example/worker:v1.0.0-cu129", "--dry-run")
    assert done.returncode == 1
    assert f"--image example/worker:v1.0.0{images.NEXT.tag_suffix}." in done.stderr


def test_a_model_that_both_images_have_gets_the_default_one(folder):
    image = json.loads(cli("fit", folder, "--json").stdout)["image"]
    assert image == {"vllm": images.DEFAULT.vllm, "tag_suffix": "", "min_cuda_version": images.DEFAULT.cuda}
