"""A model and its settings as a worker of one image would read them, from a machine that may have no engine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm_worker.config import images
from vllm_worker.config.deployment import Deployment, read_deployment, worker_settings
from vllm_worker.config.flags import AUTO
from vllm_worker.config.references import Reference, is_only_on_a_volume
from vllm_worker.config.schema import Schema, image_schema
from vllm_worker.engine.installation import Installation
from vllm_worker.failures import Code, Failure
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import Hardware
from vllm_worker.model.checkpoint import Checkpoint
from vllm_worker.model.locate import Located
from vllm_worker.model.parts import Metadata, find_parts
from vllm_worker.model.source import ObjectStore
from vllm_worker.units import GIB


@dataclass(frozen=True, kw_only=True)
class PlannedModel:
    deployment: Deployment
    metadata: Metadata
    named: Located  # what MODEL_NAME names
    base: Located | None  # if that is an adapter
    base_reference: Reference | None
    schema: Schema
    image: images.Image
    cuda: str  # the least that a host must have
    image_note: str | None

    def case_on(self, hardware: Hardware) -> Case:
        return replace(Case.of(self.deployment, self.metadata, hardware, self.schema), is_serverless=True)

    @property
    def is_readable(self) -> bool:
        return not isinstance((self.base or self.named).source, ObjectStore)

    @property
    def is_on_the_hub(self) -> bool:
        return self.is_readable and not self.deployment.model.is_path

    @property
    def size_gb(self) -> float:
        return self.metadata.stored_bytes / 1e9

    @property
    def notes(self) -> list[str]:
        notes = [self.image_note] if self.image_note else []
        if self.is_readable and self.metadata.checkpoint.weights.guessed:
            notes.append("The weights' size is a guess from config.json; --checkpoint-gib states it.")
        if self.base:
            notes.append(f"{self.named.source.label} is an adapter, and is served on {self.base.source.label}.")
        for reference in self.deployment.references:
            if is_only_on_a_volume(reference.name):
                notes.append(f"{reference.name} is not on this machine, so it is not checked.")
        return notes + self.deployment.notes


def read_model(variables: Mapping[str, str], image_name: str, checkpoint_gib: float | None = None) -> PlannedModel:
    """Raises Failure. If the image's tag does not say which vLLM it has, it is taken to have the one that is needed."""
    named_image = images.named_by(image_name)
    image = named_image or images.DEFAULT
    schema = _schema_of(image, image_name, variables)
    deployment = read_deployment(variables, schema, baked=False)
    size_bytes = int(checkpoint_gib * GIB) if checkpoint_gib else None
    parts = find_parts(_asking_for_a_parser(deployment, schema), planning_only=True, size_bytes=size_bytes)
    checkpoint = parts.metadata.checkpoint
    if checkpoint.weights.guessed and checkpoint.shape is None and checkpoint.config:
        message = "There are no weights, and config.json gives no size."
        raise Failure(Code.UNSUPPORTED_MODEL, message, "Pass --checkpoint-gib.")

    needed = images.needed_for(checkpoint.architectures)
    image_note = None
    if needed and needed is not image and not images.implements(schema.architectures, checkpoint.architectures):
        image_note = _why_it_needs(needed, checkpoint)
        if named_image is None:
            image = needed
            schema = _schema_of(image, image_name, variables)
            deployment = read_deployment(variables, schema, baked=False)
        elif deployment.settings.fit_check == "enforce":
            fix = f"Pass --image {_retagged(image_name, needed)}. FIT_CHECK=warn tries this one all the same."
            raise Failure(Code.UNSUPPORTED_MODEL, image_note, fix)
    return PlannedModel(
        deployment=deployment,
        metadata=parts.metadata,
        named=parts.tune or (parts.draft if parts.draft_leads else None) or parts.model,
        base=parts.model if parts.tune else None,
        base_reference=parts.base,
        schema=schema,
        image=image,
        cuda=cuda_for(image_name, image),
        image_note=image_note,
    )


def cuda_for(image_name: str, otherwise: images.Image = images.DEFAULT) -> str:
    """Returns the least version that a host must have for this image."""
    return images.stated_cuda(image_name) or otherwise.cuda


def _schema_of(image: images.Image, image_name: str, variables: Mapping[str, str]) -> Schema:
    """A build with another tag may have either image's parsers, and any architecture. FIT_CHECK=warn allows all."""
    is_published = images.named_by(image_name) is not None
    schema = image_schema(image) if is_published else _installed_like(image, variables) or image_schema(image)
    if worker_settings(variables).fit_check != "enforce":
        return replace(schema, tool_parsers=frozenset(), reasoning_parsers=frozenset(), architectures=frozenset())
    if is_published:
        return schema
    if image_name:
        schema = replace(schema, architectures=frozenset())
    newer = image_schema(images.NEXT)
    return replace(
        schema,
        tool_parsers=schema.tool_parsers | newer.tool_parsers,
        reasoning_parsers=schema.reasoning_parsers | newer.reasoning_parsers,
    )


def _installed_like(image: images.Image, variables: Mapping[str, str]) -> Schema | None:
    try:
        installed = Installation.find(variables).stored_schema()
    except Failure:
        return None
    if installed is None:
        return None
    stands_for = images.NEXT if installed.version == images.NEXT.vllm else images.DEFAULT
    return installed.as_in_image() if stands_for is image else None


def _asking_for_a_parser(deployment: Deployment, schema: Schema) -> Deployment:
    """A new endpoint gets a reasoning parser, so the vocabulary is read for that parser's tokens."""
    if "reasoning_parser" in deployment.options:
        return deployment
    options = deployment.options | {"reasoning_parser": AUTO}
    return replace(deployment, options=options, reasoning_tokens=schema.reasoning_tokens)


def _why_it_needs(image: images.Image, checkpoint: Checkpoint) -> str:
    return f"The architecture {checkpoint.architectures[0]} needs {image}. Its hosts need CUDA {image.cuda} or later."


def _retagged(image_name: str, image: images.Image) -> str:
    return re.sub(r"(-cu\d+|-vllm[\d.]+)?(@.*)?$", image.tag_suffix, image_name, count=1)
