"""The worker's own event loop, in a process that is really stopped."""

import signal
import subprocess
import sys
import time

PROGRAM = """
import asyncio, time
from vllm_worker.serving.worker import _Loop

async def main():
    ticking = asyncio.create_task(loop.clock.tick())
    await asyncio.sleep(0)
    async with asyncio.timeout(1.8):
        print("waiting", flush=True)
        await loop.clock.until_woken(0)
        await asyncio.sleep(0.01)
    print(loop.clock.paused_s > 1.9)

loop = _Loop()
loop.run_until_complete(main())
"""


def test_a_limit_stands_still_during_a_pause_and_the_waking_is_noticed():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == "True\n"
