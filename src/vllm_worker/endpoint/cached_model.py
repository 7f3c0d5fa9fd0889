"""The model that RunPod keeps on its hosts for an endpoint. It goes by a URL with a revision."""

from dataclasses import replace

from vllm_worker.config.references import Reference, parse_reference
from vllm_worker.endpoint.settings import ITS_OWN_MODEL, Endpoint
from vllm_worker.failures import invalid_request


def hub_model_of(endpoint: Endpoint) -> Reference | None:
    settings = endpoint.settings
    model = _hub_reference(settings.get("MODEL_NAME", ""))
    return model and replace(model, revision=settings.get("MODEL_REVISION") or model.revision)


def caches_its_model(endpoint: Endpoint) -> bool:
    model = hub_model_of(endpoint)
    cached = _hub_reference(endpoint.cached_model)
    return model is not None and cached is not None and model.name.lower() == cached.name.lower()


def with_its_cached_model(new: Endpoint, old: Endpoint | None) -> Endpoint:
    """An endpoint that has its own model cached goes on doing so when the model changes."""
    was_its_own = old is not None and caches_its_model(old)
    is_asked = new.cached_model == ITS_OWN_MODEL
    if not (is_asked or (old and was_its_own and new.cached_model == old.cached_model)):
        return new
    model = hub_model_of(new)
    if old and was_its_own and model == hub_model_of(old):
        return replace(new, cached_model=old.cached_model)  # RunPod has pinned it to a commit
    if model:
        return replace(new, cached_model=url_of(model))
    if is_asked:
        fix = "Set MODEL_NAME to a repo id, or do without a cached model."
        raise invalid_request("RunPod caches only models of the Hugging Face Hub, and this is none.", fix)
    return replace(new, cached_model="")


def url_of(model: Reference) -> str:
    from vllm_worker.model.hub import public_url  # slow to import

    return f"{public_url(model.name)}:{model.revision or 'main'}"


def _hub_reference(text: str) -> Reference | None:
    try:
        reference = parse_reference(text, "MODEL_NAME")
    except ValueError:
        return None
    return None if reference.is_path or reference.in_object_store else reference
