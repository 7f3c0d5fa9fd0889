"""A start of the CUDA build on a null 4090 with 4.3 GB of weights, from a slow Hub and from a slow volume.

.venv/bin/python -m benchmarks.storage   # needs gcc and libfuse3-dev

The floor is the transfer at the full rate, plus all that follows the loading of the weights in a start from RAM.
"""

import argparse
import asyncio
import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from aiohttp import web

from benchmarks import rig
from benchmarks.cuda_start import on_null_gpu
from tests.cuda.checkpoints import tensors_of
from tests.support.endpoint import in_thread, serving
from tests.support.hub import Hub, Repo, refusal
from tests.support.models import llama, safetensors_header
from tests.support.processes import wait_until

CONFIG = llama(8, 4096, 14336, 32, 8, 49152, 8192)
SHARDS, PIECE = 4, bytes(2**20)
# With any of these, the worker leaves the reading to vLLM.
LOADERS = [f"SAFETENSORS_LOAD_STRATEGY={name}" for name in ("lazy", "eager", "prefetch")]


def write_model(folder, config=CONFIG, *, is_sparse=False):
    shutil.copytree(rig.model_folder(rig.SMOLLM2), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = list(tensors_of(config).items())
    for shard in range(SHARDS):
        header, size = safetensors_header(dict(tensors[shard::SHARDS]))
        with (folder / f"model-{shard + 1}-of-{SHARDS}.safetensors").open("wb") as file:
            file.writelines([header, *[PIECE] * (0 if is_sparse else size // len(PIECE))])
            file.truncate(len(header) + size)
            os.fsync(file.fileno())
    return sorted(folder.glob("*.safetensors"))


def _sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class SlowHub(Hub):
    """All downloads share one link."""

    def __init__(self, folder, bytes_per_s):
        super().__init__()
        self._folder, self.bytes_per_s, self._free_at_s = folder, bytes_per_s, 0
        sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
        self._hashes = {name: _sha256(folder / name) for name in sizes}
        self.repos["org/model"] = Repo(dict.fromkeys(sizes, b""), sizes)

    async def handle(self, request):
        if "/tree/" not in request.path:
            return await super().handle(request)
        if not re.search(r"/tree/\w+$", request.path):
            return refusal(404, "EntryNotFound")
        sizes = self.repos["org/model"].sizes  # vLLM's own downloader lists the files this way
        files = [{"type": "file", "path": name, "size": sizes[name], "oid": oid} for name, oid in self._hashes.items()]
        return web.json_response(files)

    async def _send(self, request, name, content, commit):
        size, span = self.repos["org/model"].sizes[name], request.http_range
        first, end = span.start or 0, min(size, span.stop or size)
        headers = {"ETag": f'"{self._hashes[name]}"', "X-Repo-Commit": commit, "Content-Length": str(end - first)}
        response = web.StreamResponse(status=206 if "Range" in request.headers else 200, headers=headers)
        await response.prepare(request)
        with (self._folder / name).open("rb") as file:
            for offset in range(first, end, len(PIECE)) if request.method == "GET" else ():
                length = min(len(PIECE), end - offset)
                is_zeros = offset >= len(PIECE) and name.endswith(".safetensors")  # reading them would take RAM and CPU
                piece = memoryview(PIECE)[:length] if is_zeros else os.pread(file.fileno(), length, offset)
                self._free_at_s = max(self._free_at_s, time.monotonic() - 0.05) + len(piece) / self.bytes_per_s
                await asyncio.sleep(self._free_at_s - time.monotonic())
                await response.write(piece)
                if is_zeros:
                    self.last_byte_s = time.monotonic()
        return response


def start(env):
    """Gives the seconds of the whole start, and of each phase."""
    shutil.rmtree(env["HOME"], ignore_errors=True)
    Path(env["HOME"]).mkdir()
    env = {name: value for name, value in (os.environ | rig.SETTINGS | env).items() if value is not None}
    command = [*rig.OUR_WORKER, "--test_input", '{"route": "/health"}']
    log = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    if not (ready := re.search(r"Ready after.*", log)):
        raise SystemExit(log)
    return {name: float(seconds) for name, seconds in re.findall(r"(\w+) ([\d.]+) s", ready[0])}


@contextlib.contextmanager
def slow_volume(folder, scratch, args, *, keeps_cache=True):
    """A new mount, of which nothing is in the page cache."""
    program, mount = scratch / "slow_volume", scratch / "mount"
    source = Path(__file__).with_name("slow_volume.c")
    subprocess.run(["gcc", "-O2", "-I/usr/include/fuse3", source, "-o", program, "-lfuse3", "-lm"], check=True)
    mount.mkdir(exist_ok=True)
    numbers = (args.mb_s * 1e6, args.latency_ms / 1000, int(keeps_cache))
    with subprocess.Popen([program, folder, *map(str, numbers), mount]) as server:
        try:
            wait_until(mount.is_mount, 10)
            yield mount
        finally:
            server.terminate()


def main(args, scratch):
    folder = scratch / "model"
    transfer_s = sum(file.stat().st_size for file in write_model(folder)) / args.mb_s / 1e6
    env = on_null_gpu(scratch) | {"MODEL_NAME": str(folder), "START_MODE": "fast", "NULL_GPU_READS_WEIGHTS": "1"}
    slow_hub = SlowHub(folder, args.mb_s * 1e6)  # which reads the files, and so brings them into RAM
    seconds, floors_s = defaultdict(list), []

    def note(name, phases):
        seconds[name].append(phases["after"])
        print(name, phases, flush=True)

    for _ in range(args.rounds):
        note("In RAM", warm := start(env))
        floors_s.append(max(warm["after"], transfer_s + warm["compile"] + warm["server"]))
        with in_thread(serving(slow_hub.handle)) as url, tempfile.TemporaryDirectory(dir=scratch) as cache:
            hub = {"MODEL_NAME": "org/model", "HF_ENDPOINT": url, "HF_HUB_OFFLINE": None, "HF_HUB_CACHE": cache}
            note("From the Hub", start(env | hub))
        for loader in ("", *args.loaders):
            with slow_volume(folder, scratch, args) as mount:
                setting = dict([loader.split("=")]) if loader else {}
                note(f"On the volume {loader}".strip(), start(env | setting | {"MODEL_NAME": str(mount)}))
        with slow_volume(folder, scratch, args, keeps_cache=False) as mount:
            note("On a volume that drops its cache", start(env | {"MODEL_NAME": str(mount)}))
    print(f"The floor is {rig.spread(floors_s)} s.\n| Weights | Seconds | Over the floor, % |\n|---|---|---|")
    for name, values in seconds.items():
        excess = [100 * (value / floor_s - 1) for value, floor_s in zip(values, floors_s, strict=True)]
        print(f"| {name} | {rig.spread(values)} | {rig.spread(excess, 0) if name != 'In RAM' else ''} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mb-s", type=int, default=200, help="of the Hub and of the volume")
    parser.add_argument("--latency-ms", type=float, default=2, help="of each read from the volume")
    parser.add_argument("--loaders", nargs="*", default=LOADERS, metavar="VARIABLE=VALUE")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
