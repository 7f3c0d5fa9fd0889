"""Everything that a deployment loads: the model, and perhaps a tokenizer, a draft model and adapters."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_worker.config.deployment import Deployment
from vllm_worker.config.flags import AUTO
from vllm_worker.config.references import Reference, is_only_on_a_volume
from vllm_worker.failures import Code, Failure, quoted, since_0_5
from vllm_worker.model import adapters, cache, chat_format, files, needs, tunes
from vllm_worker.model.adapter_weights import CONFIG, Layout, read_layout
from vllm_worker.model.chat_format import TurnEnd
from vllm_worker.model.checkpoint import Checkpoint, read_checkpoint
from vllm_worker.model.locate import Located, Needs, locate
from vllm_worker.model.shape import Config
from vllm_worker.model.source import DamagedFileError, ObjectStore, Source, read_json, refuse_a_pointer
from vllm_worker.model.tokenizer import missing_tokens, read_templates

_MISTRAL_WITH_TOOLS = re.compile(r"tekken.*\.json|tokenizer\.model\.v([2-9]|\d\d).*")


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
    tokenizer: Source | None = None
    tune: str | None = None  # the adapter that MODEL_NAME names
    tunes_template: str | None = None  # which vLLM must be given
    end_token_ids: tuple[int, ...] = ()  # all that stop a reply, beside the tokenizer's own
    turn_end: TurnEnd = field(default_factory=TurnEnd)  # the part of that which vLLM would not know of

    @property
    def stored_bytes(self) -> float:
        return sum(checkpoint.stored_bytes for checkpoint in (self.checkpoint, self.draft) if checkpoint)


@dataclass(frozen=True, kw_only=True)
class Sources:
    model: Located  # for an adapter in MODEL_NAME, its base
    tune: Located | None  # that adapter
    tokenizer: Located | None
    draft: Located | None
    adapters: list[Located]
    base: Reference | None = None  # of the tune
    draft_leads: bool = False  # MODEL_NAME is the draft, whose config names the model

    @property
    def all(self) -> list[Located]:
        return [part for part in (self.model, self.tune, self.tokenizer, self.draft, *self.adapters) if part]

    @property
    def with_the_tokenizer(self) -> Located:
        if self.tokenizer is None and self.tune and files.has_tokenizer(self.tune.source):
            return self.tune
        return self.tokenizer or self.model


@dataclass(frozen=True, kw_only=True)
class Parts(Sources):
    metadata: Metadata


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

    def find(distrust: bool) -> Parts:
        sources = _find_sources(deployment, roots, planning_only, distrust)
        return Parts(**vars(sources), metadata=_read_metadata(deployment, sources, planning_only, size_bytes))

    try:
        return find(distrust)
    except DamagedFileError:  # perhaps only in the copy on disk
        return find(distrust=True)


def _find_sources(deployment: Deployment, roots: list[Path], planning_only: bool, distrust: bool) -> Sources:
    def find(reference: Reference, its_needs: Needs) -> Located:
        if planning_only and is_only_on_a_volume(reference.name):
            return Located(ObjectStore(reference.name), [])
        return locate(reference, its_needs, deployment, roots, distrust=distrust)

    def find_model(reference: Reference, has_tokenizer: bool = False) -> Located:
        has_tokenizer = has_tokenizer or deployment.tokenizer is not None
        return find(
            reference,
            needs.model_needs(deployment, reference, planning_only=planning_only, has_tokenizer=has_tokenizer),
        )

    named = find_model(deployment.model)
    sources = Sources(
        model=named,
        tune=None,
        tokenizer=find(deployment.tokenizer, needs.tokenizer_needs) if deployment.tokenizer else None,
        draft=find(deployment.draft, needs.draft_needs) if deployment.draft else None,
        adapters=[find(adapter.reference, needs.adapter_needs) for adapter in deployment.adapters],
    )
    if files.are_an_adapters(named.weight_files):
        base = tunes.base_of(named.source, deployment)
        model = find_model(base, has_tokenizer=files.has_tokenizer(named.source))
        if files.are_an_adapters(model.weight_files):
            message = f"The base of {named.source.label} is {model.source.label}, which is an adapter too."
            raise Failure(Code.UNSUPPORTED_MODEL, message, "Merge that one, and set BASE_MODEL_NAME to the result.")
        return replace(sources, model=model, tune=named, base=base)
    if deployment.base and not isinstance(named.source, ObjectStore):
        message = f"BASE_MODEL_NAME is set, but {named.source.label} is a whole model and no adapter."
        raise Failure(Code.INVALID_CONFIG, message, "Unset BASE_MODEL_NAME.")
    verifier = needs.verifier(named.source, may_be_a_path=deployment.model.is_path)
    return replace(sources, model=find_model(verifier), draft=named, draft_leads=True) if verifier else sources


def _read_metadata(deployment: Deployment, sources: Sources, planning_only: bool, size_bytes: int | None) -> Metadata:
    options = deployment.options
    model = sources.model
    tokenizer = sources.with_the_tokenizer.source
    vocabulary = files.vocabulary_file(tokenizer)
    if vocabulary and not planning_only and not options.get("skip_tokenizer_init"):
        refuse_a_pointer(tokenizer, vocabulary)
    config_source = tokenizer if needs.is_gguf(model.weight_files) else model.source
    checkpoint = read_checkpoint(model.source, model.weight_files, config_source, options, size_bytes)
    tokenizer_config = read_json(tokenizer, "tokenizer_config.json")
    tunes_template = _template_of_a_tune(sources)
    template = options.get("chat_template") or tunes_template or read_templates(tokenizer)
    has_adapters = options.get("enable_lora") or sources.tune
    draft = sources.draft

    metadata = Metadata(
        checkpoint=checkpoint,
        draft=read_checkpoint(draft.source, draft.weight_files, draft.source, {}) if draft else None,
        tokenizer=tokenizer,
        tokenizer_config=tokenizer_config,
        missing_tokens=missing_tokens(tokenizer, _tokens_to_check(deployment, template)),
        chat_template=template,
        tunes_template=tunes_template,
        has_mistral_tokenizer=any(_MISTRAL_WITH_TOOLS.fullmatch(name) for name in tokenizer.files),
        is_sentence_transformer="modules.json" in model.source.files,
        layout=read_layout(model.source, model.weight_files) if has_adapters else None,
        has_chat_template=bool(template)
        or any(name.startswith(("tekken", "tokenizer.model.v")) for name in tokenizer.files),
        tune=sources.tune.source.label if sources.tune else None,
    )
    if not planning_only or deployment.adapters:
        metadata = _with_its_ends(metadata, sources, config_source)
    return replace(metadata, adapter_ranks=tuple(_checked_adapters(deployment, sources, metadata)))


def _template_of_a_tune(sources: Sources) -> str | None:
    """Returns one that vLLM would not find in the tokenizer's folder: the adapter's own, or else its base's."""
    if sources.tune is None or sources.tokenizer:
        return None
    own = read_templates(sources.tune.source, for_tools=False)
    if sources.with_the_tokenizer is not sources.tune:
        return own
    return None if own else read_templates(sources.model.source, for_tools=False)


