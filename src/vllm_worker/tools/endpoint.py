"""An offer as the settings of a RunPod endpoint, in the words of its REST API v2."""

import math
import re
from typing import Any

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import is_reserved
from vllm_worker.config.schema import Schema
from vllm_worker.config.settings import VARIABLES
from vllm_worker.logs import is_secret_name
from vllm_worker.plan.setup import SIZE_OPTIONS, Parallel
from vllm_worker.tools.ranking import Offer

Endpoint = dict[str, Any]

_DISK_BESIDE_THE_MODEL_GB = 20  # compile caches, adapters and partial downloads
_SLOW_DOWNLOAD_GB_S = 0.05
_START_BESIDE_THE_DOWNLOAD_S = 600
_HTTP_PORT = 80
_ALWAYS_TAKEN_JOBS = 4  # by a worker that sizes its concurrency itself
_SECRET_FLAG = re.compile(r"(--(?:api[-_]k|hf[-_]t)\w*[\s=]+)\S+(?:\s+(?!--?[A-Za-z])\S+)*", re.IGNORECASE)
_OF_THIS_MACHINE = re.compile(
    r"ENGINE_\w*(PYTHON|METHOD)|BASE_PATH|BAKED_MODEL_DIR|DOWNLOAD_DIR|PORT\w*|HTTP_HOST"
    r"|VLLM_(CONFIG_FILE|CPU_\w+|\w+_(ROOT|DIR|PATH|IP|PORT)|WORKER_(?!MULTIPROC)\w+)"
)


def is_setting(name: str, schema: Schema) -> bool:
    is_flag = name.lower() in schema.flags and name.isupper() and not is_reserved(name.lower())
    return (is_flag or name in VARIABLES or name.startswith("VLLM_")) and not _OF_THIS_MACHINE.fullmatch(name)


def endpoint_settings(offer: Offer, deployment: Deployment, *, cuda: str, volume: str = "") -> Endpoint:
    is_queue = deployment.settings.worker_mode == "queue"
    gpu = {"pools": [offer.pool.id], "count": offer.count, "minCudaVersion": cuda}
    slices = [card for card in offer.pool.cards if card.is_slice and offer.count > 1]  # a process can use only one
    if offer.pool.excluded or slices:
        gpu["excludedTypes"] = [card.runpod_id for card in (*offer.pool.excluded, *slices)]
    scaling = {"type": "REQUEST_COUNT", "requestCount": offer.share.users}
    endpoint: Endpoint = {
        "type": "QUEUE" if is_queue else "LOAD_BALANCER",
        "gpu": gpu,
        "disk": _DISK_BESIDE_THE_MODEL_GB + (0 if volume else math.ceil(1.1 * _download_gb(offer))),
        "workers": {"min": 0, "max": offer.workers, "idleTimeout": 5},
        "scaling": {"type": "QUEUE_DELAY", "queueDelay": 4} if is_queue else scaling,
        # The worker's own time-out comes first, and says more.
        "timeout": int(1000 * (deployment.settings.request_timeout + 60)),
        "flashboot": "FLASHBOOT",
        "env": _variables(offer, deployment),
    }
    if not is_queue:
        endpoint["ports"] = [f"{_HTTP_PORT}/http"]
    return endpoint | ({"networkVolumes": [volume]} if volume else {})


def _download_gb(offer: Offer) -> float:
    metadata = offer.setup.metadata
    return sum(checkpoint.stored_bytes for checkpoint in (metadata.checkpoint, metadata.draft) if checkpoint) / 1e9


def _variables(offer: Offer, deployment: Deployment) -> dict[str, str]:
    given = {name: text for name, text in deployment.env.items() if is_setting(name, offer.setup.schema)}
    if Parallel.of(deployment.options).gpus != offer.count:  # the plan spreads the model over all of them
        given = {name: text for name, text in given.items() if name.lower() not in (*SIZE_OPTIONS, "use_all_gpus")}
    if "chat_template" in deployment.options:  # a file of this machine travels as text
        given["CUSTOM_CHAT_TEMPLATE"] = deployment.options["chat_template"]
    start_s = _START_BESIDE_THE_DOWNLOAD_S + _download_gb(offer) / _SLOW_DOWNLOAD_GB_S
    planned = {"RUNPOD_INIT_TIMEOUT": str(100 * math.ceil(start_s / 100))}
    if offer.workers > 1 or offer.share.users > _ALWAYS_TAKEN_JOBS:  # each worker takes its share, and no other's
        planned["MAX_CONCURRENCY"] = str(offer.share.users)
    if deployment.settings.worker_mode == "http":
        planned |= dict.fromkeys(("PORT", "PORT_HEALTH"), str(_HTTP_PORT))
    return dict(sorted((planned | given).items()))


def without_secrets(endpoint: Endpoint) -> Endpoint:
    return endpoint | {"env": {name: _masked(name, text) for name, text in endpoint["env"].items()}}


def holds_secret(name: str, text: str) -> bool:
    """A reference to one of RunPod's secrets is none."""
    return is_secret_name(name) and "RUNPOD_SECRET_" not in text


def _masked(name: str, text: str) -> str:
    if holds_secret(name, text):
        return "***"
    return _SECRET_FLAG.sub(r"\1***", text)


def as_update(endpoint: Endpoint, existing: Endpoint, schema: Schema) -> Endpoint:
    """The plan replaces the worker's settings. Secrets and other variables that were set in the console stay."""
    old: dict[str, str] = existing.get("env") or {}
    kept = {name: text for name, text in old.items() if is_secret_name(name) or not is_setting(name, schema)}
    changes = {key: value for key, value in endpoint.items() if key not in ("type", "name")}
    return changes | {"env": kept | endpoint["env"], "gpu": endpoint["gpu"] | {"allowedCudaVersions": []}}
