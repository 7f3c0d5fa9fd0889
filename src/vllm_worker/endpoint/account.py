"""What only RunPod knows of a user's account: its prices and stock, its credentials and its volumes."""

from dataclasses import replace

from vllm_worker.cost.market import Market
from vllm_worker.endpoint.api import RunPodApi, has_key
from vllm_worker.endpoint.settings import Endpoint, Json
from vllm_worker.failures import Code, Failure, invalid_request, quoted
from vllm_worker.fit.hardware import pools_in_catalogue


def todays_market(cuda: str, *, must_be_live: bool) -> Market:
    """With a key, it is RunPod's of just now, for hosts with that CUDA. If that fails, the built-in prices will do."""
    if not (must_be_live or has_key()):
        return Market()
    try:
        with RunPodApi(is_patient=must_be_live) as api:
            pools = pools_in_catalogue(api.gpus(cuda))
        if not pools:
            message = "RunPod's catalogue has no pool of known cards."
            raise Failure(Code.INVALID_CONFIG, message, "Leave out --live-prices.")
    except Failure as failure:
        if must_be_live:
            raise
        return Market(note=f"{Market.note} {failure.message}")
    return Market(pools, "Prices and stock are RunPod's of just now.")


def with_runpods_facts(api: RunPodApi, new: Endpoint, old: Endpoint | None) -> tuple[Endpoint, dict[str, int]]:
    """Looks up the credential's id and each volume. Returns the network volumes' sizes too, in GB."""
    if new.registry and not (old and old.registry == new.registry):
        new = replace(new, registry=_registry_id(api.registries(), new.registry))

    volumes = {volume_id: api.volume(volume_id) for volume_id in new.volumes}
    network = {volume_id: volume for volume_id, volume in volumes.items() if "dataCenter" in volume}
    global_volume = next((volume_id for volume_id in volumes if volume_id not in network), new.global_volume)
    new = replace(new, volumes=tuple(network), global_volume=global_volume)

    has_run_anywhere = old is not None and old.volumes == new.volumes and not old.data_centers
    if not (new.data_centers or has_run_anywhere):  # a worker must run where its volume is
        new = replace(new, data_centers=tuple(dict.fromkeys(volume["dataCenter"] for volume in network.values())))
    return new, {volume_id: volume["size"] for volume_id, volume in network.items()}


def _registry_id(registries: list[Json], typed: str) -> str:
    for registry in registries:
        if typed.lower() in (registry["id"].lower(), registry["name"].lower()):
            return str(registry["id"])
    known = ", ".join(registry["name"] for registry in registries) or "none"
    message = f"RunPod has no registry credential {quoted(typed)}. The account has: {known}."
    raise invalid_request(message, "Add it in the console, under Settings, Container Registry Auth.")
