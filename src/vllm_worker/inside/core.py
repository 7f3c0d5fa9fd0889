"""The plain core: vLLM's AsyncLLMEngine, with vLLM's own OpenAI app on a Unix socket. It patches nothing."""

import argparse
import asyncio
import contextlib
import multiprocessing.connection
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import uvloop
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.api_server.entry import build_and_serve, build_async_engine_client
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.logger import configure_logging_from_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_worker.config.flags import from_values
from vllm_worker.engine import protocol
from vllm_worker.inside import features
from vllm_worker.inside.features import App, AsgiMessage, Feature, Generate, Outputs, Receive, Send

_LOOK_AGAIN_S = 0.2


class BadArgumentsError(Exception):
    pass


def main(spec_path: str) -> None:
    """The way in for an engine that is spawned."""
    protocol.send(protocol.Imported())
    serve(protocol.Spec.read(Path(spec_path)))


def make_parser() -> Any:
    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def parse(arguments: list[str]) -> argparse.Namespace:
    def refuse(message: str) -> NoReturn:
        raise BadArgumentsError(f"vllm serve: error: {message}")

    parser = make_parser()
    parser.error = refuse
    args: argparse.Namespace = parser.parse_args(arguments)
    vars(args).update({name: from_values(items) for name, items in vars(args).items() if isinstance(items, list)})
    ServeSubcommand().validate(args)
    return args


def serve(spec: protocol.Spec) -> NoReturn:
    try:
        sys.argv[1:] = spec.arguments  # vLLM looks there for --numa-bind
        args = parse(spec.arguments)
        configure_logging_from_args(args)
        if args.middleware:
            args.middleware = [f"{__name__}.{InnerDoor.__name__}", *args.middleware]
            features.add_middleware(args, OuterDoor)
        active = _activate(spec.features, args)
        with contextlib.ExitStack() as while_starting:
            for feature in active.values():
                while_starting.enter_context(feature.while_starting())
            uvloop.run(_run(args, active, while_starting))
    except BaseException as error:
        traceback.print_exc()
        features.report_fatal(error)
    _exit()


def _activate(wanted: list[str], args: argparse.Namespace) -> dict[str, Feature]:
    active = features.find(wanted)
    for name, feature in list(active.items()):
        with features.may_step_aside(name, active):
            feature.configure(args)
    for feature in active.values():
        feature.install()
    if active:
        features.add_middleware(args, BugCatcher)
    os.environ[protocol.FEATURES_VARIABLE] = " ".join(active)
    return active


async def _run(args: argparse.Namespace, active: dict[str, Feature], while_starting: contextlib.ExitStack) -> None:
    address, sock = setup_server(args, reuse_port=False)
    async with build_async_engine_client(args) as engine:
        while_starting.close()
        # Only now, as in EngineCore's environment it would change the key of the compile cache.
        os.environ.setdefault("VLLM_MAX_COMPLETION_PROMPTS", os.environ.get(protocol.MAX_PROMPTS_VARIABLE, "1024"))
        if args.enable_lora:
            _tell_resolvers_the_models_name()
        sock.listen(2048)  # the worker's first request now waits for the app, so nobody has to poll
        protocol.send(await _facts(engine, active))
        children = multiprocessing.active_children()
        serving = asyncio.create_task(build_and_serve(_as_the_app_sees(engine, active), address, sock, args))
        while not (engine.errored or serving.done()):
            await asyncio.sleep(_LOOK_AGAIN_S)
        if serving.done():
            serving.result()
        protocol.send(protocol.CoreDied(tuple(await _exit_codes(children))))
        _exit()


async def _facts(engine: Any, active: dict[str, Feature]) -> protocol.Facts:
    config = engine.vllm_config
    tasks = tuple(await engine.get_supported_tasks())
    facts = protocol.Facts(
        max_model_len=config.model_config.max_model_len,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        kv_tokens=getattr(config.cache_config, "kv_cache_size_tokens", None) or 0,
        generates="generate" in tasks,
        tasks=tasks,
        kv_bytes=config.cache_config.kv_cache_memory_bytes or 0,
        vocabulary=config.model_config.get_vocab_size(),
        embedding_size=_only_embedding_size(config.model_config) if "embed" in tasks else 0,
        breakable_graph_tokens=_breakable_graph_tokens(config.compilation_config),
    )
    for name, feature in list(active.items()):
        with features.may_step_aside(name, active):
            facts = await feature.on_ready(engine, facts)
    return replace(facts, features=tuple(active))


