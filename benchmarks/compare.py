"""Runs this worker, another worker and the bare engine in turn, and prints a table with ratios.

.venv/bin/python -m benchmarks.compare --other 'python /path/to/its/main.py'
"""

import argparse
import asyncio
import contextlib
import os
import random
import re
import shlex
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import uvloop

from benchmarks import rig
from vllm_worker.engine.installation import Installation, engine_environment

SHORT_JOBS, STREAMS, IDLE_SAMPLES, WARM_UP = 600, 150, 5, 60
CALLERS = int(rig.SETTINGS["MAX_CONCURRENCY"])
# name, digits, and whether more is better
MEASURES = {
    "start": ("Process start to first answer, s", 1, False),
    "restart": ("Engine killed to next answer, s", 1, False),
    "first_token": ("First token on an idle worker, ms", 0, False),
    "short": ("8-token jobs a second", 0, True),
    "streams": ("128-token streams a second", 1, True),
    "reasoning": ("The same with a reasoning parser", 1, True),
    "bytes": ("KB uploaded per stream", 1, False),
    "memory": ("Memory of all processes (PSS), MB", 0, False),
    "worker_memory": ("Memory of the worker process (RSS), MB", 0, False),
}
REASONING_PARSER = "olmo3"  # it needs no tokens of its own
HAS_TEXT = re.compile(r'"content": ?"[^"]')


async def measure_start(command, verbose):
    async with rig.behind_endpoint(command, {"MODEL_NAME": str(rig.model_folder(rig.SMOLLM2))}, verbose=verbose) as run:
        await run.backlog([rig.chat(8, False)])
        figures = {"start": time.monotonic() - run.began_s, "memory": rig.pss_mb(run.family())}
        if command == rig.OUR_WORKER:
            run.engine_core().kill()
            figures["restart"] = (await run.backlog([rig.chat(8, False)]))[1]
        return figures


class BehindTheQueue:
    def __init__(self, run):
        self.run, self.last_jobs = run, []

    async def per_second(self, count, tokens, stream, **fields):
        job_input = rig.chat(tokens, stream, ends_by_itself=True)
        job_input["openai_input"] |= fields
        self.last_jobs, took_s = await self.run.backlog([job_input] * count)
        return count / took_s

    async def first_token(self):
        """Yields at the first token, and ends with the stream."""
        job = self.run.board.submit(rig.chat(8, True))
        await job.changed.until(lambda: job.ended or any(HAS_TEXT.search(chunk) for chunk in job.unread), None)
        yield
        await self.run.finish(job)


