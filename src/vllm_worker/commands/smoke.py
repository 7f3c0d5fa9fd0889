"""`vllm-worker smoke`. Exits with 1 if a check fails."""

import os
from argparse import Namespace

from vllm_worker.commands.screen import say
from vllm_worker.config.values import unquote
from vllm_worker.endpoint import live
from vllm_worker.endpoint.api import RefusalError, RunPodApi
from vllm_worker.endpoint.client import EndpointClient, base_url, is_an_id, is_runpods, names_a_host
from vllm_worker.endpoint.smoke import smoke
from vllm_worker.endpoint.workers import paused
from vllm_worker.logs import keep_secret


def run(args: Namespace) -> int:
    with _client(unquote(args.url), unquote(args.key or "")) as client:
        return int(smoke(client, args.timeout, say, is_full=args.full).sample is None)


def _client(typed: str, typed_key: str) -> EndpointClient:
    """The account's key goes only to RunPod."""
    key = typed_key or unquote(os.environ.get("RUNPOD_API_KEY", ""))
    keep_secret(key)
    if names_a_host(typed) or not key:
        url = base_url(typed)
        return EndpointClient(url, key if is_runpods(url) else typed_key)
    try:
        with RunPodApi(key) as api:
            found = live.existing(api, typed)
    except RefusalError:
        if not is_an_id(typed):
            raise
        return EndpointClient(base_url(typed), key)  # a key may be for calling this one endpoint alone
    if not found.endpoint.max_workers:
        raise paused(found.endpoint.name)
    return found.client(key)
