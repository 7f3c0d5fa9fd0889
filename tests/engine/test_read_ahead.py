import json
import os
import subprocess
from pathlib import Path

from vllm_worker.engine.installation import Installation
from vllm_worker.inside.read_ahead import as_ranges


def test_the_install_lists_the_modules_and_the_touched_parts_of_libraries():
    installation = Installation.find(os.environ)
    libraries, modules = json.loads(installation.files_of_a_start.read_text())
    torch = [(path, ranges) for path, ranges in libraries if path.endswith("libtorch_cpu.so")]

    assert any("vllm/v1/engine/__pycache__/async_llm" in path for path, _ in modules)
    assert any(path.endswith("-info/entry_points.txt") for path, _ in modules)
    assert any(path.endswith("vllm/v1/worker/gpu/sample/gumbel.py") and ranges for path, ranges in modules)
    touched_bytes = sum(length for _, ranges in torch for _, length in ranges)
    assert 0 < touched_bytes < Path(installation.python.parents[1], torch[0][0]).stat().st_size


def test_what_is_listed_is_read_and_what_has_gone_is_passed_over(tmp_path):
    def cached_bytes():
        return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", tmp_path / "file"]))

    with (tmp_path / "file").open("wb") as file:
        file.truncate(2**24)
    (tmp_path / "list").write_text(json.dumps([[["/gone", [[0, 9]]], [str(tmp_path / "file"), [[2**20, 2**17]]]]]))
    assert cached_bytes() == 0

    subprocess.run(Installation.find(os.environ).command("read_ahead", str(tmp_path / "list")), check=True)
    assert 2**17 <= cached_bytes() < 2**23


def test_pages_that_lie_close_are_one_request():
    assert as_ranges([0, 4096, 65536, 2**20]) == [(0, 69632), (2**20, 4096)]
