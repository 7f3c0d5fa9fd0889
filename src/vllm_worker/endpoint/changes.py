"""Changes to an endpoint, one at a time, and what each brings with it. All of it is pure."""

from collections.abc import Collection
from dataclasses import replace

from packaging.version import Version

from vllm_worker.config import images
from vllm_worker.cost.market import Market
from vllm_worker.cost.planned_model import cuda_for
from vllm_worker.endpoint.request import Changes
from vllm_worker.endpoint.settings import ITS_OWN_MODEL, Endpoint
from vllm_worker.endpoint.shown import EXTRA_ARGS, Argument, arguments_in, safe_arguments
from vllm_worker.failures import invalid_request


def with_cuda(endpoint: Endpoint, least: str) -> Endpoint:
    """Leaves out the hosts whose CUDA is older than that, and lets in none that was left out."""
    versions = [version for version in endpoint.cuda_versions if Version(version) >= Version(least)]
    if versions:
        return replace(endpoint, cuda_versions=tuple(versions))
    return replace(endpoint, min_cuda=max(least, endpoint.min_cuda or least, key=Version), cuda_versions=())


def with_image(endpoint: Endpoint, image: str | None) -> Endpoint:
    """The hosts change too only if the new image needs a newer CUDA than the old one did."""
    if not image:
        return endpoint
    new = replace(endpoint, image=image)
    if images.stated_cuda(image) and Version(cuda_for(image)) > Version(cuda_for(endpoint.image)):
        return with_cuda(new, cuda_for(image))
    return new


def with_changes(endpoint: Endpoint, changes: Changes) -> Endpoint:
    """Applies all but the image and `env`, which go into a plan first."""
    new = _with_scaling(endpoint, changes)
    if changes.registry is not None:
        new = replace(new, registry=changes.registry)
    if changes.volume is not None:
        new = _with_volume(new, changes.volume)
    if changes.cached_model is not None:
        new = replace(new, cached_model=ITS_OWN_MODEL if changes.cached_model else "")
    return replace(new, env={name: text for name, text in new.env.items() if name not in changes.unset})


def _with_scaling(endpoint: Endpoint, changes: Changes) -> Endpoint:
    if changes.idle_timeout and not endpoint.has_idle_timeout:
        message = "This queue scales by its count of requests, for which RunPod takes no idle timeout."
        raise invalid_request(message, "Leave out --idle-timeout, or let it scale by the queue's delay.")
    min_workers = endpoint.min_workers if changes.min_workers is None else changes.min_workers
    max_workers = changes.max_workers
    if max_workers is None:
        max_workers = max(endpoint.max_workers, changes.min_workers or 0)
    return replace(
        endpoint,
        min_workers=min_workers,
        max_workers=max_workers,
        idle_timeout=changes.idle_timeout or endpoint.idle_timeout,
        flashboot=changes.flashboot or endpoint.flashboot,
    )


def _with_volume(endpoint: Endpoint, volume: str) -> Endpoint:
    """Both kinds are mounted at one path, so the new one takes the place of either. RunPod says later which it is."""
    volumes = (volume,) if volume else ()
    if volumes and volumes in (endpoint.volumes, (endpoint.global_volume,)):
        return endpoint
    data_centers = endpoint.data_centers if volumes == endpoint.volumes else ()
    return replace(endpoint, volumes=volumes, global_volume="", data_centers=data_centers)


def with_kept_flags(new: Endpoint, old: Endpoint, kept: Collection[str] = ()) -> Endpoint:
    """The old arguments' keys stay, and the flags in `kept`, unless the new ones have them. A server could be open."""
    given = {argument.setting for argument in _arguments_of(new)}
    lost = [
        each for each in _arguments_of(old) if (each.gives_a_key or each.flag in kept) and each.setting not in given
    ]
    if not lost:
        return new
    stated = new.env.get(EXTRA_ARGS, "")
    arguments = " ".join([stated, *(argument.text for argument in lost)]).strip()
    before = old.env.get(EXTRA_ARGS, "")
    if stated == safe_arguments(before) and set(arguments_in(arguments)) == set(arguments_in(before)):
        arguments = before  # in its own order, so that nothing differs
    return replace(new, env=new.env | {EXTRA_ARGS: arguments})


def _arguments_of(endpoint: Endpoint) -> list[Argument]:
    return arguments_in(endpoint.start_arguments) + arguments_in(endpoint.env.get(EXTRA_ARGS, ""))


def without_slices(endpoint: Endpoint, market: Market) -> Endpoint:
    """A process can use only one MIG slice, and a slice starts too slowly for an endpoint that scales to zero."""
    if endpoint.gpus == 1 and endpoint.min_workers:
        return endpoint
    pools = market.allowed(endpoint.pools, endpoint.excluded_cards)
    slices = [card.runpod_id for pool in pools for card in pool.cards if card not in pool.without_slices().cards]
    return replace(endpoint, excluded_cards=(*endpoint.excluded_cards, *slices))


def excluding_only_its_own_cards(endpoint: Endpoint, market: Market) -> Endpoint:
    """RunPod refuses to exclude a card of another pool. One that is not known here is RunPod's to judge."""
    cards = [card for card in endpoint.excluded_cards if market.pool_of(card) in (None, *endpoint.pools)]
    return replace(endpoint, excluded_cards=tuple(dict.fromkeys(cards)))
