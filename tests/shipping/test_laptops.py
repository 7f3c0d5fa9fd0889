"""The commands for a laptop, with only the packages that Windows and macOS get, and none of Unix's modules."""

import json
import subprocess
import sys

import pytest
from aiohttp import web

from tests.support import ROOT
from tests.support.endpoint import in_thread, serving
from tests.support.hub import Repo
from tests.support.models import LLAMA31_8B, repo_files
from tests.support.processes import run
from tests.support.runpod_api import job_urls, stand_in

SYSTEMS = ("x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-apple-darwin")
PINS = ("--constraint", ROOT / "builder/requirements.txt")


def packages_for(system):
    """Fails unless each has a wheel there."""
    flags = ("--python-platform", system, "--python-version", "3.11", "--only-binary", ":all:", "--no-annotate")
    listed = run("uv", "pip", "compile", "--quiet", "--no-header", *flags, *PINS, ROOT / "pyproject.toml")
    return listed.split()


@pytest.mark.parametrize("system", SYSTEMS)
def test_it_resolves_there_without_what_only_the_worker_needs(system):
    names = {line.partition("==")[0] for line in packages_for(system)}
    assert "huggingface-hub" in names
    assert not names & {"runpod", "uvloop", "aiohttp", "cryptography", "uv"}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    venv = tmp_path_factory.mktemp("laptop")
    run("uv", "venv", "--python", sys.executable, venv)
    run("uv", "pip", "install", "--python", venv / "bin/python", "--no-deps", *packages_for(SYSTEMS[0]))
    return venv / "bin/python"


async def as_an_empty_account(request):
    return web.json_response({"jobs": {}}, status=200 if request.method == "GET" else 402)


def test_each_command_runs_or_says_that_it_needs_linux(python, hub, tmp_path):
    hub.repos["org/model"] = Repo(repo_files(LLAMA31_8B))
    (tmp_path / "log").write_text("torch.OutOfMemoryError: CUDA out of memory.")
    with stand_in() as api, in_thread(serving(as_an_empty_account)) as url:
        env = api.env | {"HF_ENDPOINT": hub.url, "HOME": str(tmp_path), "PYTHONPATH": str(ROOT / "src")}
        env |= {"PYTHONIOENCODING": "cp1252", "HF_HUB_DISABLE_TELEMETRY": "1"}

        def said(*words):
            command = [python, ROOT / "tests/support/as_on_a_laptop.py", "win32", *words]
            done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, encoding="cp1252")
            assert "Traceback" not in done.stderr, done.stderr
            return done.stdout + done.stderr

        assert "< best" in said("fit", "org/model", "--verbose", "--requests-per-day", "100")
        assert "Wrote" in said(
            "fit", "org/model", "--image", "a", "--name", "prod", "--max-workers", "0", "--write", "f"
        )
        assert "Created" in said("deploy", "--file", "f", "--yes")
        api.endpoints[0]["requestUrls"] = job_urls(url)
        assert "HTTP 402" in said("deploy", "--name", "prod", "--image", "b", "--max-workers", "1", "--yes")
        assert json.loads(said("status", "prod", "--json"))["image"] == "b"
        assert "+ Image: a" in said("rollback", "prod", "--diff")
        assert "HTTP 402" in said("smoke", "prod")
        assert "gpu_out_of_memory" in said("diagnose", "log")
        for command in ("local", "serve", "http", "install-engine", "bake", "build-kernels"):
            assert "needs Linux" in said(command)
