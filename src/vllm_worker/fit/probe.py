"""Reads this machine. GPUs are read through NVML, which opens no CUDA context and so takes no memory."""

import contextlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pynvml

from vllm_worker.config.schema import Schema
from vllm_worker.failures import Code, Failure
from vllm_worker.fit.hardware import Hardware

_CGROUP = Path("/sys/fs/cgroup")
_OTHER_ACCELERATORS = {
    "dev/kfd": "an AMD GPU",
    "dev/accel": "a Gaudi, TPU or NPU accelerator",
    "dev/accel0": "a TPU",
    "dev/neuron0": "an AWS Neuron device",
}
_OLDEST_CAPABILITY = 7.5  # the image's kernels start here


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    capability: float
    is_slice: bool = False


def probe(schema: Schema, environ: Mapping[str, str]) -> Hardware:
    total_ram, free_ram = host_memory()
    if schema.device == "cpu":
        return Hardware("CPU", total_ram, free_ram, device="cpu", host_ram_bytes=total_ram)
    driver_cuda, present = read_gpus()
    gpus = visible(present, environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        raise no_gpu()
    _check_age(gpus, driver_cuda, schema, environ)
    return Hardware(
        name=gpus[0].name,
        total_bytes=min(gpu.total_bytes for gpu in gpus),
        free_bytes=min(gpu.free_bytes for gpu in gpus),
        count=len(gpus),
        capability=min(gpu.capability for gpu in gpus),
        host_ram_bytes=total_ram,
        shared_memory_bytes=shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None,
        idle_slices=sum(gpu.is_slice and gpu not in gpus for gpu in present),
    )


def read_gpus() -> tuple[int, list[Gpu]]:
    """Returns the driver's CUDA version (13000 is 13.0) and the GPUs. With no NVIDIA driver, that is 0 and none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return 0, []
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            message = "The host's NVIDIA driver and its library are of different versions (a driver/library mismatch)."
            raise _unavailable(message, "Retry on another worker. This host needs a reboot.") from error
        raise _unavailable(f"The NVIDIA driver does not start ({error}).", "Retry on another worker.") from error
    try:
        gpus = [gpu for index, handle in enumerate(_permitted_handles()) for gpu in _devices_of(index, handle)]
        return pynvml.nvmlSystemGetCudaDriverVersion(), gpus
    except pynvml.NVMLError as error:
        raise _unavailable(f"The NVIDIA driver does not answer ({error}).", "Retry on another worker.") from error
    finally:
        pynvml.nvmlShutdown()


def _permitted_handles() -> list[Any]:
    """NVML also counts a card that the container is denied. CUDA neither counts nor numbers it."""
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                raise
    return handles


def _devices_of(index: int, handle: Any) -> list[Gpu]:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    slices = _mig_slices(handle)
    return [
        Gpu(
            index,
            pynvml.nvmlDeviceGetUUID(device),
            pynvml.nvmlDeviceGetName(device),
            *_memory(device),
            float(f"{major}.{minor}"),
            bool(slices),
        )
        for device in slices or [handle]
    ]


def _mig_slices(handle: Any) -> list[Any]:
    slices = []
    with contextlib.suppress(pynvml.NVMLError):  # most cards have no MIG
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError):  # an empty slot, or another container's
                    slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return slices


def _memory(device: Any) -> tuple[int, int]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2)
        return memory.total - memory.reserved, memory.free  # CUDA's total leaves out the driver's reserve
    except pynvml.NVMLError:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device)
        return memory.total, memory.free


def visible(gpus: list[Gpu], cuda_visible_devices: str | None) -> list[Gpu]:
    """Follows CUDA's rules: the list ends at its first bad entry, and a process sees at most one MIG slice."""
    if cuda_visible_devices is not None:
        chosen = []
        for entry in (part.strip() for part in cuda_visible_devices.split(",")):
            matches = [gpu for gpu in gpus if entry == str(gpu.index) or (entry and gpu.uuid.startswith(entry))]
            if not matches:
                break
            chosen.append(matches[0])
        gpus = chosen
    return [gpu for gpu in gpus if gpu.is_slice][:1] or gpus


def no_gpu(root: Path = Path("/")) -> Failure:
    other = next((name for path, name in _OTHER_ACCELERATORS.items() if (root / path).exists()), None)
    found = f"This machine has {other}, but no NVIDIA GPU" if other else "No NVIDIA GPU is visible"
    fix = "Deploy on an NVIDIA GPU (with Docker, pass --gpus all), and check CUDA_VISIBLE_DEVICES."
    return _unavailable(f"{found}, and this build of vLLM runs only on CUDA.", fix)


def _check_age(gpus: list[Gpu], driver_cuda: int, schema: Schema, environ: Mapping[str, str]) -> None:
    needed_major = int((schema.cuda_version or "0").split(".")[0])  # a driver runs any minor version of its major
    if driver_cuda // 1000 < needed_major and environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0") in ("0", ""):
        found = f"{driver_cuda // 1000}.{driver_cuda % 1000 // 10}"
        message = f"The host's driver supports CUDA {found}, but this image needs CUDA {schema.cuda_version}."
        fix = f"Allow only CUDA {needed_major}.0 and later on the endpoint, or use the image tagged -cu129."
        raise _unavailable(message, fix)
    old = next((gpu for gpu in gpus if gpu.capability < _OLDEST_CAPABILITY), None)
    if old:
        message = f"{old.name} has compute capability {old.capability}; vLLM needs {_OLDEST_CAPABILITY}."
        raise _unavailable(message, "Choose a newer GPU.")


def _unavailable(message: str, fix: str) -> Failure:
    return Failure(Code.GPU_UNAVAILABLE, message, fix)


def host_memory(cgroup: Path = _CGROUP) -> tuple[int, int]:
    """Returns the total and free bytes, within the container's limit. The page cache counts as free."""
    machine = psutil.virtual_memory()
    for limit_file, stat_file, used_key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limit = int((cgroup / limit_file).read_text())
            used = _counter(cgroup / stat_file, used_key)
            return min(machine.total, limit), min(machine.available, limit - used)
    return machine.total, machine.available


def oom_kills(cgroup: Path = _CGROUP) -> int:
    return _counter(cgroup / "memory.events", "oom_kill") + _counter(cgroup / "memory/memory.oom_control", "oom_kill")


def _counter(file: Path, key: str) -> int:
    try:
        return int(dict(line.split() for line in file.read_text().splitlines()).get(key, 0))
    except (OSError, ValueError):
        return 0
