"""The first job after a pause of the whole worker, while the far end has forgotten its connections without a word.

.venv/bin/python -m benchmarks.pause
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import uvloop
from aiohttp import web

from benchmarks import rig
from vllm_worker.tasks import first_of


class Forgetful:
    def __init__(self):
        self._forgotten = {}  # an event for each connection

    def forget(self):
        for event in self._forgotten.values():
            event.set()

    @web.middleware
    async def middleware(self, request, handler):
        forgotten = self._forgotten.setdefault(request.transport, asyncio.Event())
        response = None if forgotten.is_set() else await first_of(handler(request), forgotten.wait())
        if forgotten.is_set():
            await asyncio.Future()
        return response


async def main(args, scratch):
    far_end = Forgetful()
    usual_s, after_s = [], []
    async with rig.behind_endpoint(
        rig.OUR_WORKER, rig.one_layer_model(scratch), middlewares=[far_end.middleware]
    ) as run:
        await run.backlog([rig.chat(1, False)])
        for _ in range(args.rounds):
            await asyncio.sleep(0.5)
            usual_s.append((await run.backlog([rig.chat(1, False)]))[1])
            await asyncio.sleep(0.5)
            family = run.family()
            for process in family:
                process.suspend()
            far_end.forget()
            await asyncio.sleep(args.seconds)

            job = run.board.submit(rig.chat(1, False))
            woken_s = time.monotonic()
            for process in family:
                process.resume()
            await run.finish(job)
            after_s.append(time.monotonic() - woken_s)
    print(f"A job of one token takes {rig.spread(usual_s, 2)} s, and after a pause {rig.spread(after_s, 2)} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10, help="of each pause")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(main(parser.parse_args(), Path(folder)))
