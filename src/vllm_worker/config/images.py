"""The published images, and what their vLLM offers. `make images` writes their files from the official builds."""

import functools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_worker.config.values import version_numbers

# vLLM serves one head of an architecture with the implementation of another.
_HEAD = re.compile(r"(For[A-Z]\w*|LMHeadModel|ChatModel|EmbeddingModel|RewardModel|ClassificationModel|Model)$")
_FOLDER = Path(__file__).parent


@dataclass(frozen=True, eq=False)
class Image:
    name: str  # default or next
    vllm: str
    cuda: str  # the least that a host must have
    flags: dict[str, Any]
    architectures: list[str]
    variables: dict[str, str] = field(default_factory=dict)  # the kinds of vLLM's own, such as VLLM_USE_DEEP_GEMM
    parsers: dict[str, list[str | None]] = field(default_factory=dict)  # of its recipes, by architecture
    replaced_in: str | None = None  # the worker's first version whose image of this name has another vLLM
    names: dict[str, list[str]] = field(default_factory=dict)  # by the fields of a Schema, such as tool_parsers
    reasoning_tokens: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "Image":
        name = file.stem.split("_")[1]
        return cls(name, **json.loads(file.read_text()))

    @property
    def tag_suffix(self) -> str:
        return "" if self.name == "default" else f"-vllm{self.vllm.rpartition('.')[0]}"

    def __str__(self) -> str:
        if self.tag_suffix:
            return f"the image with vLLM {self.vllm}, whose tag ends in {self.tag_suffix}"
        return f"the default image, with vLLM {self.vllm}"


def file_of(name: str) -> Path:
    return _FOLDER / f"image_{name}.json"


def file_of_retired(image: Image) -> Path:
    return _FOLDER / f"image_{image.name}_{image.vllm}.json"


DEFAULT = Image.read(file_of("default"))
NEXT = Image.read(file_of("next"))
NEWER_IMAGE = f"an image with a newer vLLM (a tag that ends in {NEXT.tag_suffix}, or the build argument VLLM_VERSION)"


@functools.cache
def retired() -> list[Image]:
    """Returns those of earlier releases, the oldest first. Their tags can still be deployed."""
    images = [Image.read(file) for file in _FOLDER.glob("image_*_*.json")]
    return sorted(images, key=lambda image: version_numbers(image.replaced_in or ""))


def implements(known: Collection[str], architectures: Collection[str]) -> bool:
    bodies = {_HEAD.sub("", name) for name in known}
    return any(_HEAD.sub("", name) in bodies for name in architectures)


def needed_for(architectures: Collection[str]) -> Image | None:
    """Returns the image that has this architecture, if the other lacks it."""
    having = [image for image in (DEFAULT, NEXT) if implements(image.architectures, architectures)]
    return having[0] if len(having) == 1 else None


def named_by(reference: str) -> Image | None:
    """Goes by the tags that are published. An image with another tag may have been built on any vLLM."""
    tag = reference.partition("@")[0].rpartition("/")[2].partition(":")[2].lower()
    named_vllm = re.search(r"vllm\d+\.\d+", tag)
    if named_vllm:
        return next((image for image in (NEXT, *retired()) if image.tag_suffix == f"-{named_vllm[0]}"), None)

    release = re.fullmatch(r"v(\d+\.\d+\.\d+)(-cu\d+)?", tag)
    if release is None:
        return None
    for image in retired():
        if image.name == "default" and version_numbers(release[1]) < version_numbers(image.replaced_in or ""):
            return image
    return DEFAULT
