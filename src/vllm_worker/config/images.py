"""The two published images, and what their vLLM offers. `make images` writes their files from the official builds."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# vLLM serves one head of an architecture with the implementation of another.
_HEAD = re.compile(r"(For[A-Z]\w*|LMHeadModel|ChatModel|EmbeddingModel|RewardModel|ClassificationModel|Model)$")


@dataclass(frozen=True, eq=False)
class Image:
    name: str
    vllm: str
    cuda: str  # the least that a host must have
    flags: dict[str, Any]
    architectures: list[str]

    @classmethod
    def read(cls, name: str) -> "Image":
        return cls(name, **json.loads(file_of(name).read_text()))

    @property
    def tag_suffix(self) -> str:
        return "" if self.name == "default" else f"-vllm{self.vllm.rpartition('.')[0]}"

    def __str__(self) -> str:
        if self.tag_suffix:
            return f"the image with vLLM {self.vllm}, whose tag ends in {self.tag_suffix}"
        return f"the default image, with vLLM {self.vllm}"


def file_of(name: str) -> Path:
    return Path(__file__).with_name(f"image_{name}.json")


DEFAULT = Image.read("default")
NEXT = Image.read("next")
NEWER_IMAGE = f"an image with a newer vLLM (a tag that ends in {NEXT.tag_suffix}, or the build argument VLLM_VERSION)"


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
    if NEXT.tag_suffix.removeprefix("-") in tag:
        return NEXT
    return DEFAULT if re.fullmatch(r"v\d+\.\d+\.\d+(-cu\d+)?", tag) else None
