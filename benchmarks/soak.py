"""Runs mixed jobs while the engine is killed, stopped and run out of memory at random, and checks every answer.

At the end the host falls sick, and the worker must leave with no more than one job blamed.

.venv/bin/python -m benchmarks.soak
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import uvloop
from aiohttp import web

from benchmarks import rig
from tests.support.endpoint import chat, completion, events_in
from tests.support.models import varied_model
from tests.support.processes import WITH_FAULTS, is_running

# With their weights. The search for a poison job takes several restarts.
FAULTS = {
    "SIGKILL of EngineCore": 5,
    "SIGKILL of the engine process": 5,
    "SIGKILL, and another during the restart": 3,
    "SIGSTOP": 2,
    "out of memory": 4,
    "a pause of the whole worker": 2,
    "a poison job": 1,
}
PAUSE_S = 5  # longer than the stall timeout
LONG_STREAM = {"prompt": "Long:", "temperature": 0, "max_tokens": 3000, "ignore_eos": True, "stream": True}
SLOWLY = {"vllm_xargs": {"fault": "slow", "seconds": 0.01}}
REFUSED_UPLOADS = 0.01
JOBS_BETWEEN_FAULTS = 60  # at least; a job that meets fault after fault rightly fails
WITH_TOOLS = {
    "ENABLE_AUTO_TOOL_CHOICE": "1",
    "TOOL_CALL_PARSER": "hermes",
    "STRUCTURED_OUTPUTS_CONFIG": '{"backend": "xgrammar", "disable_any_whitespace": true}',
}
DIGITS = {"type": "object", "properties": {"n": {"type": "string", "pattern": "^[0-9]{24}$"}}, "required": ["n"]}
TOOL = {
    "type": "function",
    "function": {"name": "f", "strict": True, "parameters": DIGITS | {"additionalProperties": False}},
}
HOSTILE = [
    {"prompt": "Hi", "temperature": -1},
    {"messages": [{"role": "user", "content": "Hi"}] * 5000},
    {"route": "/v1/responses", "body": {"input": [{}] * 2000}},
    completion(stop_token_ids=list(range(5000))),
    completion(structured_outputs={"json": {"type": "array", "minItems": 10**9}}),
    completion(n=10**6),
]


def kinds_of_job():
    """Pairs of a job and the unstreamed job whose answer it must have."""
    for number, tokens in enumerate((1, 8, 8, 16, 32, 64, 128)):
        prompt, fields = f"Story {number}:", {"max_tokens": tokens, "ignore_eos": True}
        plain = {"prompt": prompt, "temperature": 0} | fields
        yield from ((plain | {"stream": stream}, plain) for stream in (False, True))
        for shape in (chat, completion):
            yield from ((shape(prompt, **fields, stream=stream), shape(prompt, **fields)) for stream in (False, True))
    call = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 128}
    call["logit_bias"] = dict.fromkeys(
        map(str, range(17, 111)), 100
    )  # the visible characters, or it writes only spaces
    yield from ((chat(prompt, **call, stream=True), chat(prompt, **call)) for prompt in ("One", "Two", "Three"))
    yield from ((job, job) for job in HOSTILE)


def text_of(items):
    """With the arguments of tool calls, which vLLM spaces otherwise when it streams them."""
    replies = events_in(items) if items and isinstance(items[0], str) else items
    text = ""
    for choice in (choice for reply in replies if isinstance(reply, dict) for choice in reply["choices"]):
        said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        text += said.get("content") or ""
        text += "".join(call["function"].get("arguments") or "" for call in said.get("tool_calls") or ()).replace(
            " ", ""
        )
    return text


def answer_of(job):
    """What /stream and /status say."""
    if job.status != "COMPLETED":
        return json.loads(job.outcome["error"])["code"]
    return text_of(job.unread), text_of(job.outcome["output"])


def is_blamed(job):
    failure = json.loads(job.outcome["error"]) if job.status == "FAILED" else {}
    return failure.get("status") == 503 and not failure["retryable"]


async def next_core(run, other_than=None):
    while True:
        with contextlib.suppress(StopIteration, psutil.Error):
            if (core := run.engine_core()) != other_than:
                return core
        await asyncio.sleep(0.02)


async def pause(run):
    """As FlashBoot does."""
    family = [run.process, *run.process.children(recursive=True)]
    for process in family:
        process.suspend()
    await asyncio.sleep(PAUSE_S)
    for process in family:
        process.resume()


def submit_first(run, job):
    submitted = run.board.submit(job)
    run.board.queue.rotate()
    return submitted


async def blamed_on_a_sick_host(run, fault_file):
    """Every reply fails at its twentieth token, and short jobs pass. Returns once the worker has left."""
    fault_file.write_text("sick")
    blamed = 0
    for number in itertools.count():
        job = run.board.submit(completion(f"Story {number}:", max_tokens=4 if number % 5 else 32, ignore_eos=True))
        while job.status in ("IN_QUEUE", "IN_PROGRESS"):
            if not is_running(run.process):
                return blamed
            await asyncio.sleep(0.05)
        blamed += is_blamed(job)
        if blamed > 1:
            return blamed


async def harm(run, fault, scratch):
    """Gives a job that was sent at that moment, once it has ended, and the seconds that this took."""
    core, began_s, probe = await next_core(run), time.monotonic(), completion()
    if fault == "out of memory":
        probe = completion(vllm_xargs={"fault": "oom", "once": str(scratch / str(began_s))})
    elif fault == "a poison job":
        probe = completion(str(began_s), vllm_xargs={"fault": "poison"})  # the same one again would be refused at once
    elif fault == "a pause of the whole worker":
        await pause(run)
    elif fault == "SIGSTOP":
        core.suspend()
    else:
        (core.parent() if "engine process" in fault else core).kill()
    if "during the restart" in fault:
        (await next_core(run, other_than=core)).kill()
    return await run.finish(submit_first(run, probe), None), time.monotonic() - began_s


async def main(args, scratch):
    chance = random.Random(args.seed)

    @web.middleware
    async def flaky_api(request, handler):
        refuses = request.method == "POST" and chance.random() < REFUSED_UPLOADS
        return web.Response(status=chance.choice([429, 500, 503])) if refuses else await handler(request)

    env = varied_model(scratch) | WITH_FAULTS | WITH_TOOLS | {"FAULT_FILE": str(scratch / "fault")}
    env |= {"MAX_ENGINE_RESTARTS": "1000", "ENGINE_STALL_TIMEOUT": "2"}
    async with rig.behind_endpoint(rig.OUR_WORKER, env, verbose=args.verbose, middlewares=[flaky_api]) as run:
        kinds = [(job, answer_of(await run.finish(run.board.submit(twin), None))) for job, twin in kinds_of_job()]
        long_answer = answer_of(await run.finish(run.board.submit(LONG_STREAM), None))
        long_streams = []
        jobs = [(run.board.submit(job), expected) for job, expected in chance.choices(kinds, k=args.jobs)]
        faults = iter(chance.choices(list(FAULTS), list(FAULTS.values()), k=args.faults))
        recovery_s, sizes, counts, calm_until = defaultdict(list), [], Counter(), 0
        for number, (job, _) in enumerate(jobs, 1):
            await run.finish(job, None)
            is_due = sum(map(len, recovery_s.values())) < number / (0.9 * args.jobs) * args.faults
            for fault in itertools.islice(faults, is_due and number > calm_until):
                if fault == "a poison job":
                    long_streams.append((submit_first(run, LONG_STREAM | SLOWLY), long_answer))
                probe, took_s = await harm(run, fault, scratch)
                for stream, _ in long_streams:  # or it would meet fault after fault
                    await run.finish(stream, None)
                recovery_s[fault].append(took_s)
                is_right = is_blamed(probe) if fault == "a poison job" else probe.status == "COMPLETED"
                counts["faults mishandled"] += not is_right
                calm_until = args.jobs - len(run.board.queue) + JOBS_BETWEEN_FAULTS
            if number % (args.jobs // 5) == 0:
                sizes.append((f"{run.process.memory_info().rss / 1e6:.0f}", str(run.process.num_fds())))
                print(f"{number} jobs so far", flush=True)
        counts["blamed on a sick host, beyond one"] = max(0, await blamed_on_a_sick_host(run, scratch / "fault") - 1)
        for job, expected in [*jobs, *long_streams]:
            differs = answer_of(job) != expected
            lost = job.retries > 0 or (job.status != "COMPLETED" and differs)
            counts.update(lost=lost, duplicated=run.ends[job.id] > 1, wrong=not lost and differs)
            counts["wrongly blamed"] += is_blamed(job)
            if differs:
                print(f"Expected {expected!r:.300}, got {answer_of(job)!r:.300} {job.outcome.get('error', '')}")
    injected = sum(map(len, recovery_s.values()))
    print(f"{args.jobs} jobs, {injected} faults: " + ", ".join(f"{n:d} {what}" for what, n in counts.items()))
    for fault, seconds in recovery_s.items():
        print(f"{fault}, {len(seconds)} times: {rig.spread(seconds)} s until a job sent then has ended")
    for name, values in zip(("MB of memory", "open files"), zip(*sizes, strict=True), strict=True):
        print(f"The worker's {name} after each fifth: {', '.join(values)}")
    return any(counts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="show the worker's log")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(uvloop.run(main(parser.parse_args(), Path(folder))))
