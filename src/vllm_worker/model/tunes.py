"""An adapter as the model itself: which base it needs, and whether vLLM would give what it was trained to."""

import re
from dataclasses import replace
from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.references import Reference, parse_reference
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.model import adapters, files
from vllm_worker.model.adapter_weights import CONFIG
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.model.source import Source, read_json

_VARIABLE = "BASE_MODEL_NAME"
_IN_A_CACHE = re.compile(r"models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})/?$")
_GENERATING = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")


def is_an_adapter(source: Source) -> bool:
    """Some trainers save the base's config.json beside it. Whole weights beside it are those of its merge."""
    return CONFIG in source.files and bool(files.adapter_files(source)) and not files.has_whole_weights(source.files)


def base_of(adapter: Source, deployment: Deployment) -> Reference:
    base = deployment.base or _named_by(adapter, may_be_a_path=deployment.model.is_path)
    return replace(base, revision=deployment.settings.base_model_revision or base.revision)


def _named_by(adapter: Source, *, may_be_a_path: bool) -> Reference:
    """A repo of the Hub may not send the worker to a folder of this machine."""
    config = read_json(adapter, CONFIG)
    named = str(config.get("base_model_name_or_path") or "")
    cached = _IN_A_CACHE.search(named)
    if cached:
        return Reference(f"{cached['owner']}/{cached['name']}", _VARIABLE, revision=cached["commit"])
    try:
        base = parse_reference(named, _VARIABLE)
    except ValueError:
        raise _no_base(adapter, named) from None
    if base.in_object_store or (base.is_path and not (may_be_a_path and Path(named).is_dir())):
        raise _no_base(adapter, named)
    return replace(base, revision=str(config.get("revision") or "") or base.revision)


def _no_base(adapter: Source, named: str) -> Failure:
    what = f"{quoted(named, 200)}, a folder of the machine that trained it" if named else "none"
    message = f"{adapter.label} is a LoRA adapter, and as its base it names {what}."
    return Failure(Code.INVALID_CONFIG, message, f"Set {_VARIABLE} to the model that it was trained on.")


def check(adapter: Source, base: Checkpoint) -> None:
    """Raises Failure."""
    reason = adapters.why_unusable(adapter, base) or _of_its_task(adapter, base)
    if reason is None:
        return
    merged = [folder for folder in files.model_folders(adapter.files) if "merge" in folder]
    fix = f"Set MODEL_NAME={adapter.label}/{merged[0]}, which seems to hold its merge." if merged else adapters.MERGE
    raise Failure(
        Code.UNSUPPORTED_MODEL, f"vLLM cannot attach the adapter {adapter.label} to {base.name}: {reason}.", fix
    )


def _of_its_task(adapter: Source, base: Checkpoint) -> str | None:
    """vLLM builds the base as its own config says, and the adapter's files do not hold its labels or its pooling."""
    task = read_json(adapter, CONFIG).get("task_type")
    is_a_classifier = any(name.endswith("ForSequenceClassification") for name in base.architectures)
    if task in _GENERATING or (task == "SEQ_CLS" and is_a_classifier):
        return None
    return f"it was trained for {quoted(task)}, with a head or a pooling that its base lacks"
