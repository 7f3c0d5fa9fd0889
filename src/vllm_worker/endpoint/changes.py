"""What an endpoint should become: from a plan, from the one that exists, and from the flags. All of it is pure."""

import math
from argparse import Namespace
from dataclasses import replace

from vllm_worker.config import images
from vllm_worker.config.schema import Schema
from vllm_worker.config.values import tidy, unquote, version_numbers
from vllm_worker.cost.ranking import Offer
from vllm_worker.cost.speed import Load, requests_held
from vllm_worker.endpoint.planning import Requirements, cuda_for
from vllm_worker.endpoint.settings import Endpoint, image_reference
from vllm_worker.endpoint.variables import Variables, is_reference, is_setting
from vllm_worker.failures import invalid_request
from vllm_worker.logs import is_secret_name
from vllm_worker.plan.setup import MOST_CONCURRENCY, SIZE_OPTIONS, Parallel

HTTP_PORT = 80
_DISK_BESIDE_THE_MODEL_GB = 20  # compile caches, adapters and partial downloads
_SLOW_DOWNLOAD_GB_S = 0.05
_START_BESIDE_THE_DOWNLOAD_S = 600
_ALWAYS_TAKEN_JOBS = 4  # by a worker that sizes its concurrency itself
_TYPICAL_REQUEST = Load(input_tokens=2048, output_tokens=0)  # by which it does so


def planned(requirements: Requirements, offer: Offer, *, has_volume: bool) -> Endpoint:
    settings = requirements.deployment.settings
    is_queue = settings.worker_mode == "queue"
    slices = [card for card in offer.pool.cards if card.is_slice and offer.count > 1]  # a process can use only one
    jobs_at_once = offer.share.users if offer.workers > 1 else max(offer.share.users, _jobs_taken_unasked(offer))
    return Endpoint(
        is_queue=is_queue,
        pools=(offer.pool.id,),
        excluded_cards=tuple(card.runpod_id for card in (*offer.pool.excluded, *slices)),
        gpus=offer.count,
        min_cuda=requirements.cuda,
        max_workers=offer.workers,
        request_count=0 if is_queue else jobs_at_once,
        execution_timeout=execution_timeout_s(settings.request_timeout),
        disk_gb=disk_gb(offer.model_gb, has_volume=has_volume),
        ports=() if is_queue else (f"{HTTP_PORT}/http",),
        env=_variables(requirements, offer),
    )


def execution_timeout_s(request_timeout_s: float) -> float:
    """The worker's own time-out comes first, and says more."""
    return request_timeout_s + 60


def disk_gb(model_gb: float, *, has_volume: bool) -> int:
    return _DISK_BESIDE_THE_MODEL_GB + (0 if has_volume else math.ceil(1.1 * model_gb))


def _jobs_taken_unasked(offer: Offer) -> int:
    return max(_ALWAYS_TAKEN_JOBS, min(requests_held(offer.plan, _TYPICAL_REQUEST) or 0, MOST_CONCURRENCY))


def _variables(requirements: Requirements, offer: Offer) -> Variables:
    deployment = requirements.deployment
    given = {name: text for name, text in deployment.env.items() if is_setting(name, offer.setup.schema)}
    given.pop("VLLM_CONFIG_FILE", None)  # its content is among the others
    if Parallel.of(deployment.options).gpus != offer.count:  # the plan spreads the model over all of them
        given = {name: text for name, text in given.items() if name.lower() not in (*SIZE_OPTIONS, "use_all_gpus")}
    if "chat_template" in deployment.options:  # a file of this machine travels as text
        given["CUSTOM_CHAT_TEMPLATE"] = deployment.options["chat_template"]
    start_s = _START_BESIDE_THE_DOWNLOAD_S + offer.model_gb / _SLOW_DOWNLOAD_GB_S
    chosen = {"RUNPOD_INIT_TIMEOUT": str(100 * math.ceil(start_s / 100))}
    if offer.workers > 1 or offer.share.users > _jobs_taken_unasked(offer):  # each takes its share, and no other's
        chosen["MAX_CONCURRENCY"] = str(offer.share.users)
    if offer.setup.never_stops:  # a worker cannot tell that it is an active one
        chosen["START_MODE"] = "throughput"
    if deployment.settings.worker_mode == "http":
        chosen |= dict.fromkeys(("PORT", "PORT_HEALTH"), str(HTTP_PORT))
    return dict(sorted((chosen | given | requirements.unread_settings).items()))


