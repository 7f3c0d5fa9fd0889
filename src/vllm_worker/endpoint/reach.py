"""Whether an endpoint's workers can reach its model: a folder, or a repo that needs a token."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vllm_worker.config.deployment import worker_settings
from vllm_worker.config.references import Reference, parse_adapters, parse_reference
from vllm_worker.config.values import unquote
from vllm_worker.cost.planned_model import PlannedModel
from vllm_worker.endpoint.check import served_names
from vllm_worker.endpoint.settings import Endpoint
from vllm_worker.endpoint.variables import Variables, current, is_reference
from vllm_worker.failures import Code, Failure, quoted, since_0_5

_VOLUME = "/runpod-volume/"
_TOKEN = re.compile("HF_TOKEN|HUGGING_FACE_HUB_TOKEN")
_WAYS_THERE = (
    "Upload it with `hf upload OWNER/NAME FOLDER --private`, and deploy that repo with --env HF_TOKEN. Or copy it to a "
    "network volume, and pass --volume ID and its path under /runpod-volume, which on a Pod is /workspace. "
    "docs/guides/fine-tunes.md has the steps."
)


def check_folders(new: Endpoint, old: Endpoint | None) -> None:
    """An absolute path that is not on this machine may be in the image."""
    before = set(_folders_of(old)) if old and old.has_volume <= new.has_volume else set()
    for folder in _folders_of(new):
        if folder in before:
            continue
        if folder.startswith(_VOLUME) and not (new.has_volume or new.cached_model):
            message = f"{quoted(folder, 200)} is on a network volume, but the endpoint has none."
            raise Failure(Code.MODEL_NOT_FOUND, message, "Attach it with --volume ID.")
        is_relative = not folder.startswith("/")
        is_only_here = Path(folder).exists() and not folder.startswith(_VOLUME)
        if is_relative or (is_only_here and worker_settings(new.readable_variables).fit_check == "enforce"):
            message = f"{quoted(folder, 200)} is a folder of this machine, which a worker cannot reach."
            also = "" if is_relative else " If the image has it at that path, set FIT_CHECK=warn."
            raise Failure(Code.MODEL_NOT_FOUND, message, since_0_5(_WAYS_THERE + also))


def _folders_of(endpoint: Endpoint) -> Iterator[str]:
    settings = endpoint.settings
    references = []
    for name in settings.keys() & {"MODEL_NAME", "BASE_MODEL_NAME", "TOKENIZER_NAME", "LORA_MODULES"}:
        with contextlib.suppress(ValueError):  # the worker's own checks report it
            if name == "LORA_MODULES":
                references += [adapter.reference for adapter in parse_adapters(settings[name])]
            else:
                references.append(parse_reference(settings[name], name))
    yield from sorted(reference.name for reference in references if reference.is_path)


def with_a_token_where_needed(new: Endpoint, model: PlannedModel | None, old: Endpoint | None) -> Endpoint:
    """Takes a new token away again if every repo is public. Requests may name private adapters, so those count."""
    if not _plain_tokens(new, old) or model is None or model.deployment.settings.lora_sources:
        return new
    if (old and _has_token(old)) or any(_needs_a_token(part) is not False for part in _repos_of(model)):
        return new
    return replace(new, env={name: text for name, text in new.env.items() if name not in _plain_tokens(new, old)})


def with_the_token_as_a_secret(new: Endpoint, old: Endpoint | None) -> tuple[Endpoint, dict[str, str]]:
    """Returns the secrets to make too, by name. A name follows from its token, so that a second run changes nothing."""
    references = {}
    secrets = {}
    for variable, token in _plain_tokens(new, old).items():
        name = f"vllm-worker-hf-{hashlib.sha256(token.encode()).hexdigest()[:12]}"
        references[variable] = f"{{{{ RUNPOD_SECRET_{name} }}}}"
        secrets[name] = token
    return replace(new, env=new.env | references), secrets


def _plain_tokens(new: Endpoint, old: Endpoint | None) -> Variables:
    added = {name: unquote(text) for name, text in new.env.items() if not (old and old.env.get(name) == text)}
    return {name: text for name, text in added.items() if _TOKEN.fullmatch(name) and text and not is_reference(text)}


def check_token(new: Endpoint, model: PlannedModel, old: Endpoint | None) -> None:
    """This machine may have read the model with a token of its own, which is not sent unasked."""
    if _has_token(new) or model.deployment.settings.fit_check != "enforce":
        return
    if old and not _has_token(old) and served_names(old) == served_names(new):
        return  # so it has its own way to the model, such as a cached copy
    for part in _repos_of(model):
        if _needs_a_token(part):
            fix = (
                "Add --env HF_TOKEN, which stores your shell's as one of RunPod's secrets. After `hf auth login`, that "
                'is --env HF_TOKEN="$(hf auth token)". If the workers have a copy already, set FIT_CHECK=warn.'
            )
            message = f"{part.name} needs a token, and the endpoint would have no HF_TOKEN."
            raise Failure(Code.MODEL_GATED, message, since_0_5(fix))


def _has_token(endpoint: Endpoint) -> bool:
    arguments = f"{endpoint.start_arguments} {endpoint.env.get('VLLM_EXTRA_ARGS', '')}"
    return "HF_TOKEN" in current(endpoint.env) or bool(re.search(r"--hf[-_]t", arguments))


def _repos_of(model: PlannedModel) -> list[Reference]:
    references = [*model.deployment.references, *filter(None, [model.base_reference])]
    return [part for part in references if not (part.is_path or part.in_object_store)]


def _needs_a_token(repo: Reference) -> bool | None:
    from vllm_worker.model.hub import needs_a_token  # slow to import

    return needs_a_token(repo)