def _with_its_ends(metadata: Metadata, sources: Sources, config_source: Source) -> Metadata:
    checkpoint = metadata.checkpoint
    tokenizer = sources.with_the_tokenizer.source
    stated = chat_format.end_token_ids(config_source, checkpoint.config)
    of_a_tune = chat_format.end_token_ids(sources.tune.source, {}) if sources.tune else []
    template = metadata.chat_template
    end = chat_format.turn_end(template, tokenizer, [*stated, *of_a_tune], checkpoint.model_type)
    further = [number for number in dict.fromkeys([*of_a_tune, *end.token_ids]) if number not in stated]
    return replace(metadata, end_token_ids=(*stated, *further), turn_end=TurnEnd(tuple(further), end.text))


def _checked_adapters(deployment: Deployment, sources: Sources, metadata: Metadata) -> Iterator[tuple[str, int]]:
    """Yields the name and the rank of each. Raises Failure."""
    if sources.tune:
        if deployment.adapters or deployment.settings.lora_sources:
            message = f"{metadata.tune} is an adapter, and vLLM cannot put another on top of it."
            fix = "Merge it first. Or set MODEL_NAME to the base, and name every adapter in LORA_MODULES."
            raise Failure(Code.INVALID_CONFIG, message, fix)
        tunes.check(sources.tune.source, metadata.checkpoint)
        yield sources.tune.source.label, adapters.lora_rank(read_json(sources.tune.source, CONFIG))
    for named, found in zip(deployment.adapters, sources.adapters, strict=True):
        if isinstance(found.source, ObjectStore):
            continue
        refusal = refusal_of_an_adapter(found.source, deployment, metadata)
        if refusal:
            reason, fix = refusal
            raise Failure(
                Code.INVALID_CONFIG,
                f"The adapter {found.source.label} cannot be served: {reason}.",
                f"Take it out of LORA_MODULES. {fix}",
            )
        yield named.name, adapters.lora_rank(read_json(found.source, CONFIG))


def refusal_of_an_adapter(
    adapter: Source, deployment: Deployment, metadata: Metadata, most_rank: float = math.inf
) -> tuple[str, str] | None:
    """Judges one that is served beside others. Returns the reason and the fix."""
    reason = adapters.why_unusable(adapter, metadata.checkpoint, most_rank)
    if reason:
        return reason, adapters.MERGE
    if deployment.settings.fit_check != "enforce":
        return None
    model = deployment.model
    model_names = [] if model.is_path else [model.name, *deployment.served_names]  # a folder's name says nothing
    reason = adapters.other_base(read_json(adapter, CONFIG), model_names) or _of_its_format(
        adapter, deployment, metadata
    )
    fix = "Serve it as MODEL_NAME of an endpoint of its own. FIT_CHECK=warn serves it here all the same."
    return (reason, since_0_5(fix)) if reason else None


def _of_its_format(adapter: Source, deployment: Deployment, metadata: Metadata) -> str | None:
    """An endpoint has one template and one set of end tokens. CUSTOM_CHAT_TEMPLATE says that it is right for all."""
    served = metadata.tokenizer
    if served is None or "chat_template" in deployment.options:
        return None
    reason = chat_format.why_another_format(adapter, read_templates(adapter), served, metadata.chat_template)
    end_token = chat_format.special_tokens(adapter)["eos_token"]
    if reason or end_token in ("", chat_format.special_tokens(served)["eos_token"]):
        return reason
    stops = chat_format.added_tokens(served).get(end_token) in metadata.end_token_ids
    return None if stops else f"it ends its replies with {quoted(end_token)}, at which the endpoint does not stop"


def _tokens_to_check(deployment: Deployment, template: str | None) -> set[str]:
    """`auto` chooses no parser whose tokens the template lacks."""
    tokens = {token for needed in deployment.reasoning_tokens.values() for token in needed}
    is_chosen = deployment.options.get("reasoning_parser") == AUTO
    return {token for token in tokens if token in (template or "") or not is_chosen}