def on_the_old_pools(plan: Endpoint, old: Endpoint, tried: list[Offer], staying: list[Offer]) -> Endpoint:
    """A pool that is not known here has not been tried, and stays too."""
    unfit = {offer.pool.id for offer in tried} - {offer.pool.id for offer in staying}
    slices = [card.runpod_id for offer in staying for card in offer.pool.cards if card.is_slice and plan.gpus > 1]
    of_unfit_pools = {card.runpod_id for offer in tried if offer.pool.id in unfit for card in offer.pool.excluded}
    excluded = tuple(card for card in (*old.excluded_cards, *slices) if card not in of_unfit_pools)
    return replace(plan, pools=tuple(pool for pool in old.pools if pool not in unfit), excluded_cards=excluded)


def with_another_model(old: Endpoint, plan: Endpoint, schema: Schema, *, states_a_load: bool) -> Endpoint:
    """The plan replaces the worker's settings and the GPUs. A load can add workers, but never takes one away."""
    kept = {name: text for name, text in old.env.items() if is_secret_name(name) or not is_setting(name, schema)}
    references = {name: text for name, text in old.env.items() if is_reference(text) and name != "MODEL_NAME"}
    env = kept | plan.env | references
    if old.env.get("RUNPOD_INIT_TIMEOUT", "").isdecimal():
        env["RUNPOD_INIT_TIMEOUT"] = max(old.env["RUNPOD_INIT_TIMEOUT"], env["RUNPOD_INIT_TIMEOUT"], key=int)
    keeps_timeout = old.execution_timeout and "REQUEST_TIMEOUT" not in plan.env
    scales_by_the_load = states_a_load and plan.request_count
    new = replace(
        old,
        pools=plan.pools,
        excluded_cards=plan.excluded_cards,
        gpus=plan.gpus,
        max_workers=max(old.max_workers, plan.max_workers) if states_a_load else old.max_workers,
        request_count=plan.request_count if scales_by_the_load else old.request_count,
        execution_timeout=old.execution_timeout if keeps_timeout else plan.execution_timeout,
        disk_gb=max(old.disk_gb, plan.disk_gb),
        ports=plan.ports or old.ports,
        env=env,
    )
    return with_cuda(new, plan.min_cuda)


def with_cuda(endpoint: Endpoint, least: str) -> Endpoint:
    """Leaves out the hosts whose CUDA is older than that, and lets in none that was left out."""
    versions = tuple(
        version for version in endpoint.cuda_versions if version_numbers(version) >= version_numbers(least)
    )
    if versions:
        return replace(endpoint, cuda_versions=versions)
    return replace(endpoint, min_cuda=max(least, endpoint.min_cuda or least, key=version_numbers), cuda_versions=())


def with_image(endpoint: Endpoint, typed: str) -> Endpoint:
    """The hosts change too only if the new image needs a newer CUDA than the old one did."""
    new = replace(endpoint, image=image_reference(typed))
    needed = cuda_for(new.image)
    if images.named_by(new.image) and version_numbers(needed) > version_numbers(cuda_for(endpoint.image)):
        return with_cuda(new, needed)
    return new


def with_flags(endpoint: Endpoint, args: Namespace) -> Endpoint:
    """Applies the flags that set one thing each. For a credential or a volume, `none` takes it away."""
    named = ("min_workers", "max_workers", "idle_timeout", "flashboot")
    new = replace(endpoint, **{name: getattr(args, name) for name in named if getattr(args, name) is not None})
    if args.max_workers is None and args.min_workers is not None:
        new = replace(new, max_workers=max(new.max_workers, new.min_workers))
    if args.idle_timeout and not new.has_idle_timeout:
        message = "This queue scales by its count of requests, for which RunPod takes no idle timeout."
        raise invalid_request(message, "Leave out --idle-timeout, or let it scale by the queue's delay.")
    if unquote(args.registry or ""):
        new = replace(new, registry=tidy({"REGISTRY": args.registry}).get("REGISTRY", ""))
    if unquote(args.volume or ""):
        volumes = tuple(tidy({"VOLUME": args.volume}).values())
        new = replace(new, volumes=volumes, data_centers=new.data_centers if volumes == new.volumes else ())
    return new


def check_workers(endpoint: Endpoint) -> None:
    if endpoint.min_workers > endpoint.max_workers:
        message = f"The endpoint would have {endpoint.min_workers} active workers, but {endpoint.max_workers} at most."
        raise invalid_request(message, "Lower the least number of workers, or raise the most.")
