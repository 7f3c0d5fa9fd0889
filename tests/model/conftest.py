import pytest
from huggingface_hub import constants, hf_api

from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.model import hub as hub_client
from vllm_worker.model.parts import find_parts


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def find(hub, cache, monkeypatch):
    """The real Hub client, pointed at the Hub on loopback."""
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(hub_client, "RETRY_PAUSES_S", (0, 0))

    def find(**env):
        return find_parts(read_deployment({"MODEL_NAME": "org/model"} | env, WITHOUT_ENGINE), roots=[cache])

    return find
