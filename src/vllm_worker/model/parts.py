"""Everything that a deployment loads: the model, and perhaps a tokenizer, a draft model and adapters."""

import re
from dataclasses import dataclass
from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import AUTO
from vllm_worker.config.references import Reference, is_only_on_a_volume, parse_reference
from vllm_worker.failures import Code, Failure
from vllm_worker.model import adapters, cache, files
from vllm_worker.model.adapter_weights import Layout, read_layout
from vllm_worker.model.checkpoint import Checkpoint, read_checkpoint
from vllm_worker.model.locate import Located, Needs, locate
from vllm_worker.model.shape import Config
from vllm_worker.model.source import DamagedFileError, ObjectStore, Source, read_json, refuse_a_pointer
from vllm_worker.model.tokenizer import missing_tokens, read_templates

_FORMATS_WITH_KNOWN_FILES = ("auto", "hf", "safetensors", "pt", "mistral", "bitsandbytes")
_MISTRAL_WITH_TOOLS = re.compile(r"tekken.*\.json|tokenizer\.model\.v([2-9]|\d\d).*")
_USUAL_TOKENIZERS = ("auto", "hf", "slow", "mistral")


@dataclass(frozen=True)
class Metadata:
    """What the checks and the planner work on."""

    checkpoint: Checkpoint
    draft: Checkpoint | None = None
    adapter_ranks: tuple[tuple[str, int], ...] = ()
    tokenizer_config: Config | None = None
    has_chat_template: bool = True
    missing_tokens: frozenset[str] = frozenset()  # of those that were asked about
    chat_template: str | None = None
    has_mistral_tokenizer: bool = False
    layout: Layout | None = None  # read only where there may be adapters
    is_sentence_transformer: bool = False

    @property
    def stored_bytes(self) -> float:
        return sum(checkpoint.stored_bytes for checkpoint in (self.checkpoint, self.draft) if checkpoint)


@dataclass(frozen=True)
class Parts:
    model: Located
    tokenizer: Located | None
    draft: Located | None
    adapters: list[Located]
    metadata: Metadata
    draft_leads: bool = False  # MODEL_NAME is the draft, whose config names the model

    @property
    def all(self) -> list[Located]:
        return [part for part in (self.model, self.tokenizer, self.draft, *self.adapters) if part]


def find_parts(
    deployment: Deployment,
    *,
    roots: list[Path] | None = None,
    planning_only: bool = False,
    size_bytes: int | None = None,
    distrust: bool = False,
) -> Parts:
    """Reads metadata only. With `planning_only`, a config.json is enough. `distrust` is as for `locate`."""
    roots = roots or cache.search_roots(deployment.settings, deployment.env)
    try:
        return _find(deployment, roots, planning_only, size_bytes, distrust)
    except DamagedFileError:  # perhaps only in the copy on disk
        return _find(deployment, roots, planning_only, size_bytes, distrust=True)


def _find(
    deployment: Deployment, roots: list[Path], planning_only: bool, size_bytes: int | None, distrust: bool
) -> Parts:
    options = deployment.options

    def find(reference: Reference, needs: Needs) -> Located:
        if planning_only and is_only_on_a_volume(reference.name):
            return Located(ObjectStore(reference.name), [])
        return locate(reference, needs, deployment, roots, distrust=distrust)

    model = find(deployment.model, _model_needs(deployment, planning_only))
    tokenizer = find(deployment.tokenizer, _tokenizer_needs) if deployment.tokenizer else None
    draft = find(deployment.draft, _draft_needs) if deployment.draft else None
    verifier = _verifier(model.source)
    if verifier:
        draft = model
        model = find(verifier, _model_needs(deployment, planning_only))
    adapters = [find(named.reference, _adapter_needs) for named in deployment.adapters]
    tokenizer_source = (tokenizer or model).source
    vocabulary = files.vocabulary_file(tokenizer_source)
    if vocabulary and not planning_only and not options.get("skip_tokenizer_init"):
        refuse_a_pointer(tokenizer_source, vocabulary)
    config_source = tokenizer_source if _is_gguf(model.weight_files) else model.source
    tokenizer_config = read_json(tokenizer_source, "tokenizer_config.json")
    template = options.get("chat_template") or read_templates(tokenizer_source)
    has_mistral_tokenizer = any(_MISTRAL_WITH_TOOLS.fullmatch(name) for name in tokenizer_source.files)
    metadata = Metadata(
        checkpoint=read_checkpoint(model.source, model.weight_files, config_source, options, size_bytes),
        draft=read_checkpoint(draft.source, draft.weight_files, draft.source, {}) if draft else None,
        adapter_ranks=tuple(
            (named.name, _rank(found.source)) for named, found in zip(deployment.adapters, adapters, strict=True)
        ),
        tokenizer_config=tokenizer_config,
        missing_tokens=missing_tokens(tokenizer_source, _tokens_to_check(deployment, template)),
        chat_template=template,
        has_mistral_tokenizer=has_mistral_tokenizer,
        is_sentence_transformer="modules.json" in model.source.files,
        layout=read_layout(model.source, model.weight_files) if options.get("enable_lora") else None,
        has_chat_template="chat_template" in tokenizer_config
        or any(name.startswith(("chat_template.", "tekken", "tokenizer.model.v")) for name in tokenizer_source.files),
    )
    return Parts(model, tokenizer, draft, adapters, metadata, draft_leads=verifier is not None)


