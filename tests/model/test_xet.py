"""Xet, the Hub's usual way, with the real client against the Hub on loopback."""

import os
import sys

import pytest

from tests.model.test_hub import LARGE, WEIGHTS
from tests.support.hub import Repo
from tests.support.models import repo_files
from tests.support.processes import run

# Xet's client reads its settings once, so each case has a process of its own.
DOWNLOAD = """
import os, pathlib
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.model.download import Downloader
from vllm_worker.model.parts import find_parts

roots = [pathlib.Path(os.environ["HF_HOME"], "hub")]
parts = find_parts(read_deployment({"MODEL_NAME": "org/model"}, WITHOUT_ENGINE), roots=roots)
Downloader(roots, 30).folder_of(parts.model)
"""


@pytest.mark.parametrize("answer", ["right", "garble", 403, 500])
def test_what_xet_delivers_is_hashed_and_plain_http_stands_in_for_it(hub, tmp_path, answer):
    hub.repos["org/model"] = Repo(repo_files(**LARGE))
    hub.xet = answer
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "0"}
    run(sys.executable, "-c", DOWNLOAD, env=os.environ | env | {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0"})
    assert next(tmp_path.glob(f"hub/models--*/snapshots/*/{WEIGHTS}")).read_bytes() == LARGE[WEIGHTS]
    assert any("/xet/xorbs/" in path for path in hub.requests) == isinstance(answer, str)
    assert (hub.weight_bytes_sent(WEIGHTS) > 0) == (answer != "right")
