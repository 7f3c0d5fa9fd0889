"""All that comes before the engine: settings, model, fit, and only then the download."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from vllm_worker.config.access import why_closed
from vllm_worker.config.deployment import Deployment, read_deployment
from vllm_worker.config.schema import Schema
from vllm_worker.config.secrets import may_hold_a_secret, texts_in
from vllm_worker.fit import report
from vllm_worker.fit.advice import advised_plan, considering_the_pool
from vllm_worker.fit.case import Case
from vllm_worker.fit.probe import probe
from vllm_worker.fit.verdict import Plan, make_plan
from vllm_worker.logs import keep_secret, log
from vllm_worker.model import cache, prefetch
from vllm_worker.model.download import Downloader
from vllm_worker.model.locate import Located
from vllm_worker.model.parts import Parts, find_parts
from vllm_worker.model.source import Folder
from vllm_worker.startup import writable
from vllm_worker.startup.cache_of_a_plan import with_stored_cache
from vllm_worker.startup.paths import paths_for_vllm
from vllm_worker.startup.prepared import Prepared
from vllm_worker.startup.time_limit import silence_limit_s
from vllm_worker.startup.volume import Volume
from vllm_worker.units import MIB

# The worker fetches media itself (jobs/media.py). A domain that cannot exist keeps vLLM from fetching any.
_NO_MEDIA_HOSTS = ["none.invalid"]


def prepare(
    environ: Mapping[str, str],
    schema: Schema,
    *,
    distrust: bool = False,
    shards_loaded: Callable[[], int] = lambda: 0,
    before_weights: Callable[[Prepared, Downloader], object] = lambda prepared, downloader: None,
    avoided: Volume | None = None,
) -> Prepared:
    """Blocks. Raises Failure. With `distrust`, copies on disk are checked against their hashes.

    `before_weights` is called if the model's weights are all that is left to download.
    Nothing on the volume `avoided` is touched.
    """
    began = time.monotonic()
    deployment = _read_and_log(environ, schema)
    writable.check()
    if avoided:
        deployment = avoided.left_out_of(deployment)
    roots = cache.search_roots(deployment.settings, deployment.env)
    if avoided:
        roots = [root for root in roots if not avoided.contains(root)]

    hardware = probe(schema, environ)
    parts = find_parts(deployment, roots=roots, distrust=distrust)
    case = Case.of(deployment, parts.metadata, hardware, schema)
    plan = _accepted_plan(case, deployment)
    downloader = Downloader(cache.download_roots(deployment.settings, deployment.env), silence_limit_s(deployment))
    downloader.check_space(parts.all)
    checked = time.monotonic()

    if prefetch.suits(plan.options):
        _warm_page_cache(parts.model, hardware.host_ram_bytes or 0, shards_loaded)
    fixed = paths_for_vllm(deployment, parts, downloader)
    fixed["allowed_media_domains"] = _NO_MEDIA_HOSTS
    fixed["disable_uvicorn_access_log"] = plan.options.get("disable_uvicorn_access_log", True)
    case = with_stored_cache(deployment, case, fixed)
    if case.has_stored_cache:
        plan = make_plan(case)
    for line in report.start_lines(case, plan):
        log.info("%s Set START_MODE to choose otherwise.", line)

    _log_commits(parts)
    was_mended = any(part.copy for part in parts.all)
    prepared = Prepared(deployment, case, plan, plan.options | fixed, phases="", was_mended=was_mended)
    downloader.place_of(parts.model, partial(before_weights, prepared, downloader))
    log.info("Weights are in %s.", prepared.options["model"])
    prepared = replace(prepared, withheld=tuple(downloader.withheld))
    return _with_times(prepared, checked - began, time.monotonic() - checked, downloader.fetched_bytes)


def _read_and_log(environ: Mapping[str, str], schema: Schema) -> Deployment:
    deployment = read_deployment(environ, schema)
    if deployment.settings.hf_token:
        keep_secret(deployment.settings.hf_token.get_secret_value())
    for key in deployment.settings.api_keys:
        keep_secret(key)
    for name, value in deployment.options.items():  # vLLM logs its arguments
        for text in texts_in(value) if may_hold_a_secret(name.upper()) else ():
            keep_secret(text)
    closed = why_closed(deployment.settings, deployment.env)
    if closed:
        raise closed
    for note in deployment.notes:
        log.warning("%s", note)
    return deployment


def _log_commits(parts: Parts) -> None:
    for part in parts.all:
        if part.commit:
            log.info("%s is at commit %s.", part.source.label, part.commit)


def _with_times(prepared: Prepared, checks_s: float, download_s: float, fetched_bytes: int) -> Prepared:
    speed = "(on disk)"
    if fetched_bytes:
        speed = f"at {fetched_bytes / MIB / download_s:.0f} MiB/s"
    phases = f"checks {checks_s:.1f} s, download {download_s:.1f} s {speed}"
    return replace(prepared, phases=phases, phase_s={"checks": checks_s, "download": download_s})


def _accepted_plan(case: Case, deployment: Deployment) -> Plan:
    plan = advised_plan(case)
    log.info("%s", "\n  ".join([report.headline(case, plan), *report.table(plan), *report.choices(plan)]))
    for note in plan.notes:
        log.warning("%s", note)
    if plan.failure and deployment.settings.fit_check == "enforce":
        raise considering_the_pool(plan.failure, case, deployment.env.get("RUNPOD_GPU_SIZE", ""))
    if plan.failure:
        log.warning("Starting despite this, as FIT_CHECK=warn: %s", plan.failure)
    if not case.metadata.has_chat_template and "chat_template" not in plan.options:
        log.info("The model has no chat template, so chat requests will fail. CUSTOM_CHAT_TEMPLATE can supply one.")
    return plan


def _warm_page_cache(model: Located, ram_bytes: int, shards_loaded: Callable[[], int]) -> None:
    if isinstance(model.whole, Folder):
        files = [model.whole.path / name for name in model.in_the_whole(model.weight_files)]
        if prefetch.worth_prefetching(files, ram_bytes) and prefetch.stays_cached(files[0]):
            prefetch.prefetch(files, ram_bytes / 2, shards_loaded)
