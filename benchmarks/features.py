"""What each feature buys of a start, or of the rate of jobs.

The machine's speed drifts by more than most effects. So each start without a feature lies between two with it, and is
compared with their mean. A row that changes nothing shows the noise that is left.

.venv/bin/python -m benchmarks.features
"""

import argparse
import contextlib
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import uvloop

from benchmarks import compare, rig
from benchmarks.cuda_start import on_null_gpu, seconds_to_first_poll

STREAM_INTERVALS = (4, 8)  # vLLM's own way to join tokens
CHANGES = ("all", "-prebuilt_kernels", "-fork", "-cuda_start", "none")


async def extra_seconds(start, changes, rounds):
    """Gives what each change adds to a start in each round, and under None the starts with all features."""
    extra_s = defaultdict(list)
    before_s = await start("all")
    for _ in range(rounds):
        for change in changes:
            changed_s = await start(change)
            after_s = await start("all")
            extra_s[change].append(changed_s - statistics.mean([before_s, after_s]))
            extra_s[None].append(after_s)
            print(f"{change}: {changed_s:.1f} s, between {before_s:.1f} and {after_s:.1f}", flush=True)
            before_s = after_s
    return extra_s


async def cuda_starts(args, scratch):
    env = on_null_gpu(scratch) | {"MODEL_NAME": str(rig.model_folder(rig.SMOLLM2))}

    async def start(features):
        return await seconds_to_first_poll(rig.OUR_WORKER, env | {"ENGINE_FEATURES": features})

    return await extra_seconds(start, args.changes or CHANGES, args.rounds)


async def starts_on_a_volume(args, scratch):
    volume = scratch / "volume"
    volume.mkdir()
    env = on_null_gpu(scratch) | {"MODEL_NAME": str(rig.model_folder(rig.SMOLLM2)), "BASE_PATH": str(volume)}
    await seconds_to_first_poll(rig.OUR_WORKER, env, until=lambda: any(volume.rglob("*.zip")))

    async def start(features):
        return await seconds_to_first_poll(rig.OUR_WORKER, env | {"ENGINE_FEATURES": features})

    return await extra_seconds(start, args.changes or ["-kv_size"], args.rounds)


async def cpu_starts(args, scratch):
    model = rig.one_layer_model(scratch / "small")

    async def start(features):
        async with compare.worker(rig.OUR_WORKER, model | {"ENGINE_FEATURES": features}, verbose=False) as worker:
            return worker.ready_after_s

    return await extra_seconds(start, args.changes or ["-cpu_start"], args.rounds)


async def job_rates(scratch, turns, change, measure):
    """Both workers stay up and take turns."""
    model = rig.one_layer_model(scratch / "small")
    rates = defaultdict(list)
    async with contextlib.AsyncExitStack() as stack:
        workers = {}
        for features in ("all", change):
            worker = compare.worker(rig.OUR_WORKER, model | {"ENGINE_FEATURES": features}, verbose=False)
            workers[features] = await stack.enter_async_context(worker)
        for _ in range(turns):
            for features, worker in workers.items():
                rates[features].append(await measure(worker))
            for tokens in STREAM_INTERVALS if change == "-pacing" else ():
                rates[f"stream_interval={tokens}"].append(await measure(workers[change], stream_interval=tokens))
    return rates


STARTS = {"cuda": cuda_starts, "volume": starts_on_a_volume, "cpu": cpu_starts}
RATES = {"streams": ("-pacing", compare.streams), "short_jobs": ("-usage", compare.short_jobs)}


async def main(args, scratch):
    for name, measure in STARTS.items():
        if name in args.only:
            extra_s = await measure(args, scratch)
            print(f"{name}: with all features, a start takes {rig.spread(extra_s.pop(None))} s")
            for change, values in extra_s.items():
                print(f"| `{change}` | {rig.spread(values)} |")
    for name, (change, measure) in RATES.items():
        if name in args.only:
            for features, rates in (await job_rates(scratch, args.turns, change, measure)).items():
                print(f"{features}: {rig.spread(rates)} {name} a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=(*STARTS, *RATES), default=(*STARTS, *RATES))
    parser.add_argument("--change", dest="changes", action="append", help="ENGINE_FEATURES, as in --change=-guards")
    parser.add_argument("--rounds", type=int, default=3, help="of the starts")
    parser.add_argument("--turns", type=int, default=8, help="of the rates")
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(main(parser.parse_args(), Path(folder)))
