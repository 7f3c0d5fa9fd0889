"""The published images, and what their vLLM offers. `make images` writes their files from the official builds."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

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
    names: dict[str, list[str]] = field(default_factory=dict)  # by the fields of a Schema, such as tool_parsers
    reasoning_tokens: dict[str, list[str]] = field(default_factory=dict)
    least_capabilities: dict[str, float] = field(default_factory=dict)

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


DEFAULT = Image.read(file_of("default"))
NEXT = Image.read(file_of("next"))
NEWER_IMAGE = f"an image with a newer vLLM (a tag that ends in {NEXT.tag_suffix}, or the build argument VLLM_VERSION)"


def implements(known: Collection[str], architectures: Collection[str]) -> bool:
    bodies = {_HEAD.sub("", name) for name in known}
    return any(_HEAD.sub("", name) in bodies for name in architectures)


def needed_for(architectures: Collection[str]) -> Image | None:
    """Returns the image that has this architecture, if the other lacks it."""
    having = [image for image in (DEFAULT, NEXT) if implements(image.architectures, architectures)]
    return having[0] if len(having) == 1 else None


def _tag_of(reference: str) -> str:
    return reference.partition("@")[0].rpartition("/")[2].partition(":")[2].lower()


def named_by(reference: str) -> Image | None:
    """Goes by the tags that are published. An image with another tag may have been built on any vLLM."""
    tag = _tag_of(reference)
    if re.search(rf"{re.escape(NEXT.tag_suffix)}(?!\d)", tag):
        return NEXT
    return DEFAULT if re.fullmatch(r"v\d+\.\d+\.\d+(-cu\d+)?", tag) else None


def stated_cuda(reference: str) -> str | None:
    """Returns the least version that a host must have, if the tag shows it. Any later vLLM needs the newer image's."""
    tag = _tag_of(reference)
    cuda = re.search(r"-cu(\d\d)(\d)\b", tag)
    if cuda:
        return f"{cuda[1]}.{cuda[2]}"
    vllm = re.search(r"vllm(\d+\.\d+)", tag)
    if vllm:
        return NEXT.cuda if Version(vllm[1]) > Version(DEFAULT.vllm) else DEFAULT.cuda
    return DEFAULT.cuda if named_by(reference) else None
