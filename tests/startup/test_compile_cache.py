import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.models import TINY, case_for, repo_files, write_files
from tests.support.processes import cli
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.fit.hardware import find_hardware
from vllm_worker.fit.verdict import make_plan
from vllm_worker.startup.cache_of_a_plan import cache_of_plan, with_stored_cache
from vllm_worker.startup.compile_cache import CompileCache

GRAPH = "torch_compile_cache/key/graph.py"
OF_COMPILERS = ("TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH")


@pytest.fixture
def volume(tmp_path):
    (tmp_path / "volume").mkdir()
    return tmp_path / "volume"


@pytest.fixture
def new_worker(tmp_path_factory, tmp_path, volume):
    def start(gpu="A40", version="0.32.0", **options):
        cache = CompileCache.of(tmp_path_factory.mktemp("disk"), volume, gpu, version, options)
        cache.restore(write_files(tmp_path / "modelinfos", {"llama.json": b"{}", "vllm-models-v4.json": b"{}"}))
        return cache

    return start


def compile_and_publish(cache, content=b"compiled"):
    write_files(cache.root, {GRAPH: content})
    cache.publish()


def test_the_next_worker_of_the_same_kind_gets_it(new_worker):
    compile_and_publish(new_worker())
    assert (new_worker(gpu_memory_utilization=0.8).root / GRAPH).read_bytes() == b"compiled"
    for other in (new_worker(gpu="L4"), new_worker(version="0.35.0"), new_worker(dtype="float16")):
        assert not (other.root / GRAPH).exists()
        assert [file.name for file in (other.root / "modelinfos").iterdir()] == ["llama.json"]  # none of a platform


def test_concurrent_writers_leave_one_whole_archive(new_worker, volume):
    contents = [bytes([number]) * 2**20 for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(compile_and_publish, [new_worker() for _ in contents], contents))
    assert (new_worker().root / GRAPH).read_bytes() in contents
    assert len(list(volume.glob("*/*/*"))) == 1


@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda data: data.replace(b"compiled", b"xompiled")])
def test_a_damaged_archive_costs_one_compile(new_worker, damage):
    compile_and_publish(first := new_worker())
    first.archive.write_bytes(damage(first.archive.read_bytes()))
    second = new_worker()
    assert not (second.root / GRAPH).exists()
    compile_and_publish(second)
    assert (new_worker().root / GRAPH).read_bytes() == b"compiled"


def test_a_volume_that_cannot_be_written_is_harmless(new_worker, volume):
    (volume / "vllm-cache").touch()  # permissions would not stop root
    compile_and_publish(cache := new_worker())
    assert (cache.root / GRAPH).exists()


def test_the_draft_of_a_worker_that_was_killed_is_removed(new_worker):
    compile_and_publish(first := new_worker())
    dead, live = (first.archive.with_suffix(f".{name}.part") for name in ("dead" * 3, "a11fe0" * 2))
    dead.touch(), live.touch(), os.utime(dead, (0, 0))
    new_worker()
    assert (dead.exists(), live.exists()) == (False, True)


def test_every_compilers_cache_travels_with_its_times(new_worker):
    first = new_worker()
    places = first.variables({})
    for variable in OF_COMPILERS:
        write_files(Path(places[variable]), {"key/kernel": b"built", "key/tmp.pid_1/kernel": b"half"})
        os.utime(Path(places[variable], "key/kernel"), (10**9, 10**9))
    first.publish()
    second = new_worker()
    for variable in OF_COMPILERS:
        (file,) = Path(second.variables({})[variable], "key").iterdir()
        assert (file.read_bytes(), file.stat().st_mtime) == (b"built", 10**9)
    assert "TRITON_CACHE_DIR" not in second.variables({"TRITON_CACHE_DIR": "/mine"})


def test_a_baked_cache_needs_no_volume(new_worker, volume, tmp_path):
    compile_and_publish(new_worker())
    env = {"MODEL_NAME": str(write_files(tmp_path / "model", repo_files())), "BAKED_MODEL_DIR": str(tmp_path / "baked")}
    assert "holds no compile cache" in cli("bake", "--compile-cache", str(volume), env=env).stderr
    assert cli("bake", "--compile-cache", str(volume / "vllm-cache"), env=env).returncode == 0
    cache = CompileCache.of(tmp_path / "disk", None, "A40", "0.32.0", {}, tmp_path / "baked")
    cache.restore(tmp_path / "modelinfos")
    assert (cache.root / GRAPH).read_bytes() == b"compiled"


def test_auto_compiles_only_where_a_cache_is_stored(tmp_path, volume):
    case = case_for(tmp_path, TINY, 0.1, find_hardware("A40", 1), replace(WITHOUT_ENGINE, version="0.32.0"))
    deployment = read_deployment({"MODEL_NAME": "org/model", "BASE_PATH": str(volume)}, WITHOUT_ENGINE)

    def compilation_with_a_cache_of(options):
        compile_and_publish(replace(cache_of_plan(deployment, case, options), root=tmp_path / "disk"))
        return make_plan(with_stored_cache(deployment, case, {})).options.get("compilation_config")

    assert compilation_with_a_cache_of(make_plan(case).options)["mode"] == 0
    assert compilation_with_a_cache_of({"max_model_len": -1}) is None
