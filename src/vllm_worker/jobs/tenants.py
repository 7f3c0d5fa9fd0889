"""Keeps callers from learning of each other by way of vLLM's caches and lists."""

import hashlib
from typing import Any

from vllm_worker.config.deployment import Deployment
from vllm_worker.engine.engine import Engine
from vllm_worker.jobs.calls import Body


def with_own_caches(body: Body, tenant: str) -> Body:
    """A hit in the prefix cache shows in the usage and the time. A caller's `uuid` for media is a cache's key too."""
    apart = body | {"cache_salt": _key(tenant, body.get("cache_salt"))}
    for key in ("messages", "input"):
        _rename_media(body.get(key), tenant)
    return apart


def _rename_media(node: Any, tenant: str) -> None:
    if isinstance(node, list):
        for item in node:
            _rename_media(item, tenant)
    elif isinstance(node, dict) and node.get("type") != "tool_use":
        if isinstance(node.get("uuid"), str):
            node["uuid"] = _key(tenant, node["uuid"])
        _rename_media(node.get("content"), tenant)


def _key(tenant: str, callers_own: Any) -> str:
    return hashlib.sha256(f"{tenant} {callers_own!a}".encode()).hexdigest()


def public_models(listing: Body, engine: Engine) -> Body:
    """An adapter that a request has named is the matter of those who know its name."""
    deployment = engine.deployment
    if engine.metadata.tune:  # vLLM lists its base first, and only that has the context's length
        base = listing["data"][0]
        return listing | {
            "data": [base | {"id": name, "root": engine.metadata.tune} for name in deployment.served_names]
        }
    if not deployment.settings.lora_sources:
        return listing
    names = {*deployment.served_names, *(adapter.name for adapter in deployment.adapters)}
    return listing | {"data": [model for model in listing["data"] if model["id"] in names]}


def public_metrics(text: str, deployment: Deployment) -> str:
    if not deployment.settings.lora_sources:
        return text
    return "".join(line for line in text.splitlines(keepends=True) if "vllm:lora_" not in line)
