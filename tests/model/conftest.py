import pytest

from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.model.parts import find_parts


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def find(own_hub, cache):
    def find(**env):
        return find_parts(read_deployment({"MODEL_NAME": "org/model"} | env, WITHOUT_ENGINE), roots=[cache])

    return find
