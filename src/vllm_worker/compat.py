"""All that lives on only because it was released: old names of modules, of what they held, and of parameters.

Nothing in the worker uses it. The .pyi files under the old names show the documented API to type checkers.
"""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = ("fit", "serving.local")
_MODULES = {
    "config.baked": "config.sources",
    "config.tool_parsers": "plan.parsers",
    "engine.compile_cache": "startup.compile_cache",
    "engine.diagnosis": "diagnosis.causes",
    "engine.extras": "engine.protocol",
    "engine.forkserver": "engine.spawner",
    "engine.gate": "supervision.gate",
    "engine.head_start": "engine.spawner",
    "engine.launcher": "startup.launcher",
    "engine.output": "engine.log_reader",
    "engine.packages": "commands.install_engine",
    "engine.preflight": "startup.preflight",
    "engine.process": "engine.engine_process",
    "engine.recovery": "startup.ladder",
    "engine.rules": "diagnosis.rules",
    "engine.supervisor": "supervision.supervisor",
    "fit.advice": "plan.advice",
    "fit.budget": "plan.memory",
    "fit.case": "plan.setup",
    "fit.choices": "plan.choices",
    "fit.hardware": "plan.hardware",
    "fit.kv_cache": "plan.kv_layout",
    "fit.plan": "plan.verdict",
    "fit.probe": "plan.probe",
    "fit.quantization": "plan.quantization",
    "fit.report": "plan.report",
    "fit.support": "plan.verdict",
    "jobs.exchange": "jobs.job",
    "jobs.merge": "jobs.sse",
    "jobs.parameters": "jobs.preparation",
    "jobs.plain": "jobs.output",
    "jobs.runner": "jobs.running",
    "jobs.shapes": "jobs.calls",
    "model.overrides": "model.checkpoint",
    "serving.local.board": "local.endpoint",
    "serving.local.client_api": "local.endpoint",
    "serving.local.endpoint": "local.endpoint",
    "serving.local.worker_api": "local.endpoint",
    "serving.one_job": "serving.delivery",
    "serving.queued_job": "serving.delivery",
    "serving.uploads": "serving.delivery",
}
# Names that were changed, or that did not move with their module.
_NAMES = {
    "engine.diagnosis": {"diagnose_log": "diagnosis.pasted_log:diagnose_log"},
    "engine.extras": {"PACE_S": "compat:_PACE_KEY"},
    "engine.forkserver": {"Event": "engine.protocol:Message"},
    "engine.head_start": {"HeadStart": "engine.spawner:Spawner"},
    "engine.output": {"Output": "engine.log_reader:LogReader"},
    "engine.gate": {"Ticket": "compat_classes:Ticket", "Gate": "compat_classes:Gate"},
    "engine.launcher": {"Engine": "compat_classes:Engine"},
    "engine.recovery": {
        "Caution": "compat_classes:Caution",
        "safer_options": "compat:_safer_options",
        "after_failed_start": "compat:_after_failed_start",
    },
    "fit.case": {"Case": "plan.setup:Setup"},
    "jobs.exchange": {"Timing": "compat:Timing", "Exchange": "compat:Exchange"},
    "serving.queued_job": {"work_on": "compat:_work_on"},
}
# Methods and properties that a class gets back once its old module is imported.
_MEMBERS = {
    "engine.recovery": {"Precautions.spawn": "_spawn"},
    "engine.preflight": {"Prepared.case": "_case"},
    "engine.process": {"EngineProcess.start": "_start"},
    "jobs.runner": {"Runner.run": "_run"},
}
_OLD_PARAMETERS = {"setup": "case", "precautions": "caution", "spawner": "head_start", "suspicion": "standing"}
_PACE_KEY = "vllm_worker_pace_s"
FitResult = tuple[dict[str, Any], list[str]]


