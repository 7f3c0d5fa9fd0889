"""An endpoint that exists on RunPod: finding it, and changing it."""

import os
from dataclasses import dataclass

from vllm_worker.config.values import parse_keys, unquote
from vllm_worker.endpoint.api import RunPodApi
from vllm_worker.endpoint.client import EndpointClient, base_url
from vllm_worker.endpoint.settings import Endpoint, Json, from_api, to_create, to_update
from vllm_worker.endpoint.shown import looks_like_a_secret
from vllm_worker.endpoint.variables import current, is_reference
from vllm_worker.failures import Failure, invalid_request, quoted
from vllm_worker.logs import is_secret_name, keep_secret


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

    @property
    def knows_its_cached_model(self) -> bool:
        return self.described.get("modelReferences") is not None

    def client(self, runpods_key: str) -> EndpointClient:
        return EndpointClient(self.url, runpods_key, self.own_key)


def find(api: RunPodApi, typed: str) -> LiveEndpoint | None:
    described = api.endpoint_named(typed)
    if described is None:
        return None
    for name, text in (described.get("env") or {}).items():
        if looks_like_a_secret(name, text) and is_secret_name(name):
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
    """The cached model goes first, so that no new worker starts without it. But RunPod checks it with the token."""
    old = live.endpoint
    steps = [_with_settings, with_cached_model]
    if current(old.env).get("HF_TOKEN") == current(new.env).get("HF_TOKEN"):
        steps.reverse()
    first, second = steps
    halfway = first(api, live, new)
    try:
        return second(api, halfway, new)
    except Failure:
        first(api, halfway, old)
        raise


def _with_settings(api: RunPodApi, live: LiveEndpoint, new: Endpoint) -> LiveEndpoint:
    body = to_update(live.endpoint, new)
    if not body:
        return live
    return LiveEndpoint(api.update(live.id, body) | {"modelReferences": live.described["modelReferences"]})


def with_cached_model(api: RunPodApi, live: LiveEndpoint, new: Endpoint) -> LiveEndpoint:
    if new.cached_model == live.endpoint.cached_model:
        return live
    urls = new.cached_model.split(",") if new.cached_model else []
    api.set_cached_models(live.id, urls)
    return LiveEndpoint(live.described | {"modelReferences": urls})
