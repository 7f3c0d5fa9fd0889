"""The manual's examples, to be run as they stand."""

import re
import sys

from tests.support import ROOT
from tests.support.processes import run


def blocks(page, language, heading=None):
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"# {heading}\n")[1].split("\n##")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def guide(name):
    found = blocks(f"docs/guides/{name}.md", "python")
    assert found
    return found


def run_example(text, url, cwd=None):
    local = text.replace("https://api.runpod.ai/v2/ENDPOINT_ID", url)
    assert "runpod.ai" not in local
    return run(sys.executable, "-c", local, env={"RUNPOD_API_KEY": "unused"}, cwd=cwd)
