"""The files that vLLM is given. All are local, so it never asks the Hub and cannot serve other weights."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import Options
from vllm_worker.engine.installation import cache_home
from vllm_worker.failures import Code, Failure
from vllm_worker.model import adapter_weights, adapters, cache, files
from vllm_worker.model.download import Downloader
from vllm_worker.model.locate import Located
from vllm_worker.model.parts import Parts
from vllm_worker.model.source import Folder, is_on_disk, read_json

_GENERATION_CONFIG = "generation_config.json"


def paths_for_vllm(deployment: Deployment, parts: Parts, downloader: Downloader) -> Options:
    """Downloads all parts but the model."""
    model = _model_path(parts.model, downloader)
    paths: Options = {"model": model, "served_model_name": deployment.served_names}
    if parts.with_the_tokenizer is not parts.model:
        paths["tokenizer"] = downloader.place_of(parts.with_the_tokenizer)
    if parts.draft and parts.draft_leads:
        paths["model"] = str(_with_local_verifier(downloader.folder_of(parts.draft), model))
    elif parts.draft:
        speculative = dict(deployment.options["speculative_config"])
        speculative.pop("revision", None)
        paths["speculative_config"] = speculative | {"model": downloader.place_of(parts.draft)}

    modules = [
        (adapter.name, adapter.extra, part) for adapter, part in zip(deployment.adapters, parts.adapters, strict=True)
    ]
    if parts.tune:
        modules.append((deployment.served_names[0], {}, parts.tune))
        paths["served_model_name"] = [f"base of {deployment.served_names[0]}"]  # jobs/ lets no request name it
    if modules:
        paths["lora_modules"] = [
            json.dumps(
                extra | {"name": name, "path": _ready_adapter(name, downloader.place_of(part), deployment, parts)}
            )
            for name, extra, part in modules
        ]
    if parts.metadata.tunes_template and "chat_template" not in deployment.options:
        paths["chat_template"] = parts.metadata.tunes_template
    return paths | _generation_config(deployment, parts)


def _strays_of(model: Located) -> list[str]:
    """Of a repo, only those count that a download would bring."""
    strays = files.strays(model.source, model.weight_files)
    return (
        strays
        if is_on_disk(model.source)
        else [name for name in strays if model.in_the_whole([name])[0] in model.files]
    )


def _model_path(model: Located, downloader: Downloader) -> str:
    folder = downloader.destination(model)
    gguf_files = [name for name in model.weight_files if name.endswith(".gguf")]
    if gguf_files:
        return f"{folder}/{gguf_files[0]}"
    strays = _strays_of(model)
    if not strays:
        return folder
    entries = {name.partition("/")[0] for name in files.wanted_files(model.source.files, model.weight_files)}
    return str(_links_to(Path(folder), sorted(entries.difference(strays))))


def _generation_config(deployment: Deployment, parts: Parts) -> Options:
    """vLLM takes its end tokens from this file alone, and not from OVERRIDE_GENERATION_CONFIG."""
    asked = deployment.options.get("generation_config", "auto")
    of_a_tune = read_json(parts.tune.source, _GENERATION_CONFIG) if parts.tune and asked == "auto" else {}
    if not (parts.metadata.turn_end.token_ids or of_a_tune):
        return {}
    config: dict[str, Any] = {}
    if asked == "auto":
        config = of_a_tune or read_json(parts.model.source, _GENERATION_CONFIG)
    elif Path(asked, _GENERATION_CONFIG).is_file():
        config = read_json(Folder(Path(asked), asked, frozenset([_GENERATION_CONFIG])), _GENERATION_CONFIG)
    elif asked != "vllm":  # vLLM judges it
        return {}
    text = json.dumps(config | {"eos_token_id": list(parts.metadata.end_token_ids)})
    folder = _own_folder(text)
    cache.write_atomically(folder / _GENERATION_CONFIG, text)
    return {"generation_config": str(folder)}


def _ready_adapter(name: str, path: str, deployment: Deployment, parts: Parts) -> str:
    layout = parts.metadata.layout
    try:
        if Path(path, adapter_weights.WEIGHTS).is_file():
            return adapter_weights.ready_in_place(path, cache_home(), layout, deployment.options)
        if layout and layout.prefix != "model.":  # only there does vLLM skip what matches nothing
            raise ValueError("it is not in safetensors, so it cannot be seen whether its weights attach")
    except ValueError as reason:
        fix = adapters.MERGE if parts.tune else "Take it out of LORA_MODULES, or name an adapter of this model."
        raise Failure(Code.INVALID_CONFIG, f"The adapter {name!r} cannot be served: {reason}.", fix) from None
    return path


def _with_local_verifier(draft: Path, verifier: str) -> Path:
    """Makes links to a speculators repo, with a config that names the copy on disk."""
    config = json.loads((draft / "config.json").read_bytes())
    config["speculators_config"]["verifier"]["name_or_path"] = verifier
    folder = _links_to(draft, sorted(file.name for file in draft.iterdir() if file.name != "config.json"), verifier)
    cache.write_atomically(folder / "config.json", json.dumps(config))
    return folder


def _links_to(original: Path, names: list[str], purpose: str = "") -> Path:
    folder = _own_folder(f"{original} {list(names)} {purpose}")
    for name in names:
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(original / name)
    return folder


def _own_folder(content: str) -> Path:
    """Its path is a part of the compile cache's key, so it is the same at every start."""
    folder = cache_home() / "for-vllm" / hashlib.sha256(content.encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder
