"""What a feature is, and how it finds its hooks. docs/architecture.md says how to add one."""

import argparse
import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, MutableMapping
from pathlib import Path
from typing import Any

from vllm_worker.config.features import FEATURES
from vllm_worker.engine import protocol

Outputs = AsyncGenerator[Any, None]
Generate = Callable[..., Outputs]  # the engine's `generate`
AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
App = Callable[[AsgiMessage, Receive, Send], Awaitable[None]]

_LONGEST_CHAIN = 6
_FEATURE_BY_FILE = {str(Path(__file__).with_name(f"{name}.py")): name for name in FEATURES}


class StepAsideError(Exception):
    """The feature cannot work here, and has changed nothing."""


class RefusedRequestError(ValueError):
    """A feature refuses one request. vLLM answers a ValueError with 400."""


class Hook:
    """A name that a feature replaces or calls. Its owner is a module or `module:Class`, or the first of several."""

    def __init__(self, owners: str | tuple[str, ...], name: str, parameters: tuple[str, ...] = ()) -> None:
        self.owners = (owners,) if isinstance(owners, str) else owners
        self.name = name
        self._parameters = parameters  # those that it must begin with, after any self

    def check(self) -> None:
        target = self.get()
        if not self._parameters:
            return
        found = tuple(name for name in inspect.signature(target).parameters if name != "self")
        if found[: len(self._parameters)] != self._parameters:
            raise StepAsideError(f"{self.name} no longer takes {', '.join(self._parameters)}")

    def get(self) -> Any:
        return getattr(self._owner(), self.name)

    def set(self, value: Any) -> None:
        setattr(self._owner(), self.name, value)

    def wrap(self, wrapper: Callable[..., Any]) -> None:
        """The wrapper gets the original function, and then its arguments."""
        original = self.get()
        self.set(functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    def wrap_method(self, wrapper: Callable[..., Any]) -> None:
        """The wrapper gets the bound original, the instance and the arguments. The method may be a static one."""
        original = inspect.getattr_static(self._owner(), self.name)

        @functools.wraps(self.get())
        def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original.__get__(instance), instance, *args, **kwargs)

        self.set(method)

    def _owner(self) -> Any:
        for place in self.owners:
            with contextlib.suppress(ImportError, AttributeError):
                owner = pkgutil.resolve_name(place)
                getattr(owner, self.name)
                return owner
        raise StepAsideError(f"{self.owners[0]} has no {self.name}")


GENERATE = Hook("vllm.v1.engine.async_llm:AsyncLLM", "generate", ("prompt", "sampling_params", "request_id"))


class Feature:
    """The moments at which a feature may act, in their order. Its file has one instance, named FEATURE."""

    hooks: tuple[Hook, ...] = ()

    def applies(self, wanted: Collection[str]) -> bool:
        """Returns False where it has nothing to do, such as on another kind of device. That is worth no warning."""
        return True

    def preload(self) -> None:
        """Runs once in the fork server, after vLLM's imports."""

    def configure(self, args: argparse.Namespace) -> None:
        """May add to vLLM's parsed arguments, or raise StepAsideError."""

    def install(self) -> None:
        """Runs in the engine process and in each one that vLLM spawns."""

    def while_starting(self) -> contextlib.AbstractContextManager[object]:
        """Is entered before there are threads, and left once the model is loaded."""
        return contextlib.nullcontext()

    async def on_ready(self, engine: Any, facts: protocol.Facts) -> protocol.Facts:
        """May add to the facts, or raise StepAsideError."""
        return facts

    def wrap_generate(self, generate: Generate, engine: Any) -> Generate:
        """Returns the `generate` that vLLM's app is to call. A feature that does this lists GENERATE as a hook."""
        return generate


def find(wanted: Collection[str]) -> dict[str, Feature]:
    """Returns the features that apply and have all of their hooks. Nothing is changed yet."""
    found = {}
    for name in wanted:
        try:
            if load(name).applies(wanted):
                found[name] = checked(name)
        except Exception as error:  # also that of an import at the top of its file
            protocol.send(protocol.SteppedAside(name, reason_of(error)))
    return found


def load(name: str) -> Feature:
    feature: Feature = importlib.import_module(f"vllm_worker.inside.features.{name}").FEATURE
    return feature


def checked(name: str) -> Feature:
    feature = load(name)
    for hook in feature.hooks:
        hook.check()
    return feature


@contextlib.contextmanager
def may_step_aside(name: str, features: dict[str, Feature]) -> Iterator[None]:
    try:
        yield
    except StepAsideError as error:
        del features[name]
        protocol.send(protocol.SteppedAside(name, reason_of(error)))


def reason_of(error: Exception) -> str:
    text = str(error) if isinstance(error, StepAsideError) else f"{type(error).__name__}: {error}"
    return text[:300]


def install_in_spawned_process() -> None:
    for feature in find(os.environ.get(protocol.FEATURES_VARIABLE, "").split()).values():
        feature.install()


def is_cuda_build() -> bool:
    return bool(importlib.import_module("torch").version.cuda)


def add_middleware(args: argparse.Namespace, middleware: type) -> None:
    """A later one is further out."""
    args.middleware = [*args.middleware, f"{middleware.__module__}.{middleware.__name__}"]


def header(scope: AsgiMessage, name: str) -> bytes | None:
    value: bytes | None = dict(scope.get("headers", ())).get(name.encode())
    return value


def with_body_put_back(first: AsgiMessage, receive: Receive) -> Receive:
    unread = [first]

    async def receive_again() -> AsgiMessage:
        return unread.pop() if unread else await receive()

    return receive_again


def report_fatal(error: BaseException) -> None:
    """Sends the worker an exception and its causes. The worker then ends the engine."""
    chain: list[dict[str, Any]] = []
    link: BaseException | None = error
    while link is not None and len(chain) < _LONGEST_CHAIN:
        chain.append({"types": [kind.__name__ for kind in type(link).__mro__], "message": str(link)[:2000]})
        link = link.__cause__ or link.__context__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    codes = [frame.f_code for frame in frames]
    features = [_FEATURE_BY_FILE[code.co_filename] for code in codes if code.co_filename in _FEATURE_BY_FILE]
    functions = [code.co_name for code in codes]
    described: dict[str, Any] = {"chain": chain, "functions": functions[-100:], "features": features[-10:]}
    described["files"] = [code.co_filename for code in codes[-100:]]
    if frames:
        # The text in the source of the function that raised it. A request can have written none of that.
        literals = [text for text in codes[-1].co_consts if isinstance(text, str)]
        chain[0]["literals"] = " ".join(literals)[:8000]
        described["package"] = frames[-1].f_globals.get("__name__", "").partition(".")[0]
    protocol.send(protocol.Raised(described))


def was_raised_by_a_feature(error: BaseException) -> bool:
    """Returns False for an error that only passed through a feature on its way out of vLLM."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    return innermost.f_code.co_filename in _FEATURE_BY_FILE and not isinstance(error, RefusedRequestError)
