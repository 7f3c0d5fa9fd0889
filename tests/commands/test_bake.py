import pytest

from tests.support.hub import Repo
from tests.support.models import repo_files
from tests.support.processes import cli


@pytest.fixture
def bake(hub, tmp_path):
    hub.repos["org/model"] = Repo(repo_files())
    env = {"MODEL_NAME": "org/model", "HF_ENDPOINT": hub.url, "BAKED_MODEL_DIR": str(tmp_path)}
    return lambda **more: cli("bake", env=env | more)


def test_what_would_fail_every_job_fails_the_build_before_the_download(bake, tmp_path):
    done = bake(QUANTIZATION="awq")
    assert done.returncode != 0
    assert "quantization_mismatch" in done.stderr
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("env", [{}, {"QUANTIZATION": "fp8"}, {"QUANTIZATION": "awq", "FIT_CHECK": "warn"}])
def test_what_some_card_may_serve_is_baked(bake, tmp_path, env):
    assert bake(**env).returncode == 0
    assert list(tmp_path.rglob("*.safetensors"))
