"""Adapters on request, from real folders and a Hub on loopback. No engine is needed to fetch and keep them."""

import asyncio
import errno
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.models import adapter, write_files
from vllm_worker.adapters.keeper import Adapters
from vllm_worker.adapters.store import AdapterStore
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.failures import Failure
from vllm_worker.model.parts import Metadata
from vllm_worker.tasks import Tasks
from vllm_worker.units import MIB

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
async def weights_of(tmp_path, source):
    """Gives the weights that a job for this adapter would get."""
    env = {"MODEL_NAME": "org/base", "LORA_SOURCES": f"acme, {source}", "LORA_RECHECK_INTERVAL": "0.000001"}
    metadata = Metadata(SimpleNamespace(shape=None))
    deployment = read_deployment(env | {"LORA_WAIT_TIMEOUT": "10"}, WITHOUT_ENGINE)
    engine = SimpleNamespace(deployment=deployment, metadata=metadata, options={"max_lora_rank": 64})
    errors = []
    tasks = Tasks(errors.append)
    adapters = Adapters(tmp_path / "copies", tasks)

    async def weights_of(name):
        async with adapters.using(name, engine) as found:
            return found and (found.path / WEIGHTS).read_bytes()

    yield weights_of
    await tasks.cancel_all(1)
    assert errors == []


async def test_a_new_version_is_served_and_an_adapter_that_is_removed_is_not(weights_of, source):
    for strength in (1, 2):
        write_files(source / "a", adapter(strength))
        assert await weights_of("a") == adapter(strength)[WEIGHTS]
    shutil.rmtree(source / "a")
    assert await weights_of("a") is None


async def test_the_copy_serves_through_an_error_of_the_volume(weights_of, source, monkeypatch):
    def stat(path, **options):
        if path.is_relative_to(source):
            raise OSError(errno.EIO, "Input/output error")
        return real_stat(path, **options)

    write_files(source / "a", adapter())
    await weights_of("a")
    real_stat = Path.stat
    monkeypatch.setattr(Path, "stat", stat)
    assert await weights_of("a") == adapter()[WEIGHTS]
    with pytest.raises(Failure, match="download_failed"):
        await weights_of("never-fetched")


@pytest.mark.parametrize(
    "half",
    [{WEIGHTS: adapter(2)[WEIGHTS][:-100]}, {WEIGHTS: b""}, {WEIGHTS: None}, {CONFIG: None}, {CONFIG: b'{"r": '}],
    ids=["cut weights", "empty weights", "no weights", "no config", "cut config"],
)
async def test_the_copy_serves_until_a_new_version_is_whole(weights_of, source, half):
    write_files(source / "a", adapter())
    await weights_of("a")
    for name, content in half.items():
        (source / "a" / name).unlink()
        if content is not None:
            (source / "a" / name).write_bytes(content)
    assert await weights_of("a") == adapter()[WEIGHTS]
    write_files(source / "a", adapter(2))
    assert await weights_of("a") == adapter(2)[WEIGHTS]


async def test_a_hub_that_makes_its_callers_wait_holds_up_no_folder(weights_of, source, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(AdapterStore, "_on_hub", lambda *arguments: is_over.wait() and None)
    waiting = [asyncio.create_task(weights_of(f"acme/{number}")) for number in range(20)]
    await asyncio.sleep(0.05)
    write_files(source / "a", adapter())
    try:
        assert await weights_of("a")
    finally:
        is_over.set()
        await asyncio.gather(*waiting)


async def test_adapters_that_arrive_together_on_a_full_disk_make_room_for_each_other(
    weights_of, source, tmp_path, monkeypatch
):
    size_bytes, capacity = len(adapter()[WEIGHTS]), 8

    def copies():
        return len(list(tmp_path.glob(f"copies/*/copy/{WEIGHTS}")))

    def fetch_together(*arguments):
        all_have_room.wait(5)
        path = fetch(*arguments)
        if copies() > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        return path

    free = lambda folder: SimpleNamespace(free=64 * MIB + (capacity - copies()) * size_bytes)  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", free)
    names = [write_files(source / str(number), adapter()).name for number in range(10)]
    for name in names[:6]:
        await weights_of(name)
    fetch, all_have_room = AdapterStore.fetch, threading.Barrier(4)
    monkeypatch.setattr(AdapterStore, "fetch", fetch_together)
    assert all(await asyncio.gather(*map(weights_of, names[6:])))


@pytest.mark.parametrize(
    "config", [{"r": float("nan")}, {"r": 1e-38}, {"r": 0}, {"r": -8}, {"rank_pattern": {"o": 0.1}}]
)
async def test_a_rank_that_would_make_the_weights_huge_is_refused(weights_of, source, config):
    write_files(source / "a", adapter(**config))
    with pytest.raises(Failure, match=r"invalid_request: .*rank"):
        await weights_of("a")


async def test_a_link_that_leads_out_of_the_source_is_not_followed(weights_of, source, tmp_path):
    write_files(source / "inside", adapter())
    (source / "alias").symlink_to(source / "inside")
    (source / "outside").symlink_to(write_files(tmp_path / "private", adapter()))
    assert (await weights_of("alias"), await weights_of("outside")) == (adapter()[WEIGHTS], None)