class OldNames:
    """The last finder that Python asks. It makes an old module from the names of the one that took its place."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old_name = name.partition(".")
        if package != "vllm_worker" or old_name not in (*_PACKAGES, *_MODULES):
            return None
        return ModuleSpec(name, self, is_package=old_name in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old_name = module.__name__.partition(".")[2]
        if old_name in _PACKAGES:
            return
        successor = importlib.import_module(f"vllm_worker.{_MODULES[old_name]}")
        names = {name: value for name, value in vars(successor).items() if not name.startswith("_")}
        names |= {name: _resolve(place) for name, place in _NAMES.get(old_name, {}).items()}
        for name, value in names.items():
            setattr(module, name, _with_old_parameters(value))
        for place, member in _MEMBERS.get(old_name, {}).items():
            owner, _, name = place.partition(".")
            setattr(names[owner], name, globals()[member])


def _resolve(place: str) -> Any:
    return pkgutil.resolve_name(f"vllm_worker.{place}")


def _with_old_parameters(value: Any) -> Any:
    """A class is changed in place, so that it stays the very one that the worker uses. It then takes both names."""
    if not getattr(value, "__module__", "").startswith("vllm_worker."):
        return value
    if inspect.isclass(value):
        for name, member in list(vars(value).items()):
            if inspect.isfunction(member) and _renamed_in(member):
                setattr(value, name, _taking_old_names(member))
    return _taking_old_names(value) if inspect.isfunction(value) and _renamed_in(value) else value


def _renamed_in(function: Callable[..., Any]) -> dict[str, str]:
    return {old: new for new, old in _OLD_PARAMETERS.items() if new in inspect.signature(function).parameters}


def _taking_old_names(function: Callable[..., Any]) -> Callable[..., Any]:
    new_names = _renamed_in(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{new_names.get(name, name): value for name, value in kwargs.items()})

    signature = inspect.signature(function)
    parameters = [each.replace(name=_OLD_PARAMETERS.get(name, name)) for name, each in signature.parameters.items()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call


_spawn = property(lambda precautions: "fork" in precautions.dropped_features)
_case = property(lambda prepared: prepared.setup)


def _safer_options(options: Any, caution: Any, batch: Any, measured: Any = None) -> Any:
    return caution.changes(options, batch, measured)


def _after_failed_start(caution: Any, failure: Any, chosen: Any = ()) -> Any:
    """It knows of no earlier attempts. So it counts this one twice, or a kill would be tried again for ever."""
    failed = [_resolve("startup.ladder:FailedStart")(caution, failure) for _ in range(2)]
    return _resolve("startup.ladder:after_failed_starts")(failed, chosen)


async def _start(
    self: Any, arguments: list[str], env: dict[str, str], *, spawn: bool, timeout_s: float, trial: Any
) -> bool:
    features = [name for name in self._server.features if not (spawn and name == "fork")]
    self.begin(_resolve("engine.protocol:Spec")(arguments, env, features))
    is_ready = await self.becomes_ready(timeout_s)
    if is_ready and trial and self.facts.generates:
        await self.client.answers("/v1/completions", trial)
    return is_ready and not await self.is_down()


@dataclass
class Timing:
    """A job now has these fields itself."""

    began_s: float
    admitted_s: float | None = None
    first_token_s: float | None = None
    tokens: int = 0
    prompt_tokens: int = 0
    replays: int = 0
    model: str | None = None
    reply_id: str | None = None


class Exchange:
    def __init__(
        self,
        call: Any,
        send: Any,
        *,
        paced: bool,
        job_id: str | None = None,
        timing: Timing | None = None,
        slot: Any = None,
    ) -> None:
        self.job = _resolve("jobs.job:Job")(id=job_id or "", call=call, send=send, paced=paced)
        self.timing = timing or Timing(self.job.began_s)

    @property
    def can_go_on(self) -> bool:
        return bool(self.job.can_go_on)

    async def attempt(self, engine: Any) -> Any:
        if self.job.body is None:
            await _resolve("jobs.preparation:prepare")(self.job, engine)
        return await self.timed(_resolve("jobs.relay:attempt")(self.job, engine))

    async def timed(self, work: Any) -> Any:
        try:
            return await work
        finally:
            for field in fields(Timing)[1:]:
                setattr(self.timing, field.name, getattr(self.job, field.name))


async def _run(
    self: Any, job_id: str, call: Any, send: Any, *, paced: bool = False, timing: Timing | None = None, slot: Any = None
) -> Any:
    exchange = Exchange(call, send, paced=paced, job_id=job_id, timing=timing)
    return await exchange.timed(self.answer(exchange.job))


async def _work_on(job_id: str, job_input: Any, worker: Any, post_chunk: Any, slot: Any = None) -> Any:
    return await _resolve("serving.delivery:work_on")(job_id, job_input, worker, post_chunk)
