"""The manual's examples, run as they stand."""

import json
import os
import re
import signal
import sys

import pytest

from tests.support import ROOT, SMOLLM2, thorough_on_plain
from tests.support.hub import Repo
from tests.support.manual import blocks
from tests.support.models import LLAMA3_70B, repo_files, safetensors_header
from tests.support.processes import Product, cli, is_running, run, wait_until
from vllm_worker.failures import CODES
from vllm_worker.jobs.routes import METHODS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LLAMA3_70B_PARAMETERS = 70_553_706_496


@thorough_on_plain
def test_make_run_and_the_calls(smollm2_folder):
    with Product(["make", "run", "PORT=0"], {}, cwd=ROOT) as make:
        make.wait_for_log("until Ctrl-C")
        make.wait_for_log("print(reply")
        assert "GPU" in re.search(r"^> .*\n(.*)", make.log, re.MULTILINE)[1]
        curl, python = re.search(r"Try:\s+(curl .*)\s+((?s:from openai.*?content\)))", make.log).groups()
        assert '"COMPLETED"' in run("bash", "-c", curl)
        assert run(sys.executable, "-c", python).strip()

        url = re.search(r"Local endpoint at (\S+);", make.log)[1]
        examples = [("bash", text) for text in blocks("README.md", "sh") if text.startswith("curl")]
        examples += [("python", text) for page in ("README.md", "docs/failures.md") for text in blocks(page, "python")]
        assert len(examples) == 3
        for interpreter, text in examples:
            local = text.replace("https://api.runpod.ai/v2/ENDPOINT_ID", url)
            assert "runpod.ai" not in local
            assert "Paris" in run(interpreter, "-c", local, env={"RUNPOD_API_KEY": "unused"})

        family = make.family()
        os.kill(family[1].pid, signal.SIGINT)  # make's child, as Ctrl-C would
        assert make.process.wait(30) == 0
        wait_until(lambda: not any(map(is_running, family)))


def test_the_fit_output(hub, tmp_path):
    ((command, shown),) = (text.split("\n", 1) for text in blocks("README.md", "console"))
    header, size = safetensors_header({"model.weight": ("BF16", [LLAMA3_70B_PARAMETERS])})
    files = repo_files(LLAMA3_70B, **{"model.safetensors": header})
    hub.repos[command.split()[3]] = Repo(files, sizes={"model.safetensors": len(header) + size})
    assert cli(*command.split()[2:], env={"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)}).stdout == shown


def test_the_failure(smollm2_folder):
    done = cli("serve", "--test_input", '{"prompt": "Hi"}', env={"MODEL_NAME": SMOLLM2, "QUANTIZATION": "awq"})
    assert [json.loads(json.loads(done.stdout)["error"])] == [json.loads(text) for text in blocks("README.md", "json")]


def test_every_code_and_route_is_listed():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) ", (ROOT / "docs/failures.md").read_text(), re.MULTILINE)
    assert rows == [(code, str(kind.status)) for code, kind in CODES.items()]
    assert [route for route in METHODS if f"`{route}`" not in (ROOT / "docs/jobs.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((\S+?)\)", page.read_text())):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
