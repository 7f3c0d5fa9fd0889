"""`deploy` against a stand-in for RunPod's API with the real worker behind it."""

import sys

import pytest

from tests.support.endpoint import over_http
from tests.support.manual import blocks
from tests.support.processes import cli, run
from tests.support.runpod_api import KEY, stand_in

IMAGE = ("--image", "example/worker:v1")
SECRET = "a-token-of-no-known-shape"


@pytest.fixture
def api():
    with stand_in() as api:
        yield api


def test_one_endpoint_is_made_checked_and_updated_whatever_the_api_does(api, one_layer):
    for name in ("other", "another"):
        api.add({"name": name, "gpu": {}}, {})
    settings = one_layer | {"MY_TOKEN": SECRET, "MAX_MODEL_LEN": "256", "FIT_CHECK": "warn"}  # as its folder is local
    handed_over = [f"--env={name}" for name in settings]
    api.troubles |= {"GET": [429, 503], "POST": [429, 502, "lost"]}
    done = cli("deploy", *IMAGE, "--name", "mine", *handed_over, env=api.env | settings, stdin="y\n")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [each["name"] for each in api.endpoints] == ["other", "another", "mine"]
    assert all(text in done.stdout for text in ("an hour", "ok     openai_stream"))
    assert not any(secret in done.stdout + done.stderr for secret in (SECRET, KEY))
    first_call = done.stdout[done.stdout.index("import os") :]
    assert run(sys.executable, "-c", first_call, env=api.env).strip()

    mine = api.endpoints[-1]
    mine["env"] |= {"MINE": "kept"}
    api.troubles["PATCH"] = ["lost", 500]
    again = cli("deploy", *IMAGE, "--name", "mine", "--volume", "volume", "--yes", env=api.env)
    assert (again.returncode, len(api.endpoints), mine["dataCenterIds"]) == (0, 3, ["EU-RO-1"])
    assert (mine["env"]["MY_TOKEN"], mine["env"]["MINE"]) == (SECRET, "kept")
    assert SECRET not in again.stdout


@pytest.mark.thorough
def test_a_load_balancer_is_updated_checked_in_full_and_called_as_its_guide_says(api, one_layer):
    with over_http(one_layer | {"MAX_MODEL_LEN": "128"}) as url:
        settings = {"name": "chat", "type": "LOAD_BALANCER", "gpu": {"pools": ["ADA_24"]}, "env": one_layer}
        api.add(settings, {"base": url, "health": f"{url}/ping"})
        done = cli("deploy", "--name", "chat", *IMAGE, "--yes", env=api.env)
        assert (done.returncode, "ok     openai_stream" in done.stdout) == (0, True), done.stdout + done.stderr

        done = cli("smoke", url, "--full")
        assert (done.returncode, "ok     cancel" in done.stdout) == (0, True), done.stdout

        (text,) = blocks("docs/deploying.md", "python")
        run(sys.executable, "-c", text.replace("https://ENDPOINT_ID.api.runpod.ai", url), env=api.env)
