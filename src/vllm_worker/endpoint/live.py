"""An endpoint that exists on RunPod: finding it, and changing it."""

import os
from dataclasses import dataclass

from vllm_worker.config.values import parse_keys, unquote
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.client import EndpointClient, base_url
from vllm_worker.endpoint.settings import Endpoint, Json, from_api, to_create, to_update
from vllm_worker.endpoint.variables import current, holds_secret, is_reference
from vllm_worker.failures import Failure, invalid_request, quoted
from vllm_worker.logs import keep_secret


@dataclass(frozen=True)
class LiveEndpoint:
    described: Json  # by the API, with its cached models

    @property
    def id(self) -> str:
        return str(self.described["id"])

    @property
    def url(self) -> str:
        urls = self.described.get("requestUrls") or {}
        return base_url(urls.get("run") or urls.get("base") or self.id)

    @property
    def endpoint(self) -> Endpoint:
        return from_api(self.described)

    @property
    def own_key(self) -> str | None:
        """A load balancer's workers may ask for one. If it is one of RunPod's secrets, the shell may have it."""
        endpoint = self.endpoint
        if endpoint.is_queue:
            return None
        keys = endpoint.settings.get("API_KEY", "")
        if is_reference(current(endpoint.env).get("API_KEY", "")):
            keys = unquote(os.environ.get("API_KEY", ""))
        return next(iter(parse_keys(keys)), None)

    def client(self, runpods_key: str) -> EndpointClient:
        return EndpointClient(self.url, runpods_key, self.own_key)


def find(api: RunPodApi, typed: str) -> LiveEndpoint | None:
    described = api.endpoint_named(typed)
    if described is None:
        return None
    for name, text in (described.get("env") or {}).items():
        if holds_secret(name, text):
            keep_secret(text)
    return LiveEndpoint(described | {"modelReferences": api.cached_models(described["id"])})


def existing(api: RunPodApi, typed: str) -> LiveEndpoint:
    live = find(api, typed)
    if live is None:
        raise invalid_request(
            f"There is no endpoint {quoted(typed)}.", "Give its name or its id, as the console has it."
        )
    return live


def create(api: RunPodApi, new: Endpoint) -> LiveEndpoint:
    """The REST API cannot attach a cached model, so it has none yet."""
    return LiveEndpoint(api.create(to_create(new)))


def update(api: RunPodApi, live: LiveEndpoint, new: Endpoint) -> LiveEndpoint:
    """The cached model goes first, so that the latest release is the one with the model that it belongs to."""
    old = live.endpoint
    live = with_cached_model(api, live, new.cached_model)
    body = to_update(old, new)
    if not body:
        return live
    try:
        return LiveEndpoint(api.update(live.id, body) | {"modelReferences": live.described["modelReferences"]})
    except Failure:
        with_cached_model(api, live, old.cached_model)
        raise


def with_cached_model(api: RunPodApi, live: LiveEndpoint, cached_model: str) -> LiveEndpoint:
    urls = cached_model.split(",") if cached_model else []
    if cached_model != live.endpoint.cached_model:
        api.set_cached_models(live.id, urls)
    return LiveEndpoint(live.described | {"modelReferences": urls})
