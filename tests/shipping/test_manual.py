"""The manual's examples, run as they stand."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT, SMOLLM2, thorough_on_plain
from tests.support.hub import Repo
from tests.support.manual import blocks, guide
from tests.support.models import llama, repo_files, safetensors_header
from tests.support.processes import Product, cli, is_running, run, wait_until
from vllm_worker.failures import CODES
from vllm_worker.jobs.routes import METHODS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
QWEN3_32B = llama(64, 5120, 25600, 64, 8, 151936, 40960) | {"head_dim": 128}
QWEN3_32B_PARAMETERS = 32_762_123_264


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
        retrying, with_the_sdk = blocks("docs/failures.md", "python")
        examples += [("python", text) for text in [*blocks("README.md", "python"), retrying]]
        assert len(examples) == 3
        for interpreter, text in examples:
            local = text.replace("https://api.runpod.ai/v2/ENDPOINT_ID", url)
            assert "runpod.ai" not in local
            assert "Paris" in run(interpreter, "-c", local, env={"RUNPOD_API_KEY": "unused"})
        env = {"RUNPOD_API_KEY": "unused", "RUNPOD_ENDPOINT_BASE_URL": f"{url}/v2"}
        assert run(sys.executable, "-c", with_the_sdk, env=env).startswith("invalid_request ")

        family = make.family()
        os.kill(family[1].pid, signal.SIGINT)  # make's child, as Ctrl-C would
        assert make.process.wait(30) == 0
        wait_until(lambda: not any(map(is_running, family)))


def test_the_fit_output(hub, tmp_path):
    ((command, shown),) = (text.split("\n", 1) for text in blocks("README.md", "console"))
    header, size = safetensors_header({"model.weight": ("BF16", [QWEN3_32B_PARAMETERS])})
    files = repo_files(QWEN3_32B, **{"model.safetensors": header})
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


@pytest.mark.parametrize("content", ['{"id": 1, "prompt": "Hi"}'.encode("utf-16"), b'[{"id": 1, "prompt": "Hi"}]'])
def test_the_guides_script_says_what_a_file_of_prompts_must_be(tmp_path, content):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    text = guide("prompts-file")[0].replace("https://api.runpod.ai", "http://127.0.0.1:1")
    done = subprocess.run([sys.executable, "-c", text], env={"RUNPOD_API_KEY": "a"}, cwd=tmp_path, capture_output=True)
    assert done.stderr.startswith(b"prompts.jsonl must be UTF-8")
