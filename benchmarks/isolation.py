"""What a large request costs itself and the others: at a usual size, at ten times that, and past the limit.

.venv/bin/python -m benchmarks.isolation
"""

import asyncio
import contextlib
import io
import tempfile
import time
from base64 import b64encode
from pathlib import Path

import aiohttp
import orjson
import uvloop
from PIL import Image

from benchmarks import rig

HI = {"role": "user", "content": "Hi"}
CHAT = "/v1/chat/completions"


def with_schema(size):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(size)}}
    return {
        "messages": [HI],
        "max_tokens": 1,
        "structured_outputs": {"json": schema | {"required": list(schema["properties"])}},
    }


def with_tools(size):
    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": {"type": "object"}}} for n in range(size)]
    return {"messages": [HI], "max_tokens": 1, "tools": tools, "tool_choice": "none"}


# The usual size, the route, and the body of a size.
KINDS = {
    "Messages": (50, CHAT, lambda size: {"messages": [HI] * size, "max_tokens": 1}),
    "Items of /v1/responses": (50, "/v1/responses", lambda size: {"input": [HI] * size, "max_output_tokens": 1}),
    "Tools": (50, CHAT, with_tools),
    "Properties of a schema": (50, CHAT, with_schema),
    "Prompts": (50, "/v1/completions", lambda size: {"prompt": ["Hi"] * size, "max_tokens": 1}),
}


def hostile_requests():
    png = io.BytesIO()
    Image.new("1", (13_000, 13_000)).save(png, "PNG")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"}}
    return {
        "A PNG of 13,000 x 13,000": (CHAT, {"messages": [{"role": "user", "content": [image]}]}),
        "8 MB of token ids": ("/v1/completions", {"prompt": [12345] * 1_400_000}),
    }


async def measure(session, worker, route, body):
    async def send():
        async with session.post(route, data=content, headers={"Content-Type": "application/json"}) as response:
            await response.read()
            return response.status, time.monotonic() - began_s

    content, before_bytes, ping_s, grown_bytes = orjson.dumps(body), worker.memory_info().rss, 0, 0
    began_s = time.monotonic()
    request = asyncio.create_task(send())
    while not request.done():
        pinged_s = time.monotonic()
        await session.get("/ping")
        ping_s = max(ping_s, time.monotonic() - pinged_s)
        grown_bytes = max(grown_bytes, worker.memory_info().rss - before_bytes)
        await asyncio.sleep(0.005)
    status, took_s = request.result()
    return f"{status} in {1000 * took_s:.0f} ms, /ping {1000 * ping_s:.0f} ms, +{grown_bytes / 1e6:.0f} MB"


async def main(model):
    port = rig.free_port()
    with rig.started(rig.OUR_WORKER, model | {"WORKER_MODE": "http", "PORT": str(port)}, verbose=False) as worker:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
            while worker.status() != "zombie":
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    await session.post(CHAT, json=with_schema(1))  # it waits for the engine
                    break
                await asyncio.sleep(0.5)
            print("| Request | 50 | 500 | 50,000 |\n|---|---|---|---|")
            for name, (size, route, body) in KINDS.items():
                await measure(session, worker, route, body(1))
                cells = [await measure(session, worker, route, body(size * times)) for times in (1, 10, 1000)]
                print(f"| {name} | {' | '.join(cells)} |")
            for name, (route, body) in hostile_requests().items():
                print(f"{name}: {await measure(session, worker, route, body)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(main(rig.one_layer_model(Path(folder))))
