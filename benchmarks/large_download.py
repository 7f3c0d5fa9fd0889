"""A start of the CUDA build on a null 4090 that downloads 16 GB in Qwen3-8B's shape from a Hub on loopback.

.venv/bin/python -m benchmarks.large_download --other 'python /path/to/its/main.py'   # needs 17 GB of disk

The floor is the time that curl takes to store the same files, plus what follows the download in any start.
"""

import argparse
import asyncio
import shlex
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import rig, storage
from benchmarks.cuda_start import on_null_gpu, seconds_to_first_poll
from tests.support.endpoint import in_thread, serving
from tests.support.models import llama

QWEN3_8B = llama(36, 4096, 12288, 32, 8, 151936, 8192)


def transfer_s(url, files, folder):
    folder.mkdir()
    began_s = time.monotonic()
    urls = [f"{url}/org/model/resolve/main/{file.name}" for file in files]
    subprocess.run(
        ["curl", "-fs", "--no-progress-meter", "--parallel", "--remote-name-all", *urls], cwd=folder, check=True
    )
    return time.monotonic() - began_s


def main(args, scratch):
    files = storage.write_model(scratch / "model", QWEN3_8B, is_sparse=True)
    env = on_null_gpu(scratch, QWEN3_8B["vocab_size"]) | {"NULL_GPU_READS_WEIGHTS": "1"}
    workers = {"This worker": rig.OUR_WORKER}
    workers["Without rehearsal"] = ["env", "ENGINE_FEATURES=-rehearsal", *rig.OUR_WORKER]
    workers |= {"The other worker": shlex.split(args.other)} if args.other else {}
    cache, seconds = scratch / "cache", defaultdict(list)

    with in_thread(serving(storage.SlowHub(scratch / "model", args.mb_s * 1e6).handle)) as url:
        hub = {"MODEL_NAME": "org/model", "HF_ENDPOINT": url, "HF_HUB_OFFLINE": None, "HF_HUB_CACHE": str(cache)}
        for _ in range(args.rounds):
            seconds["The transfer alone"].append(transfer_s(url, files, cache))
            shutil.copytree(
                scratch / "model", cache, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
            )
            phases = storage.start(env | {"MODEL_NAME": str(cache)})
            following_s = phases["weights"] + phases["compile"] + phases["server"]
            seconds["The floor"].append(seconds["The transfer alone"][-1] + following_s)
            print(f"The floor: {seconds['The floor'][-1]:.1f} s, with {phases}", flush=True)
            for name, command in workers.items():
                shutil.rmtree(cache)
                seconds[name].append(asyncio.run(seconds_to_first_poll(command, env | hub, verbose=args.verbose)))
                print(f"{name}: {seconds[name][-1]:.1f} s", flush=True)
            shutil.rmtree(cache)

    print("| Start | Seconds | Over the floor, % |\n|---|---|---|")
    for name, values in seconds.items():
        excess = [100 * (value / floor_s - 1) for value, floor_s in zip(values, seconds["The floor"], strict=True)]
        print(f"| {name} | {rig.spread(values)} | {rig.spread(excess, 0) if name in workers else ''} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--other", metavar="COMMAND", help="the command line of another RunPod worker")
    parser.add_argument("--mb-s", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--verbose", action="store_true", help="show the workers' logs")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
