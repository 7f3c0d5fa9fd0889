"""The probe, on a scripted NVML: the tests have no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from tests.support.models import write_files
from vllm_worker.config.schema import WITHOUT_ENGINE
from vllm_worker.cores import usable_cores
from vllm_worker.failures import Failure
from vllm_worker.fit.probe import host_memory, no_gpu, oom_kills, probe
from vllm_worker.units import GIB

CUDA_13 = replace(WITHOUT_ENGINE, cuda_version="13.0")


def gpu(uuid, total_gib=48, free_gib=47, capability=(8, 6), slices=()):
    memory = SimpleNamespace(total=total_gib * GIB, free=free_gib * GIB, reserved=GIB)
    return SimpleNamespace(uuid=uuid, memory=memory, capability=capability, slices=slices)


@pytest.fixture
def machine(monkeypatch):
    def mig_slice(device, index):
        if index >= len(device.slices):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return device.slices[index]

    def deny():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    def with_gpus(*gpus, driver=13000, **environ):
        for name, function in {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "SystemGetCudaDriverVersion": lambda: driver,
            "DeviceGetCount": lambda: len(gpus),
            "DeviceGetHandleByIndex": lambda index: gpus[index] or deny(),
            "DeviceGetUUID": lambda device: device.uuid,
            "DeviceGetName": lambda device: device.uuid,
            "DeviceGetMemoryInfo": lambda device, version: device.memory,
            "DeviceGetCudaComputeCapability": lambda device: device.capability,
            "DeviceGetMigMode": lambda device: [int(bool(device.slices))] * 2,
            "DeviceGetMaxMigDeviceCount": lambda device: 7,
            "DeviceGetMigDeviceHandleByIndex": mig_slice,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        return probe(CUDA_13, environ)

    return with_gpus


def test_the_plan_is_for_the_worst_gpu_less_the_drivers_reserve(machine):
    found = machine(gpu("GPU-a", capability=(8, 9)), gpu("GPU-b", free_gib=20))
    assert (found.count, found.total_bytes, found.free_bytes, found.capability) == (2, 47 * GIB, 20 * GIB, 8.6)


@pytest.mark.parametrize(("visible", "first", "count"), [("2, 0", "c", 2), ("GPU-b", "b", 1), ("1,7,0", "b", 1)])
def test_cuda_visible_devices(machine, visible, first, count):
    found = machine(gpu("GPU-a"), gpu("GPU-b"), gpu("GPU-c"), CUDA_VISIBLE_DEVICES=visible)
    assert (found.name, found.count) == (f"GPU-{first}", count)


def test_a_process_sees_one_mig_slice(machine):
    card = gpu("GPU-a", 80, 79, slices=[gpu("MIG-a", 11, 10), gpu("MIG-b", 21, 20)])
    assert (machine(card).count, machine(card).total_bytes) == (1, 10 * GIB)
    assert machine(card).idle_slices == 1
    assert machine(card, CUDA_VISIBLE_DEVICES="MIG-b").total_bytes == 20 * GIB


@pytest.mark.parametrize(
    ("gpus", "more", "words"),
    [
        ([], {}, "No NVIDIA GPU is visible"),
        ([gpu("GPU-a")], {"CUDA_VISIBLE_DEVICES": ""}, "check CUDA_VISIBLE_DEVICES"),
        ([gpu("GPU-a")], {"driver": 12080}, "supports CUDA 12.8, but this image needs CUDA 13.0.*-cu129"),
        ([gpu("V100", capability=(7, 0))], {}, "V100 has compute capability 7.0"),
    ],
)
def test_faults_of_the_host(machine, gpus, more, words):
    with pytest.raises(Failure, match=f"gpu_unavailable: .*{words}"):
        machine(*gpus, **more)


def test_another_kind_of_accelerator_is_named(tmp_path):
    assert "has an AMD GPU, but no NVIDIA GPU" in no_gpu(write_files(tmp_path, {"dev/kfd": b""})).message


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": b"1000\n", "memory.stat": b"anon 300\nfile 600\n", "memory.events": b"oom 3\noom_kill 2\n"},
        {
            "memory/memory.limit_in_bytes": b"1000\n",
            "memory/memory.stat": b"total_rss 300\n",
            "memory/memory.oom_control": b"under_oom 0\noom_kill 2\n",
        },
    ],
)
def test_both_versions_of_cgroups(tmp_path, files):
    write_files(tmp_path, files)
    assert (host_memory(tmp_path), oom_kills(tmp_path)) == ((1000, 700), 2)


def test_a_driver_and_library_of_different_versions_are_named(monkeypatch):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    with pytest.raises(Failure, match=r"gpu_unavailable: .*driver/library mismatch"):
        probe(CUDA_13, {})


def test_a_denied_card_beside_a_healthy_one_is_passed_over(machine):
    hardware = machine(None, gpu("GPU-b"))
    assert (hardware.name, hardware.count) == ("GPU-b", 1)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu/cpu.cfs_quota_us": b"765000", "cpu/cpu.cfs_period_us": b"100000"}, 7),
        ({"cpu/cpu.cfs_quota_us": b"-1", "cpu/cpu.cfs_period_us": b"100000"}, 96),
        ({"cpu.max": b"50000 100000"}, 1),
        ({"cpu.max": b"max 100000"}, 96),
    ],
)
def test_the_cores_are_those_of_the_containers_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(96))
    assert usable_cores(write_files(tmp_path, files)) == cores
