"""Which compile cache belongs to a plan, and whether one is stored."""

from dataclasses import replace
from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.engine.installation import cache_home
from vllm_worker.fit.case import Case
from vllm_worker.fit.verdict import make_plan
from vllm_worker.startup.compile_cache import TORCHS_FOLDER, CompileCache
from vllm_worker.startup.prepared import Prepared


def cache_for(prepared: Prepared) -> CompileCache:
    return cache_of_plan(prepared.deployment, prepared.case, prepared.options)


def cache_of_plan(deployment: Deployment, case: Case, options: Options) -> CompileCache:
    if "VLLM_CACHE_ROOT" in deployment.env:
        return CompileCache(Path(deployment.env["VLLM_CACHE_ROOT"]), None)
    return CompileCache.of(
        local=cache_home() / "vllm",
        volume=deployment.settings.base_path,
        gpu=case.hardware.name,
        version=case.schema.version,
        options=options,
        baked_dir=deployment.settings.baked_model_dir,
    )


def with_stored_cache(deployment: Deployment, case: Case, paths: Options) -> Case:
    """Looks for compiled code under the plan that would have stored it. `paths` completes a plan's options."""
    if case.start_mode == "fast" or case.hardware.device == "cpu":
        return case
    compiled = replace(case, has_stored_cache=True)
    if "VLLM_CACHE_ROOT" in deployment.env:  # the user's own, of whose plans nothing is known
        is_stored = Path(deployment.env["VLLM_CACHE_ROOT"], TORCHS_FOLDER).is_dir()
    else:
        is_stored = cache_of_plan(deployment, compiled, make_plan(compiled).options | paths).stored is not None
    return compiled if is_stored else case
