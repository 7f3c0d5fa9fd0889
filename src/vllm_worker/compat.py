"""All that lives on only because it was released: the old names of modules, and of what they held."""

import importlib
import pkgutil
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = ("commands", "fit", "serving.local")
_MODULES = {
    "commands.bake": "tools.image",
    "commands.check_vllm": "tools.check_vllm",
    "commands.diagnose": "tools.diagnose",
    "commands.fit": "tools.fit",
    "commands.http": "tools.serve",
    "commands.install_engine": "tools.install_engine",
    "commands.local": "tools.local",
    "commands.serve": "tools.serve",
    "commands.smoke": "tools.smoke",
    "config.baked": "config.sources",
    "config.tool_parsers": "plan.parsers",
    "engine.compile_cache": "startup.compile_cache",
    "engine.diagnosis": "diagnosis.causes",
    "engine.extras": "engine.protocol",
    "engine.forkserver": "engine.parent",
    "engine.gate": "supervision.gate",
    "engine.head_start": "engine.parent",
    "engine.launcher": "startup.launcher",
    "engine.output": "engine.log_reader",
    "engine.packages": "tools.install_engine",
    "engine.preflight": "startup.preflight",
    "engine.recovery": "supervision.safer_plan",
    "engine.rules": "diagnosis.rules",
    "engine.supervisor": "supervision.supervisor",
    "fit.advice": "plan.advice",
    "fit.budget": "plan.memory",
    "fit.case": "plan.setup",
    "fit.choices": "plan.choices",
    "fit.hardware": "plan.hardware",
    "fit.kv_cache": "plan.memory",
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
    "serving.local.board": "tools.local_endpoint",
    "serving.local.client_api": "tools.local_endpoint",
    "serving.local.endpoint": "tools.local_endpoint",
    "serving.local.worker_api": "tools.local_endpoint",
    "serving.one_job": "serving.delivery",
    "serving.queued_job": "serving.delivery",
    "serving.uploads": "serving.delivery",
}
# Names that were changed, or that did not move with their module.
_NAMES = {
    "commands.bake": {"run": "tools.image:run_bake"},
    "commands.http": {"run": "tools.serve:run_http"},
    "engine.diagnosis": {"diagnose_log": "diagnosis.pasted_log:diagnose_log"},
    "engine.forkserver": {"Event": "engine.protocol:Message"},
    "engine.output": {"Output": "engine.log_reader:LogReader"},
    "engine.recovery": {"safer_options": "startup.caution:safer_options"},
}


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
        for name, value in vars(successor).items():
            if not name.startswith("_"):
                setattr(module, name, value)
        for name, place in _NAMES.get(old_name, {}).items():
            setattr(module, name, _resolve(place))


def _resolve(place: str) -> Any:
    return pkgutil.resolve_name(f"vllm_worker.{place}")
