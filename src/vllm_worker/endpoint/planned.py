"""From a recommendation to an endpoint: a new one, or one that gets another model. All of it is pure."""

import math
from dataclasses import replace

from vllm_worker.config.flags import as_text
from vllm_worker.config.schema import Schema
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planned_model import PlannedModel
from vllm_worker.cost.planner import Recommendation
from vllm_worker.cost.speed import Load, requests_held
from vllm_worker.endpoint.changes import with_cuda
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.endpoint.variables import Variables, current, for_planning, holds_secret, is_reference, is_setting
from vllm_worker.fit.case import MOST_CONCURRENCY, SIZE_OPTIONS, Parallel
from vllm_worker.logs import is_secret_name

HTTP_PORT = 80
INIT_TIMEOUT = "RUNPOD_INIT_TIMEOUT"
_DISK_BESIDE_THE_MODEL_GB = 20  # compile caches, adapters and partial downloads
_SLOW_DOWNLOAD_GB_S = 0.05
_START_BESIDE_THE_DOWNLOAD_S = 600
_ALWAYS_TAKEN_JOBS = 4  # by a worker that sizes its concurrency itself
_TYPICAL_REQUEST = Load(input_tokens=2048, output_tokens=0)  # by which it does so
_MIN_POOLING_JOBS = 16  # they are short, so the card would idle during the queue's round trips


def planned(model: PlannedModel, recommendation: Recommendation, given: Variables, *, has_volume: bool) -> Endpoint:
    """`given` has the variables that the model was read with, and those that only a worker can read."""
    offer = recommendation.first
    settings = model.deployment.settings
    is_queue = settings.worker_mode == "queue"
    chosen = {name.upper(): as_text(value) for name, value in recommendation.further_options.items()}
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
        request_count=0 if is_queue else _max_concurrency(offer) or _jobs_taken_unasked(offer),
        execution_timeout=execution_timeout_s(settings.request_timeout),
        disk_gb=disk_gb(model.size_gb, has_volume=has_volume),
        ports=() if is_queue else (f"{HTTP_PORT}/http",),
        env=dict(sorted((_variables(model, offer, given) | chosen).items())),
    )


def execution_timeout_s(request_timeout_s: float) -> float:
    """The worker's own time-out comes first, and says more."""
    return request_timeout_s + 60


def init_timeout_s(model_gb: float) -> int:
    start_s = _START_BESIDE_THE_DOWNLOAD_S + model_gb / _SLOW_DOWNLOAD_GB_S
    return 100 * math.ceil(start_s / 100)


def disk_gb(model_gb: float, *, has_volume: bool) -> int:
    return _DISK_BESIDE_THE_MODEL_GB + (0 if has_volume else math.ceil(1.1 * model_gb))


def _jobs_taken_unasked(offer: Offer) -> int:
    return max(_ALWAYS_TAKEN_JOBS, min(requests_held(offer.plan, _TYPICAL_REQUEST) or 0, MOST_CONCURRENCY))


def _max_concurrency(offer: Offer) -> int | None:
    """Each of several workers takes its share, and no other's."""
    if offer.workers == 1 and offer.share.users <= _jobs_taken_unasked(offer):
        return None
    return max(offer.share.users, _MIN_POOLING_JOBS) if offer.input_ms else offer.share.users


def _variables(model: PlannedModel, offer: Offer, given: Variables) -> Variables:
    deployment = model.deployment
    settings = {name: text for name, text in deployment.env.items() if is_setting(name, model.schema)}
    settings.pop("VLLM_CONFIG_FILE", None)  # its content is among the others
    if Parallel.of(deployment.options).gpus != offer.count:  # the plan spreads the model over all of them
        for name in (*SIZE_OPTIONS, "use_all_gpus"):
            settings.pop(name.upper(), None)
    if "chat_template" in deployment.options:  # a file of this machine travels as text
        settings["CUSTOM_CHAT_TEMPLATE"] = deployment.options["chat_template"]
    readable = for_planning(given)
    for name, text in given.items():
        if readable.get(name) != text and is_setting(name, model.schema):
            settings[name] = text

    chosen = {INIT_TIMEOUT: str(init_timeout_s(model.size_gb))}
    if _max_concurrency(offer):
        chosen["MAX_CONCURRENCY"] = str(_max_concurrency(offer))
    if offer.scaling.active_workers:  # a worker cannot tell that it is an active one
        chosen["START_MODE"] = "throughput"
    if deployment.settings.worker_mode == "http":
        chosen |= dict.fromkeys(("PORT", "PORT_HEALTH"), str(HTTP_PORT))
    return chosen | settings


def not_for_an_old_endpoint(recommendation: Recommendation, old: Endpoint) -> list[str]:
    """Its callers count on its replies as they are. So it gets only a parser that it has, and the context it has."""
    old_env = current(old.env)
    names = []
    for option, value in recommendation.further_options.items():
        name = option.upper()
        is_kept = old_env.get(name) == str(value) if name == "MAX_MODEL_LEN" else name in old_env
        if not is_kept:
            names.append(name)
    return names


def with_another_model(old: Endpoint, plan: Endpoint, schema: Schema, *, states_a_load: bool) -> Endpoint:
    """The plan replaces the worker's settings and the GPUs. A load can add workers, but never takes one away."""
    kept = {name: text for name, text in old.env.items() if _outlives_the_model(name, text, schema)}
    references = {name: text for name, text in old.env.items() if is_reference(text) and name != "MODEL_NAME"}
    env = kept | plan.env | references
    if old.env.get(INIT_TIMEOUT, "").isdecimal():
        env[INIT_TIMEOUT] = max(old.env[INIT_TIMEOUT], env[INIT_TIMEOUT], key=int)
    keeps_timeout = old.execution_timeout and "REQUEST_TIMEOUT" not in plan.env
    scales_by_the_load = states_a_load and plan.request_count
    adds_workers = states_a_load and old.max_workers  # a pause is ended only by --max-workers
    new = replace(
        old,
        pools=plan.pools,
        excluded_cards=plan.excluded_cards,
        gpus=plan.gpus,
        max_workers=max(old.max_workers, plan.max_workers) if adds_workers else old.max_workers,
        request_count=plan.request_count if scales_by_the_load else old.request_count,
        execution_timeout=old.execution_timeout if keeps_timeout else plan.execution_timeout,
        disk_gb=max(old.disk_gb, plan.disk_gb),
        ports=plan.ports or old.ports,
        env=env,
    )
    return with_cuda(new, plan.min_cuda)


def _outlives_the_model(name: str, text: str, schema: Schema) -> bool:
    if name in ("MODEL_NAME", "VLLM_EXTRA_ARGS"):  # the keys among the arguments are kept by themselves
        return False
    return is_secret_name(name) or holds_secret(name, text) or not is_setting(name, schema)