class EngineAlone:
    """With as many callers as a worker has slots, and no network's delay."""

    def __init__(self, session):
        self._session = session

    def _post(self, tokens, stream):
        return self._session.post(
            "/v1/chat/completions", json=rig.chat(tokens, stream, ends_by_itself=True)["openai_input"]
        )

    async def per_second(self, count, tokens, stream):
        async def caller():
            for _ in range(count // CALLERS):
                async with self._post(tokens, stream) as response:
                    response.raise_for_status()
                    await response.read()

        began_s = time.monotonic()
        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        return count / (time.monotonic() - began_s)

    async def first_token(self):
        async with self._post(8, True) as response:
            while not HAS_TEXT.search((await response.content.readline()).decode() or '"content":"x'):
                pass
            yield
            await response.read()


@contextlib.asynccontextmanager
async def worker(command, settings, verbose):
    async with rig.behind_endpoint(command, settings, verbose=verbose) as run:
        contestant = BehindTheQueue(run)
        await contestant.per_second(1, 2, False)
        contestant.ready_after_s = time.monotonic() - run.began_s
        await contestant.per_second(WARM_UP, 8, True)
        yield contestant


@contextlib.asynccontextmanager
async def engine_alone(settings, verbose):
    """vLLM's own server, in the environment that this worker gives it."""
    installation, port = Installation.find(os.environ), rig.free_port()
    flags = f"--model {settings['MODEL_NAME']} --load-format dummy --dtype float32 --enforce-eager --max-model-len 4096"
    flags += f" --reasoning-parser {settings['REASONING_PARSER']}" if "REASONING_PARSER" in settings else ""
    flags += f" --host 127.0.0.1 --port {port} --disable-uvicorn-access-log"
    command = [installation.python, "-m", "vllm.entrypoints.launchers.api_server.entry", *flags.split()]
    with rig.started(command, engine_environment({}, installation.stored_schema()), verbose) as process:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
            contestant = EngineAlone(session)
            while process.status() != "zombie":
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    await contestant.per_second(WARM_UP, 8, True)
                    break
                await asyncio.sleep(0.5)
            yield contestant


async def idle_latency_ms(contestant):
    samples = []
    for _ in range(IDLE_SAMPLES):
        await asyncio.sleep(random.uniform(0.15, 0.3))  # out of step with any worker's polling
        began_s = time.monotonic()
        async for _ in contestant.first_token():
            samples.append(1000 * (time.monotonic() - began_s))
    return statistics.median(samples)


async def measure_serving(workers, settings, measures, args, note):
    """All stay up and take turns of a few seconds, as the machine's speed drifts from one minute to the next."""
    async with contextlib.AsyncExitStack() as stack:
        starts = {"engine": engine_alone(settings, args.verbose)}
        starts |= {who: worker(command, settings, args.verbose) for who, command in workers.items()}
        contestants = {who: await stack.enter_async_context(start) for who, start in starts.items()}
        for key, measure in measures.items():
            for _ in range(args.turns):
                for who, contestant in contestants.items():
                    note(who, {key: await measure(contestant)})
        for who in workers if "streams" in measures else ():
            run, jobs = contestants[who].run, contestants[who].last_jobs
            uploaded_kb = statistics.mean(run.uploaded_bytes[job.id] for job in jobs) / 1000
            note(who, {"bytes": uploaded_kb, "worker_memory": run.process.memory_info().rss / 1e6})


def short_jobs(contestant):
    return contestant.per_second(SHORT_JOBS, 8, False)


def streams(contestant, **fields):
    return contestant.per_second(STREAMS, 128, True, **fields)


def print_table(figures):
    print("| Measure | This worker | Other worker | Times better | Engine alone | Share of it, % |")
    print("|---|---|---|---|---|---|")
    for key, (name, digits, more_is_better) in MEASURES.items():
        ours, other, engine = (figures[who][key] for who in ("ours", "other", "engine"))
        ratios = [a / b if more_is_better else b / a for a, b in zip(ours, other, strict=False)]
        cells = [(ours, digits), (other, digits), (ratios, 2), (engine, digits)]
        cells.append(([100 * a / b for a, b in zip(ours, engine, strict=False) if more_is_better], 0))
        print(f"| {name} | " + " | ".join(rig.spread(*cell) if cell[0] else "" for cell in cells) + " |")


async def main(args):
    workers = {"ours": rig.OUR_WORKER} | ({"other": shlex.split(args.other)} if args.other else {})
    figures = defaultdict(lambda: defaultdict(list))

    def note(who, measured):
        print(who, {key: round(value, 1) for key, value in measured.items()}, flush=True)
        for key, value in measured.items():
            figures[who][key].append(value)

    for _ in range(args.rounds if args.only != "serving" else 0):
        for who, command in workers.items():
            note(who, await measure_start(command, args.verbose))
    if args.only != "start":
        with tempfile.TemporaryDirectory() as folder:
            model = rig.one_layer_model(Path(folder))
            measures = {"first_token": idle_latency_ms, "short": short_jobs, "streams": streams}
            await measure_serving(workers, model, measures, args, note)
            parsing = model | {"REASONING_PARSER": REASONING_PARSER}
            await measure_serving({"ours": rig.OUR_WORKER}, parsing, {"reasoning": streams}, args, note)
    print_table(figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--other", metavar="COMMAND", help="the command line of another RunPod worker")
    parser.add_argument("--rounds", type=int, default=3, help="of the start")
    parser.add_argument("--turns", type=int, default=9, help="of each measure of serving")
    parser.add_argument("--only", choices=("start", "serving"))
    parser.add_argument("--verbose", action="store_true", help="show the workers' logs")
    uvloop.run(main(parser.parse_args()))
