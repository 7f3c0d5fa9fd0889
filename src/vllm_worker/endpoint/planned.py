"""From a recommendation to an endpoint: a new one, or one that gets another model. All of it is pure."""

import math
from dataclasses import replace

from vllm_worker.config.flags import as_text
from vllm_worker.config.references import parse_reference
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planned_model import PlannedModel
from vllm_worker.cost.planner import Recommendation
from vllm_worker.endpoint.changes import with_cuda
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.endpoint.variables import Variables, current
from vllm_worker.fit.case import SIZE_OPTIONS, Parallel
from vllm_worker.fit.concurrency import jobs_at_once
from vllm_worker.fit.memory import batch_limits
from vllm_worker.fit.variants import task_of
from vllm_worker.model.cache import is_a_commit

HTTP_PORT = 80
INIT_TIMEOUT = "RUNPOD_INIT_TIMEOUT"
_DISK_BESIDE_THE_MODEL_GB = 20  # compile caches, adapters and partial downloads
_SLOW_DOWNLOAD_GB_S = 0.05
_START_BESIDE_THE_DOWNLOAD_S = 600
_MIN_POOLING_JOBS = 16  # they are short, so the card would idle during the queue's round trips


def planned(model: PlannedModel, recommendation: Recommendation, given: Variables, *, has_volume: bool) -> Endpoint:
    """`given` has the variables that were stated, which win over the plan's."""
    offer = recommendation.first
    settings = model.deployment.settings
    is_queue = settings.worker_mode == "queue"
    chosen = {name.upper(): as_text(value) for name, value in recommendation.further_options.items()}
    chosen |= _for_its_workers(model, offer)
    excluded = [card for each in recommendation.offers for card in each.pool.excluded]
    active_workers = offer.scaling.active_workers or 0
    return Endpoint(
        is_queue=is_queue,
        pools=tuple(each.pool.id for each in recommendation.offers),
        excluded_cards=tuple(card.runpod_id for card in excluded),
        gpus=offer.count,
        min_cuda=model.cuda,
        min_workers=active_workers,
        max_workers=max(offer.workers, active_workers),
        idle_timeout=offer.scaling.idle_timeout_s or Endpoint.idle_timeout,
        request_count=0
        if is_queue
        else settings.max_concurrency or _max_concurrency(offer) or _jobs_taken_unasked(offer),
        execution_timeout=execution_timeout_s(settings.request_timeout),
        disk_gb=disk_gb(model.size_gb, has_volume=has_volume),
        ports=() if is_queue else (f"{chosen['PORT']}/http",),
        env=dict(sorted((_unless_given(chosen, model) | _for_these_gpus(given, model, offer)).items())),
    )


def execution_timeout_s(request_timeout_s: float) -> float:
    """The worker's own time-out comes first, and says more."""
    return request_timeout_s + 60


def init_timeout_s(model_gb: float) -> int:
    start_s = _START_BESIDE_THE_DOWNLOAD_S + model_gb / _SLOW_DOWNLOAD_GB_S
    return 100 * math.ceil(start_s / 100)


def longer_init_timeout(old: Endpoint | None, model_gb: float) -> str:
    stated_s = old.env.get(INIT_TIMEOUT, "") if old else ""
    return str(max(init_timeout_s(model_gb), int(stated_s) if stated_s.isdecimal() else 0))


def disk_gb(model_gb: float, *, has_volume: bool) -> int:
    return _DISK_BESIDE_THE_MODEL_GB + (0 if has_volume else math.ceil(1.1 * model_gb))


def _jobs_taken_unasked(offer: Offer) -> int:
    plan = offer.plan
    kv_tokens = plan.kv_tokens if task_of(offer.case) == "text" else 0
    return jobs_at_once(kv_tokens, plan.max_model_len, batch_limits(plan.options, offer.case.hardware).sequences)


def _max_concurrency(offer: Offer) -> int | None:
    """Each of several workers takes its share, and no other's."""
    if offer.workers == 1 and offer.share.users <= _jobs_taken_unasked(offer):
        return None
    return max(offer.share.users, _MIN_POOLING_JOBS) if offer.input_ms else offer.share.users


def _for_its_workers(model: PlannedModel, offer: Offer) -> Variables:
    chosen = {INIT_TIMEOUT: str(init_timeout_s(model.size_gb))}
    if _max_concurrency(offer):
        chosen["MAX_CONCURRENCY"] = str(_max_concurrency(offer))
    if offer.scaling.active_workers:  # a worker cannot tell that it is an active one
        chosen["START_MODE"] = "throughput"
    if model.deployment.settings.worker_mode == "http":
        port = model.deployment.env.get("PORT", str(HTTP_PORT))
        chosen |= dict.fromkeys(("PORT", "PORT_HEALTH"), port)
    return chosen


def _unless_given(chosen: Variables, model: PlannedModel) -> Variables:
    """One may be given under another name, or as a flag."""
    return {name: text for name, text in chosen.items() if name not in model.deployment.env}


def _for_these_gpus(given: Variables, model: PlannedModel, offer: Offer) -> Variables:
    """With another number of GPUs than the variables are for, the plan spreads the model over all of them."""
    if Parallel.of(model.deployment.options).gpus == offer.count:
        return given
    return {name: text for name, text in given.items() if name.lower() not in (*SIZE_OPTIONS, "use_all_gpus")}


def pinned(env: Variables, model: PlannedModel) -> Variables:
    """Adds the commits that were read: the model's, and for an adapter its base's too."""
    pins = {}
    if model.base and model.base.commit and not is_a_commit(model.deployment.env.get("BASE_MODEL_REVISION")):
        pins["BASE_MODEL_REVISION"] = model.base.commit
    if not model.named.commit or is_a_commit(model.deployment.model.revision):
        return env | pins
    pins["MODEL_REVISION"] = model.named.commit
    typed = model.deployment.env["MODEL_NAME"]
    reference = parse_reference(typed, "MODEL_NAME")
    if reference.revision:  # a pin in the name would contradict ours, and callers know the model by that name
        pins["MODEL_NAME"] = reference.label
        pins["OPENAI_SERVED_MODEL_NAME_OVERRIDE"] = ",".join(model.deployment.served_names)
    if reference.revision and reference.gguf_file:
        pins["GGUF_FILE"] = reference.gguf_file
    return env | pins


def updated(old: Endpoint, plan: Endpoint, *, states_a_load: bool, has_another_model: bool) -> Endpoint:
    """Takes from a plan the GPUs, and what the model or the load needs more of. All else stays."""
    scales_by_the_load = states_a_load and plan.request_count
    adds_workers = states_a_load and old.max_workers  # a pause is ended only by --max-workers
    sets_a_timeout = current(plan.env).get("REQUEST_TIMEOUT") != current(old.env).get("REQUEST_TIMEOUT")
    new = replace(
        old,
        pools=plan.pools,
        excluded_cards=plan.excluded_cards,
        gpus=plan.gpus,
        max_workers=max(old.max_workers, plan.max_workers) if adds_workers else old.max_workers,
        request_count=plan.request_count if scales_by_the_load else old.request_count,
        execution_timeout=plan.execution_timeout if sets_a_timeout else old.execution_timeout,
        env=plan.env,
    )
    if not has_another_model:
        return new
    return with_cuda(replace(new, disk_gb=max(old.disk_gb, plan.disk_gb)), plan.min_cuda)