def _breakable_graph_tokens(config: Any) -> int:
    are_on = getattr(config, "use_breakable_cudagraph", os.environ.get(protocol.BREAKABLE_GRAPHS_VARIABLE) == "1")
    if not (are_on and getattr(config.cudagraph_mode, "name", "NONE") != "NONE"):
        return 0
    sizes = [value for name, value in vars(config).items() if "cudagraph_capture" in name and value]
    return max((max(size) if isinstance(size, list) else size for size in sizes), default=0)


def _only_embedding_size(model_config: Any) -> int:
    """Returns 0 for a model that has several. In a config of its own, the name can mean the size of its input."""
    is_unclear = getattr(model_config, "is_matryoshka", True) or hasattr(model_config.hf_config, "embedding_size")
    return 0 if is_unclear else getattr(model_config, "embedding_size", 0)


async def _exit_codes(children: list[Any]) -> list[int]:
    """Returns the exit codes of the children that have ended. One of vLLM's threads may still be reaping them."""
    ended = [child for child in children if multiprocessing.connection.wait([child.sentinel], timeout=0)]
    for _ in range(100):
        if all(child.exitcode is not None for child in ended):
            break
        await asyncio.sleep(0.01)
    return [child.exitcode for child in ended if child.exitcode]


def _exit() -> NoReturn:
    """Skips vLLM's shutdown, which can take seconds or hang. The fork server kills what remains."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _tell_resolvers_the_models_name() -> None:
    """vLLM's LoRA resolvers compare an adapter's base model with `--model`, which the worker has made a path."""
    with contextlib.suppress(ImportError, AttributeError):  # they then work as they do for any model in a folder
        from vllm.lora.resolver import LoRAResolverRegistry as registry

        for name in list(registry.get_supported_resolvers()):
            registry.register_resolver(f"{name}, by the model's name", _ResolverByName(registry.get_resolver(name)))


@dataclass
class _ResolverByName:
    resolver: Any

    async def resolve_lora(self, model_path: str, lora_name: str) -> Any:
        return await self.resolver.resolve_lora(os.environ[protocol.MODEL_NAME_VARIABLE], lora_name)


def _as_the_app_sees(engine: Any, active: dict[str, Feature]) -> Any:
    own: Any = getattr(engine, "generate", None)  # if it is gone, so are the features that wrap it
    generate = own
    for feature in active.values():
        generate = feature.wrap_generate(generate, engine)
    return engine if generate is own else _EngineProxy(engine, generate)


class _EngineProxy:
    """The engine, with the features' `generate`."""

    def __init__(self, engine: Any, generate: Generate) -> None:
        self._engine = engine
        self._generate = generate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(self, *args: Any, **kwargs: Any) -> Outputs:
        with _bugs_of_features_are_fatal():
            async with contextlib.aclosing(self._generate(*args, **kwargs)) as outputs:
                async for output in outputs:
                    yield output


@dataclass
class InnerDoor:
    """The middleware just inside the operator's."""

    app: App
    behind: ClassVar[App]

    def __post_init__(self) -> None:
        InnerDoor.behind = self.app

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


@dataclass
class OuterDoor:
    """Takes the worker's own requests past the operator's middleware, which may ask for its callers' keys."""

    app: App

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        app = InnerDoor.behind if features.header(scope, protocol.OWN_HEADER) else self.app
        await app(scope, receive, send)


@dataclass
class BugCatcher:
    """The outermost middleware, around those of the features."""

    app: App

    async def __call__(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        with _bugs_of_features_are_fatal():
            await self.app(scope, receive, send)


@contextlib.contextmanager
def _bugs_of_features_are_fatal() -> Iterator[None]:
    """vLLM would answer 500 to this request and to all like it. After a death, the worker restarts without that one."""
    try:
        yield
    except Exception as error:
        if features.was_raised_by_a_feature(error):
            features.report_fatal(error)
        raise
