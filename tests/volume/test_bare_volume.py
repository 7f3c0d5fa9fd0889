"""Downloads and caches on a real FUSE mount that lacks what RunPod's global volumes lack."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.model.test_hub import LARGE, WEIGHTS
from tests.support.hub import Repo
from tests.support.models import repo_files
from tests.support.processes import run, wait_until
from vllm_worker.model.download import Downloader
from vllm_worker.startup.compile_cache import CompileCache

each_kind = pytest.mark.parametrize(("renames", "links"), [(1, 1), (0, 1), (1, 0), (0, 0)])


@contextlib.contextmanager
def mounted(mount, renames, links):
    program = mount.with_name("bare_volume")
    run("gcc", "-w", "-I/usr/include/fuse3", Path(__file__).with_name("bare_volume.c"), "-o", program, "-lfuse3")
    for folder in (mount, mount.with_name("store")):
        folder.mkdir()
    with subprocess.Popen([program, mount.with_name("store"), str(renames), str(links), mount]) as server:
        try:
            wait_until(mount.is_mount, 10)
            yield
        finally:
            server.terminate()


@each_kind
def test_workers_download_to_it_at_once_or_else_to_their_own_disk(hub, find, cache, tmp_path, renames, links):
    def start(_):
        parts = find()
        downloader = Downloader([cache, tmp_path / "disk"], 30)
        downloader.check_space(parts.all)
        folder = downloader.folder_of(parts.model)
        return folder.is_relative_to(cache), (folder / WEIGHTS).read_bytes() == LARGE[WEIGHTS]

    hub.repos["org/model"] = Repo(repo_files(**LARGE))
    is_usable = bool(renames or links)
    with mounted(cache, renames, links), ThreadPoolExecutor(3) as workers:
        assert set(workers.map(start, range(3))) == {(is_usable, True)}
        hub.requests.clear()
        assert start(0) == (is_usable, True)
        assert not (is_usable and hub.requests)


@each_kind
def test_the_compile_cache_goes_through_it(cache, tmp_path, renames, links):
    with mounted(cache, renames, links):
        first, second = (CompileCache.of(tmp_path / name, cache, "A40", "1", {}) for name in "ab")
        (first.root / "triton").mkdir(parents=True)
        (first.root / "triton/kernel").write_text("built")
        first.publish()
        second.restore(tmp_path / "no registry")
    assert (second.root / "triton/kernel").read_text() == "built"
