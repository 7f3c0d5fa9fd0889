"""In an interpreter of their own, as they fork."""

import sys

import pytest

from tests.support.processes import run

SPAWNS = """
import multiprocessing, os, sys
from vllm_worker.inside.features.fork import standby

seen = "nothing"

def child(pipe):
    pipe.send((seen, os.environ["LATE"], os.environ.get("VLLM_WORKER_MULTIPROC_METHOD")))
    sys.exit(7)

def spawn():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=child, args=[theirs])
    process.start()
    process.join()
    print(*ours.recv(), process.exitcode, flush=True)

if __name__ == "__main__":
    seen = "the-imports"
    with standby():
        seen = "CUDA"
        os.environ |= {"LATE": "late", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        (in_a_fork := multiprocessing.get_context("fork").Process(target=spawn)).start()
        in_a_fork.join()
        spawn()
        spawn()
"""


@pytest.mark.parametrize(("method", "first"), [("fork", "the-imports late None 7"), ("spawn", "nothing late spawn 7")])
def test_the_standby_is_the_first_spawned_process_unless_spawning_was_asked_for(tmp_path, method, first):
    (tmp_path / "script.py").write_text(SPAWNS)
    printed = run(sys.executable, tmp_path / "script.py", env={"VLLM_WORKER_MULTIPROC_METHOD": method})
    assert printed.splitlines() == ["nothing late spawn 7", first, "nothing late spawn 7"]


def test_a_standby_that_is_not_needed_is_gone():
    script = """
import psutil
from vllm_worker.inside.features.fork import standby
with standby():
    print(len(psutil.Process().children()))
print(len(psutil.Process().children()))
"""
    assert run(sys.executable, "-c", script).split() == ["1", "0"]


def test_a_standby_that_imports_early_is_used_for_certain(tmp_path):
    script = """
import multiprocessing, os, sys
from vllm_worker.inside.features.fork import START_METHOD, standby

def child():
    print("colorsys" in sys.modules, os.environ.get(START_METHOD))

if __name__ == "__main__":
    with standby(["colorsys", "a_module_that_is_not_there"]):
        process = multiprocessing.get_context(os.environ[START_METHOD]).Process(target=child)
        process.start()
        process.join()
    print("colorsys" in sys.modules)
"""
    (tmp_path / "script.py").write_text(script)
    assert run(sys.executable, tmp_path / "script.py").splitlines() == ["True spawn", "False"]