def _tokens_to_check(deployment: Deployment, template: str | None) -> set[str]:
    """`auto` chooses no parser whose tokens the template lacks."""
    tokens = {token for needed in deployment.reasoning_tokens.values() for token in needed}
    is_chosen = deployment.options.get("reasoning_parser") == AUTO
    return {token for token in tokens if token in (template or "") or not is_chosen}


def _verifier(source: Source) -> Reference | None:
    """A repo in the speculators format holds a draft model, and names the model that it drafts for."""
    try:
        return parse_reference(
            read_json(source, "config.json")["speculators_config"]["verifier"]["name_or_path"], "MODEL_NAME"
        )
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def _is_gguf(weight_files: list[str]) -> bool:
    return any(name.endswith(".gguf") for name in weight_files)


def _model_needs(deployment: Deployment, planning_only: bool) -> Needs:
    options = deployment.options
    model = deployment.model
    load_format = options.get("load_format", "auto")
    gguf_file = _gguf_file(model)

    def needs(source: Source) -> list[str]:
        weights = files.weight_files(source, load_format, gguf_file)
        has_config = bool(source.files & {"config.json", "params.json"}) or "hf_config_path" in options
        if _is_gguf(weights):
            if not (planning_only or deployment.tokenizer or (has_config and files.has_tokenizer(source))):
                message = f"{source.label} is GGUF, which vLLM loads with the original model's config and tokenizer."
                raise Failure(
                    Code.INVALID_CONFIG, message, "Set TOKENIZER_NAME to the repo that it was converted from."
                )
            return weights
        if not has_config and "adapter_config.json" in source.files:
            fix = "Set MODEL_NAME to its base model, and name the adapter in LORA_MODULES as name=repo."
            raise Failure(Code.UNSUPPORTED_MODEL, f"{source.label} is a LoRA adapter, not a model.", fix)
        if not has_config:
            raise _lacks(source, "config.json", "MODEL_NAME", "a model in the Hugging Face format")
        if planning_only or _verifier(source):
            return weights
        if not weights and load_format in _FORMATS_WITH_KNOWN_FILES:
            raise _lacks(source, "weights that vLLM can load", "MODEL_NAME", "a safetensors checkpoint")
        has_own_way = (
            options.get("skip_tokenizer_init") or options.get("tokenizer_mode", "auto") not in _USUAL_TOKENIZERS
        )
        if not (deployment.tokenizer or has_own_way or files.has_tokenizer(source)):
            raise _lacks(source, "tokenizer", "TOKENIZER_NAME", "a repo that has one", Code.INVALID_CONFIG)
        return weights

    return needs


def _gguf_file(model: Reference) -> str | None:
    return Path(model.name).name if model.is_path and model.name.endswith(".gguf") else model.gguf_file


def _tokenizer_needs(source: Source) -> list[str]:
    if not files.has_tokenizer(source):
        raise _lacks(source, "tokenizer", "TOKENIZER_NAME", "a repo that has one", Code.INVALID_CONFIG)
    return []


def _draft_needs(source: Source) -> list[str]:
    weights = files.weight_files(source, "auto", None)
    if weights:
        return weights
    raise _lacks(source, "weights", "SPECULATIVE_MODEL", "a draft model", Code.INVALID_CONFIG)


def _adapter_needs(source: Source) -> list[str]:
    weights = files.adapter_files(source)
    if weights and "adapter_config.json" in source.files:
        return weights
    what = "adapter_config.json and adapter weights"
    raise _lacks(source, what, "LORA_MODULES", "PEFT adapters", Code.INVALID_CONFIG)


def _rank(source: Source) -> int:
    config = read_json(source, "adapter_config.json")
    reason = adapters.unsupported_feature(config)
    if reason:
        fix = "Take it out of LORA_MODULES, or merge it into its model and set MODEL_NAME to the result."
        raise Failure(Code.INVALID_CONFIG, f"vLLM cannot load the adapter {source.label}: {reason}.", fix)
    return adapters.lora_rank(config)


def _lacks(source: Source, what: str, variable: str, remedy: str, code: Code = Code.UNSUPPORTED_MODEL) -> Failure:
    return Failure(code, f"{source.label} has no {what}.", f"Set {variable} to {remedy}.")
