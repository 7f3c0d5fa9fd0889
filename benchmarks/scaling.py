"""The worker's own CPU time and memory as jobs get more, longer, and slower to upload.

.venv/bin/python -m benchmarks.scaling
"""

import asyncio
import tempfile
from pathlib import Path

import uvloop
from aiohttp import web

from benchmarks import rig

ROUNDS = 3
SLOW_UPLOAD_S = 5


async def cpu_s(run, inputs):
    before = sum(run.process.cpu_times()[:2])
    await run.backlog(inputs)
    return sum(run.process.cpu_times()[:2]) - before


async def per_job(model, at_once):
    async with rig.behind_endpoint(rig.OUR_WORKER, model | {"MAX_CONCURRENCY": str(at_once)}) as run:
        await run.backlog([rig.chat(8, False)] * at_once)
        costs = [await cpu_s(run, [rig.chat(8, False)] * 1500) / 1500 * 1000 for _ in range(ROUNDS)]
    print(f"CPU per job, {at_once} at once: {rig.spread(costs, 2)} ms", flush=True)


async def per_token_and_slow_uploads(model):
    upload_s = 0

    @web.middleware
    async def slow_api(request, handler):
        await asyncio.sleep(upload_s if "/job-stream/" in request.path else 0)
        return await handler(request)

    async with rig.behind_endpoint(rig.OUR_WORKER, model, middlewares=[slow_api]) as run:
        await run.backlog([rig.chat(8, True)] * 30)
        for tokens in (200, 2000):
            inputs = [rig.chat(tokens, True)] * (60_000 // tokens)
            costs = [await cpu_s(run, inputs) / 60_000 * 1e6 for _ in range(ROUNDS)]
            print(f"CPU per token, streams of {tokens}: {rig.spread(costs, 0)} us", flush=True)

        upload_s, sizes_mb = SLOW_UPLOAD_S, []
        streams = asyncio.create_task(run.backlog([rig.chat(4000, True)] * 30))
        while not streams.done():
            sizes_mb.append(run.process.memory_info().rss / 1e6)
            await asyncio.sleep(0.1)
        await streams
    print(f"Memory when an upload takes {SLOW_UPLOAD_S} s: {sizes_mb[0]:.0f} MB before, at most {max(sizes_mb):.0f} MB")


async def main():
    with tempfile.TemporaryDirectory() as folder:
        model = rig.one_layer_model(Path(folder))
        for at_once in (30, 300):
            await per_job(model, at_once)
        await per_token_and_slow_uploads(model)


if __name__ == "__main__":
    uvloop.run(main())
