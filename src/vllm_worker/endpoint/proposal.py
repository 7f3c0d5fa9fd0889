"""From a request to the endpoint that would result, whole and checked. Nothing is sent to RunPod but by a proposal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm_worker.config import worker_vllm
from vllm_worker.config.deployment import worker_settings
from vllm_worker.config.values import tidy
from vllm_worker.cost import bill
from vllm_worker.cost.market import Market
from vllm_worker.cost.offer import Offer
from vllm_worker.cost.planned_model import PlannedModel, cuda_for
from vllm_worker.cost.planner import Planner
from vllm_worker.endpoint import changes, planned, reach
from vllm_worker.endpoint.account import with_runpods_facts
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.cached_model import with_its_cached_model
from vllm_worker.endpoint.check import Checker, lacks_disk, served_names
from vllm_worker.endpoint.drafts import Draft, draft
from vllm_worker.endpoint.request import DeployRequest
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.endpoint.shown import EXTRA_ARGS
from vllm_worker.endpoint.workers import paused
from vllm_worker.failures import invalid_request

_FIRST_QUOTA_OF_WORKERS = 5


@dataclass(frozen=True)
class Proposal:
    endpoint: Endpoint
    model: PlannedModel | None
    offer: Offer | None  # on its first pool
    notes: list[str]
    workers_notes: list[str]  # what its workers would warn of, such as a variable that is nearly a setting


def propose(request: DeployRequest, old: Endpoint | None, market: Market, api: RunPodApi | None) -> Proposal:
    """Raises Failure. Without the API, volumes and credentials stay as they were typed."""
    drafted = draft(request, old, market)
    new = replace(drafted.endpoint, name=old.name) if old else drafted.endpoint
    if old and EXTRA_ARGS not in request.changes.unset:
        new = changes.with_kept_flags(new, old, request.file.kept if request.file else ())
    return completed(replace(drafted, endpoint=new), request, old, market, api)


def completed(
    drafted: Draft, request: DeployRequest, old: Endpoint | None, market: Market, api: RunPodApi | None
) -> Proposal:
    new = with_its_cached_model(changes.excluding_only_its_own_cards(drafted.endpoint, market), old)
    _refuse_a_pause(new, request)
    new, volume_gb = with_runpods_facts(api, new, old) if api else (new, {})
    reach.check_folders(new, old)

    checker = Checker(market, volume_gb, request.plan.checkpoint_gib)
    reading = checker.read(new)
    model = reading if isinstance(reading, PlannedModel) else None
    sized = _sized(new, model, old, request)
    doubts = checker.check(sized, reading, old)
    _refuse_an_unknown_disk(new, model, request)
    endpoint = reach.with_a_token_where_needed(sized, model, old)

    as_deployed = _on_its_first_pool(endpoint, model, request, market)
    offer = drafted.offer or as_deployed
    notes = [*drafted.notes, *doubts, *_warnings(endpoint, old), *_standing_costs(endpoint, old, offer, volume_gb)]
    if endpoint != sized:
        notes.append("The model is public, so HF_TOKEN is not sent.")
    if request.file and model and model.named.commit and not model.deployment.model.revision:
        notes.append(
            f"The model is not pinned, so a rollback may not bring it back. Add `revision: {model.named.commit}`."
        )
    workers_notes = [*(as_deployed.plan.notes if as_deployed else ()), *(model.notes if model else ())]
    return Proposal(endpoint, model, offer, notes, workers_notes)


def _refuse_a_pause(new: Endpoint, request: DeployRequest) -> None:
    states_no_workers = request.file or request.changes.max_workers == 0
    if not (new.max_workers or states_no_workers):
        raise paused(new.name, "Add --max-workers N to resume it, or --max-workers 0 to leave it paused.")


def _sized(new: Endpoint, model: PlannedModel | None, old: Endpoint | None, request: DeployRequest) -> Endpoint:
    if request.file:
        return _with_a_files_defaults(new, model, old, request.changes.unset)
    if model and old and lacks_disk(new, model.size_gb) and _keeps_its_model_elsewhere(new, old):
        return replace(new, disk_gb=planned.disk_gb(model.size_gb, has_volume=False))
    return new


def _refuse_an_unknown_disk(new: Endpoint, model: PlannedModel | None, request: DeployRequest) -> None:
    if request.file and not (new.disk_gb or new.has_volume or (model and model.size_gb)):
        raise invalid_request("The model's size is not known here, so the disk cannot be sized.", "Add `disk_gb`.")


def _on_its_first_pool(
    new: Endpoint, model: PlannedModel | None, request: DeployRequest, market: Market
) -> Offer | None:
    first_pool = market.allowed(new.pools, new.excluded_cards)[:1]
    if not (model and first_pool and model.is_readable):
        return None
    return Planner(model, request.plan, market).offers_on(first_pool, new.gpus)[0]


def _keeps_its_model_elsewhere(new: Endpoint, old: Endpoint) -> bool:
    """Otherwise a small disk has done so far, as it does for a baked model."""
    has_lost_storage = (old.has_volume and not new.has_volume) or (old.cached_model and not new.cached_model)
    return bool(has_lost_storage) or _has_another_model(new, old)


def _has_another_model(new: Endpoint, old: Endpoint | None) -> bool:
    return old is None or new.settings.get("MODEL_NAME") != old.settings.get("MODEL_NAME")


def _with_a_files_defaults(
    new: Endpoint, model: PlannedModel | None, old: Endpoint | None, unset: tuple[str, ...]
) -> Endpoint:
    model_gb = model.size_gb if model else 0
    request_timeout_s = worker_settings(new.readable_variables).request_timeout
    new = replace(
        new,
        disk_gb=new.disk_gb or planned.disk_gb(model_gb, has_volume=new.has_volume),
        execution_timeout=new.execution_timeout or planned.execution_timeout_s(request_timeout_s),
    )
    old_allowed_any_cuda = old is not None and not old.limits_cuda
    if not new.limits_cuda and not old_allowed_any_cuda:
        new = replace(new, min_cuda=model.cuda if model else cuda_for(new.image))

    limit = old.env.get(planned.INIT_TIMEOUT, "") if old else ""
    if model and _has_another_model(new, old):
        limit = planned.longer_init_timeout(old, model_gb)
    if limit and planned.INIT_TIMEOUT not in unset:
        new = replace(new, env={planned.INIT_TIMEOUT: limit} | new.env)
    return new


def _warnings(new: Endpoint, old: Endpoint | None) -> Iterator[str]:
    names = served_names(new)
    lost = [name for name in served_names(old) if name not in names] if old and names else []
    if lost:
        both = ",".join([names[0], *lost])
        yield (
            f"Callers that ask for the model {lost[0]} will get 404. To go on serving that name, set "
            f"OPENAI_SERVED_MODEL_NAME_OVERRIDE={both}"
        )
    for name in sorted(new.env.keys() & worker_vllm.FALLBACKS.keys()):
        todays = worker_vllm.FALLBACKS[name]
        if new.env[name] and not (old and old.env.get(name) == new.env[name]):
            effect = f"{todays} is set too, and wins" if todays in tidy(new.env) else "It still works"
            yield f"{name} is an older name of {todays}. {effect}."
    if new.max_workers > max(_FIRST_QUOTA_OF_WORKERS, old.max_workers if old else 0):
        yield f"A new account may have {_FIRST_QUOTA_OF_WORKERS} workers in all. --max-workers sets fewer."
    names_the_volume = any("/runpod-volume/" in text for text in new.env.values())
    if names_the_volume and not (new.has_volume or new.cached_model):
        yield "A variable names a path on a network volume, but the endpoint has none. --volume attaches one."


def _standing_costs(
    new: Endpoint, old: Endpoint | None, offer: Offer | None, volume_gb: dict[str, int]
) -> Iterator[str]:
    for size_gb in volume_gb.values():
        usd = bill.VOLUME_USD_PER_GB * size_gb
        yield f"The volume of {size_gb} GB costs ${usd:.2f} a month, also while the endpoint is idle."
    if new.min_workers and not (old and old.min_workers == new.min_workers):
        usd_per_hour = offer and offer.pool.usd_per_hour(new.gpus * new.min_workers)
        price = f": from ${bill.active_month_usd(usd_per_hour):,.0f} a month" if usd_per_hour else ""
        yield f"Active workers are paid for around the clock{price}."
    elif old is None and not new.has_volume:
        yield "Idle, it costs nothing."
