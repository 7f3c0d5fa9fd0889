"""The engine process: vLLM's AsyncLLMEngine, with vLLM's own OpenAI app on a Unix socket."""

import argparse
import asyncio
import importlib
import json
import multiprocessing.connection
import os
import sys
import traceback
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any, NoReturn

import uvloop
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.api_server.entry import build_and_serve, build_async_engine_client
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.logger import configure_logging_from_args
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_worker import lifetime
from vllm_worker.engine import protocol
from vllm_worker.engine.protocol import MAX_PROMPTS_VARIABLE
from vllm_worker.inside import core, cpu, cuda, evidence, kernels, notice, resolvers, standby, streams
from vllm_worker.inside.items import ItemsMiddleware
from vllm_worker.inside.overlap import Overlap
from vllm_worker.inside.patches import MOST_PROMPTS, PULSE
from vllm_worker.inside.tape import TapeMiddleware

_PULSE_INTERVAL_S = 0.2
_MIDDLEWARE = (ItemsMiddleware, TapeMiddleware, notice.NoticeMiddleware)  # the last is the outermost


class BadArgumentsError(Exception):
    pass


def main(messages_fd: str, spec_path: str) -> None:
    """The way in for an engine that was spawned rather than forked."""
    evidence.record_errors()
    serve(int(messages_fd), json.loads(Path(spec_path).read_text())["arguments"])


def preload() -> None:
    importlib.import_module("vllm.v1.engine.async_llm")
    if current_platform.is_cpu():
        cpu.preload()
    elif current_platform.is_cuda():
        cuda.preload()


def make_parser() -> Any:
    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def parse(arguments: list[str]) -> argparse.Namespace:
    def refuse(message: str) -> NoReturn:
        raise BadArgumentsError(f"vllm serve: error: {message}")

    parser = make_parser()
    parser.error = refuse
    args: argparse.Namespace = parser.parse_args(arguments)
    ServeSubcommand().validate(args)
    return args


def serve(pipe: int, arguments: list[str]) -> NoReturn:
    if current_platform.is_cpu():
        cpu.keep_forking()
    try:
        helpers = kernels.build_beside_the_load()
        if "VLLM_MAX_COMPLETION_PROMPTS" not in os.environ:  # as a variable, it would change the compile cache's key
            MOST_PROMPTS.set(int(os.environ[MAX_PROMPTS_VARIABLE]))
        args = parse(arguments)
        args.middleware = [*args.middleware, *(f"{kind.__module__}.{kind.__name__}" for kind in _MIDDLEWARE)]
        configure_logging_from_args(args)
        streams.install()
        notice.install(pipe)
        core.install()
        resolvers.install()
        with ExitStack() as while_starting:
            while_starting.callback(lifetime.dismiss, helpers)
            if current_platform.is_cuda():
                while_starting.enter_context(standby.standing_by())
            uvloop.run(_run(pipe, args, while_starting))
    except BaseException as error:
        evidence.record(error)
        traceback.print_exc()
    _exit()


def _exit() -> NoReturn:
    """Skips vLLM's shutdown, which can take seconds or hang. The fork server kills what remains."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


async def _run(pipe: int, args: argparse.Namespace, while_starting: ExitStack) -> None:
    address, sock = setup_server(args, reuse_port=False)
    async with AsyncExitStack() as stack:
        with Overlap().while_waiting():
            engine = await stack.enter_async_context(build_async_engine_client(args))
        while_starting.close()
        sock.listen(2048)  # the worker's first request now waits for the app, so nobody has to poll
        evidence.send(pipe, await _facts(engine))
        children = multiprocessing.active_children()
        serving = asyncio.create_task(build_and_serve(engine, address, sock, args))
        await _pulse(pipe, engine, serving)
        if serving.done():
            serving.result()
        evidence.send(pipe, protocol.CoreDied(tuple(await _exit_codes(children))))
        _exit()


async def _facts(engine: Any) -> protocol.Facts:
    config = engine.vllm_config
    tasks, measured = tuple(await engine.get_supported_tasks()), evidence.kv_bytes_file()
    return protocol.Facts(
        max_model_len=config.model_config.max_model_len,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        kv_tokens=config.cache_config.kv_cache_size_tokens or 0,
        generates="generate" in tasks,
        tasks=tasks,
        kv_bytes=int(measured.read_text()) if measured.exists() else 0,
    )


async def _pulse(pipe: int, engine: Any, serving: "asyncio.Task[Any]") -> None:
    """EngineCore answers calls only between steps, so an answer proves that its loop turns, even in a long prefill."""
    ask = PULSE.original()
    call = asyncio.ensure_future(ask(engine))
    while not (engine.errored or serving.done()):
        await asyncio.sleep(_PULSE_INTERVAL_S)
        if call.done() and not engine.errored:
            if call.exception() is None:  # a call that failed proves nothing
                evidence.send(pipe, protocol.Pulse())
            call = asyncio.ensure_future(ask(engine))


async def _exit_codes(children: list[Any]) -> list[int]:
    """Of those that have ended. One of vLLM's threads may be reaping them at this very moment."""
    ended = [child for child in children if multiprocessing.connection.wait([child.sentinel], timeout=0)]
    for _ in range(100):
        if all(child.exitcode is not None for child in ended):
            break
        await asyncio.sleep(0.01)
    return [child.exitcode for child in ended if child.exitcode]
