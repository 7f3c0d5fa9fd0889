"""What each feature buys: the start on a null 4090, and jobs a second on the CPU, with each one off in turn.

.venv/bin/python -m benchmarks.features
"""

import argparse
import contextlib
import shlex
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import uvloop

from benchmarks import compare, rig, storage
from benchmarks.cuda_start import on_null_gpu, seconds_to_first_poll
from tests.support import CPU_FEATURES, CUDA_FEATURES
from tests.support.endpoint import in_thread, serving

DOWNLOAD_MB_S = 200
FIRST, DOWNLOAD, SECOND = "First worker, s", "With 4.3 GB to download, s", "Second on a volume, s"
ON_THE_CPU, SHORT, STREAMS = "CPU start, s", "8-token jobs a second", "128-token streams a second"


def contestants(features, other):
    """By the name of its row, a command and its setting."""
    choices = ["all", *(f"-{name}" for name in features), "none"]
    found = {choice: (rig.OUR_WORKER, {"ENGINE_FEATURES": choice}) for choice in choices}
    return found | ({"other": (shlex.split(other), {})} if other else {})


async def measure_starts(args, scratch, note):
    env = on_null_gpu(scratch) | {"MODEL_NAME": str(rig.model_folder(rig.SMOLLM2)), "START_MODE": "fast"}
    volume = scratch / "volume"
    volume.mkdir()
    on_volume = env | {"BASE_PATH": str(volume)}
    await seconds_to_first_poll(rig.OUR_WORKER, on_volume, until=lambda: any(volume.rglob("*.zip")))
    storage.write_model(scratch / "large")
    with in_thread(serving(storage.SlowHub(scratch / "large", DOWNLOAD_MB_S * 1e6).handle)) as url:
        hub = {"MODEL_NAME": "org/model", "HF_ENDPOINT": url, "HF_HUB_OFFLINE": None, "NULL_GPU_READS_WEIGHTS": "1"}
        for _ in range(args.rounds):
            for row, (command, setting) in contestants(CUDA_FEATURES, args.other).items():
                note(row, FIRST, await seconds_to_first_poll(command, env | setting))
            for row in ("all", "-kv_size"):
                note(row, SECOND, await seconds_to_first_poll(rig.OUR_WORKER, on_volume | {"ENGINE_FEATURES": row}))
            for row in ("all", "-early_setup"):
                downloading = env | hub | {"ENGINE_FEATURES": row, "HF_HUB_CACHE": str(scratch / "hub")}
                note(row, DOWNLOAD, await seconds_to_first_poll(rig.OUR_WORKER, downloading))
                shutil.rmtree(scratch / "hub")


async def measure_serving(args, scratch, note):
    """All stay up and take turns, as the machine's speed drifts."""
    model = rig.one_layer_model(scratch / "small")
    async with contextlib.AsyncExitStack() as stack:
        workers = {}
        for row, (command, setting) in contestants(CPU_FEATURES, args.other).items():
            workers[row] = await stack.enter_async_context(compare.worker(command, model | setting, verbose=False))
            note(row, ON_THE_CPU, workers[row].ready_after_s)
        for _ in range(args.turns):
            for column, measure in ((SHORT, compare.short_jobs), (STREAMS, compare.streams)):
                for row, worker in workers.items():
                    note(row, column, await measure(worker))


async def main(args, scratch):
    figures = defaultdict(lambda: defaultdict(list))

    def note(row, column, value):
        print(f"{row}: {column} {value:.1f}", flush=True)
        figures[row][column].append(value)

    if args.only != "serving":
        await measure_starts(args, scratch, note)
    if args.only != "start":
        await measure_serving(args, scratch, note)
    columns = list(figures["all"])
    print(f"| ENGINE_FEATURES | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for row, cells in figures.items():
        print(f"| `{row}` | " + " | ".join(rig.spread(cells[name]) if cells[name] else "" for name in columns) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--other", metavar="COMMAND", help="the command line of another worker, for a row of its own")
    parser.add_argument("--rounds", type=int, default=3, help="of the starts")
    parser.add_argument("--turns", type=int, default=5, help="of each measure of serving")
    parser.add_argument("--only", choices=("start", "serving"))
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(main(parser.parse_args(), Path(folder)))
