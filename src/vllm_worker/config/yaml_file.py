"""The one reader of YAML files. It reads nodes and not values, so that 1.10, 0123 and `no` stay as they are written."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from vllm_worker.config.secrets import REFERENCE
from vllm_worker.config.values import unquote
from vllm_worker.failures import quoted

_LARGEST_FILE_BYTES = 2**20


class YamlError(Exception):
    """`what` follows the file's name in a sentence. It never quotes a value, which may be a secret."""

    def __init__(self, what: str, fix: str, node: yaml.Node | None = None) -> None:
        self.what = what
        self.fix = fix
        self.line = node.start_mark.line + 1 if node else None

    def in_file(self, name: object) -> str:
        return f"Line {self.line} of {name} {self.what}." if self.line else f"{name} {self.what}."


class _Loader(yaml.SafeLoader):
    """To YAML 1.1, a number such as 1e-06 is text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789")


def read(path: Path) -> yaml.Node | None:
    """Returns None for an empty file."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
        if len(content) > _LARGEST_FILE_BYTES:
            raise YamlError("is larger than 1 MB", "Name a file of settings.")
        root: yaml.Node | None = yaml.compose(content, _Loader)
    except OSError as error:
        raise YamlError(f"cannot be read: {error.strerror}", "Check the path.") from None
    except yaml.reader.ReaderError as error:
        raise YamlError(f"is not text in UTF-8, at byte {error.position}", "Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # not the error's text, which quotes the file
        where = f" at line {mark.line + 1}" if mark else ""
        fix = "Indent with spaces, and put a value that has : or # or { in single quotes."
        raise YamlError(f"is not valid YAML{where}", fix) from None
    return root


def entries(node: yaml.Node | None, spell: Callable[[str], str] = str) -> Iterator[tuple[str, yaml.Node]]:
    """Yields those that have a value. `spell` gives a key its usual spelling."""
    if not isinstance(node, yaml.MappingNode):
        raise YamlError("is not a set of `key: value` lines", "Write one setting on each line.", node)
    found: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = spell(unquote(str(key.value)))
        if name in found:
            raise YamlError(f"sets {quoted(name)} a second time", "Keep one of the two.", key)
        if key.tag.endswith(":merge") and value.start_mark.index > node.start_mark.index:
            merged |= entries(value, spell)
        else:
            found[name] = value
    for name, value in (merged | found).items():
        if not value.tag.endswith(":null") and value.value != "":
            yield name, value


def text_of(node: yaml.Node) -> str:
    """Returns a single value as it is written, and anything else as JSON."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    written = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer]  # type: ignore[index]
    if REFERENCE.fullmatch(written):  # without quotes, it is a mapping to YAML
        return written
    try:
        if re.search(r"&id\d+", yaml.serialize(node)):  # aliases can multiply without end
            raise YamlError("has an alias inside a value", "Write the value out.", node)
        _refuse_keys_given_twice(node)
        return json.dumps(_Loader("").construct_document(node), default=str)
    except (yaml.YAMLError, TypeError, ValueError, RecursionError):
        raise YamlError("has a value that JSON cannot hold", "Put it in single quotes.", node) from None


def _refuse_keys_given_twice(node: yaml.Node) -> None:
    if isinstance(node, yaml.MappingNode):
        for _, value in entries(node):
            _refuse_keys_given_twice(value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_keys_given_twice(item)
