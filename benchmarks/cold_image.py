"""A start of the CUDA build on a null 4090 whose image is on a slow disk, and not in the page cache.

.venv/bin/python -m benchmarks.cold_image   # needs gcc and libfuse3-dev

The disk is a FUSE mount of the engine's environment. The warm start is the next one on the same mount.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import rig, storage
from benchmarks.cuda_start import on_null_gpu
from tests.cuda.conftest import ENGINE
from vllm_worker.engine.installation import Installation


def main(args, scratch):
    env = on_null_gpu(scratch) | {"MODEL_NAME": str(rig.model_folder(rig.SMOLLM2))}
    listed = Installation(ENGINE).files_of_a_start
    if not listed.exists():
        command = [sys.executable, "-m", "vllm_worker", "install-engine", "--existing"]
        subprocess.run(["env", f"ENGINE_PYTHON={ENGINE}", *command], check=True)
    seconds = defaultdict(list)

    def note(name, mount):
        seconds[name].append(storage.start(env | {"ENGINE_PYTHON": str(mount / "bin/python")})["after"])
        print(name, seconds[name][-1], flush=True)

    for _ in range(args.rounds):
        with storage.slow_volume(ENGINE.parents[1], scratch, args) as mount:
            note("Cold", mount)
            note("Warm", mount)
        shutil.move(listed, scratch / "list")
        try:
            with storage.slow_volume(ENGINE.parents[1], scratch, args) as mount:
                note("Cold, with nothing read ahead", mount)
        finally:
            shutil.move(scratch / "list", listed)

    print("| The image's files | Seconds | Over a warm start, % |\n|---|---|---|")
    for name, values in seconds.items():
        excess = [100 * (value / warm_s - 1) for value, warm_s in zip(values, seconds["Warm"], strict=True)]
        print(f"| {name} | {rig.spread(values)} | {rig.spread(excess, 0) if name != 'Warm' else ''} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mb-s", type=int, default=200)
    parser.add_argument("--latency-ms", type=float, default=2, help="of each read")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
