"""`vllm-worker smoke`. Exits with 1 if a check fails."""

import os
from argparse import Namespace

from vllm_worker.config.values import unquote
from vllm_worker.endpoint import live
from vllm_worker.endpoint.api import RefusalError, RunPodApi
from vllm_worker.endpoint.client import EndpointClient, base_url, is_an_id, names_a_host
from vllm_worker.endpoint.smoke import smoke
from vllm_worker.endpoint.workers import paused
from vllm_worker.logs import keep_secret


def run(args: Namespace) -> int:
    key = unquote(args.key or os.environ.get("RUNPOD_API_KEY", ""))
    keep_secret(key)
    with _client(unquote(args.url), key) as client:
        return int(smoke(client, args.timeout, is_full=args.full).sample is None)


def _client(typed: str, key: str) -> EndpointClient:
    if names_a_host(typed) or not key:
        return EndpointClient(base_url(typed), key)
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
