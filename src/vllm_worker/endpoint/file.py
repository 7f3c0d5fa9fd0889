"""An endpoint as a YAML file, which holds all of its settings and no secret. docs/deploying.md lists the keys."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from vllm_worker.config.references import parse_reference
from vllm_worker.config.values import (
    decode_text,
    did_you_mean,
    parse_bool,
    parse_choice,
    parse_float,
    parse_int,
    unquote,
)
from vllm_worker.endpoint.cached_model import caches_its_model, url_of
from vllm_worker.endpoint.settings import FLASHBOOT, ITS_OWN_MODEL, LONGEST_IDLE_TIMEOUT_S, Endpoint, image_reference
from vllm_worker.endpoint.variables import SECRET_REFERENCE, Variables, holds_secret, spelled, with_local_files
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.fit.hardware import find_pool

_LARGEST_FILE_BYTES = 2**20
_AS_VARIABLES = {"model": "MODEL_NAME", "revision": "MODEL_REVISION"}
_NEEDED = ("name", "image", "pools")
# Files of version 0.3 know nothing of these, and leave them alone.
KEPT_UNLESS_STATED = ("global_volume", "cached_model", "start_command")
_ALWAYS_WRITTEN = ("name", "image", "pools", "min_workers", "max_workers")


@dataclass(frozen=True)
class EndpointFile:
    endpoint: Endpoint
    keys: frozenset[str]  # those that it states


class _JsonLoader(yaml.SafeLoader):
    """To YAML 1.1, a number such as 1e-06 is text."""


_JsonLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789")


def _whole(text: str, least: int, most: int = 100_000) -> int:
    number = parse_int(text)
    if not least <= number <= most:
        raise ValueError(f"from {least} to {most:,}")
    return number


def _seconds(text: str) -> float:
    seconds = parse_float(text.removesuffix("s"))
    if seconds < 0.5:
        raise ValueError("at least half a second")
    return seconds


def _cuda(text: str) -> str:
    if not re.fullmatch(r"\d\d(\.\d+)?", text):
        raise ValueError("a version such as 13.0")
    return text if "." in text else f"{text}.0"


def _pool(text: str) -> str:
    """An id that is not known here may be a new pool's, so RunPod judges it. A card's name would widen to its pool."""
    pool_id = re.sub(r"[ -]", "_", text.upper())
    try:
        pool = find_pool(text)
    except ValueError:
        return pool_id
    if pool.excluded or not pool.id:
        raise ValueError(f"a pool's id, such as {pool.id or 'ADA_24'}, and not a card")
    return pool.id


def _flashboot(text: str) -> str:
    as_switch = {"true": "on", "yes": "on", "false": "off", "no": "off"}
    return parse_choice(as_switch.get(text.lower(), text), FLASHBOOT)


def _unless_none(text: str) -> str:
    return "" if text.lower() == "none" else text


def _cached_model(text: str) -> str:
    with contextlib.suppress(ValueError):
        return ITS_OWN_MODEL if parse_bool(_unless_none(text) or "false") else ""
    if "://" in text:
        return text
    reference = parse_reference(text, "cached_model")
    if reference.is_path or "/" not in text:
        raise ValueError("true, false, or a repo of the Hub")
    return url_of(reference)


_SINGLE: dict[str, Callable[[str], Any]] = {
    "name": str,
    "image": image_reference,
    "registry": str,
    "model": str,
    "revision": str,
    "gpus": partial(_whole, least=1, most=64),
    "min_cuda": _cuda,
    "min_workers": partial(_whole, least=0),
    "max_workers": partial(_whole, least=0),
    "idle_timeout": lambda text: _whole(text.removesuffix("s").strip(), 1, LONGEST_IDLE_TIMEOUT_S),
    "queue_delay": _seconds,
    "request_count": partial(_whole, least=1),
    "flashboot": _flashboot,
    "execution_timeout": _seconds,
    "disk_gb": partial(_whole, least=1),
    "global_volume": _unless_none,
    "cached_model": _cached_model,
    "start_command": _unless_none,
}
_LISTED: dict[str, Callable[[str], Any]] = {
    "pools": _pool,
    "excluded_cards": str,
    "cuda_versions": _cuda,
    "ports": str,
    "volumes": str,
    "data_centers": str.upper,
}
_OTHER_SPELLINGS = {"volume": "volumes", "pool": "pools", "variables": "env", "args": "start_command"}


def read(path: Path, overridden: Collection[str] = ()) -> EndpointFile:
    """Reads YAML's nodes rather than its values, so that 1.10, 0123 and `no` stay as they are written.

    The file may lack the keys that are `overridden` by flags.
    """
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
        if len(content) > _LARGEST_FILE_BYTES:
            raise _flaw(path, None, "is larger than 1 MB", "Name an endpoint's file.")
        root = yaml.compose(decode_text(content), _JsonLoader)
        settings = dict(_settings(path, root))
        return EndpointFile(_endpoint(path, dict(settings), overridden), frozenset(settings))
    except OSError as error:
        raise _flaw(path, None, f"cannot be read: {error.strerror}", "Check the path.") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # not the error's text, which quotes the file
        where = f" at line {mark.line + 1}" if mark else ""
        fix = "Indent with spaces, and put a value that has : or # or { in single quotes."
        raise _flaw(path, None, f"is not valid YAML{where}", fix) from None


def _flaw(path: Path, node: yaml.Node | None, what: str, fix: str) -> Failure:
    where = f"Line {node.start_mark.line + 1} of {path}" if node else str(path)
    return Failure(Code.INVALID_CONFIG, f"{where} {what}.", fix)


def _entries(path: Path, node: yaml.Node | None, spell: Callable[[str], str]) -> Iterator[tuple[str, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _flaw(path, node, "is not a set of `key: value` lines", "Start from what `fit MODEL --write -` prints.")
    seen = set()
    for key, value in node.value:
        name = spell(unquote(str(key.value)))
        if name in seen:
            raise _flaw(path, key, f"sets {quoted(name)} a second time", "Keep one of the two.")
        seen.add(name)
        if not value.tag.endswith(":null") and value.value != "":
            yield name, value


def _key(typed: str) -> str:
    key = re.sub(r"[ -]", "_", typed.lower())
    return _OTHER_SPELLINGS.get(key, key)


def _settings(path: Path, root: yaml.Node | None) -> Iterator[tuple[str, Any]]:
    for key, node in _entries(path, root, _key):
        try:
            if key == "env":
                yield key, dict(_variables(path, node))
            elif key == "start_command" and holds_secret(key, _text(node)):
                raise _flaw(path, node, "holds a secret in start_command", "Give it in API_KEY or HF_TOKEN instead.")
            elif key in _SINGLE:
                yield key, _SINGLE[key](_text(node))
            elif key in _LISTED:
                items = map(_text, node.value) if isinstance(node, yaml.SequenceNode) else _text(node).split(",")
                yield key, tuple(dict.fromkeys(_LISTED[key](unquote(item)) for item in items if unquote(item)))
            else:
                hint = did_you_mean(key, [*_SINGLE, *_LISTED, "env"])
                fix = "Correct it. The worker's variables go under `env`."
                raise _flaw(path, node, f"has the unknown key {quoted(key)}{hint}", fix)
        except ValueError as expected:
            raise _flaw(path, node, f"sets {key}, which must be {expected}", "Correct it.") from None


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("a single value")
    return unquote(node.value)


def _variables(path: Path, node: yaml.Node) -> Iterator[tuple[str, str]]:
    for name, value in _entries(path, node, spelled):
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
            raise _flaw(path, value, "has no variable's name", "Write it as in `MAX_MODEL_LEN: 8192`.")
        if name.islower() and _key(name) in (*_SINGLE, *_LISTED):
            raise _flaw(path, value, f"has {name} under `env`, as a variable", "Remove the spaces before it.")
        text = value.value if isinstance(value, yaml.ScalarNode) else _as_json(value)
        if holds_secret(name, text):
            fix = f"Make a secret in RunPod's console, and write `{name}: '{{{{ RUNPOD_SECRET_its_name }}}}'`."
            raise _flaw(path, value, f"holds a secret in {name}", fix)
        yield name, text


def _as_json(node: yaml.Node) -> str:
    """To YAML, a reference to a secret that stands without quotes is a mapping."""
    written = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer]  # type: ignore[index]
    if SECRET_REFERENCE.fullmatch(written):
        return written
    if re.search(r"&id\d+", yaml.serialize(node)):  # aliases can multiply without end
        raise ValueError("free of aliases inside a value")
    return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)


def _endpoint(path: Path, settings: dict[str, Any], overridden: Collection[str]) -> Endpoint:
    for key in _NEEDED:
        if not (settings.get(key) or key in overridden):
            raise _flaw(path, None, f"has no `{key}`", f"Add it. An endpoint's file needs {', '.join(_NEEDED)}.")
    for first, second in (("min_cuda", "cuda_versions"), ("queue_delay", "request_count")):
        if settings.get(first) and settings.get(second):
            raise _flaw(path, None, f"has both `{first}` and `{second}`", "Keep one of the two.")
    env: Variables = settings.pop("env", {})
    for key, name in _AS_VARIABLES.items():
        if key in settings and name in env:
            raise _flaw(path, None, f"has both `{key}` and {name}", "Keep one of the two.")
        if key in settings:
            env[name] = settings.pop(key)
    return Endpoint(**settings, env=with_local_files(env, path.parent))


def as_text(endpoint: Endpoint, commit: str | None) -> str:
    env = {name: text for name, text in endpoint.env.items() if text}
    if commit:
        env = _pinned(env, commit)
    secrets = [name for name, text in env.items() if holds_secret(name, text)]
    model = {key: env.pop(name) for key, name in _AS_VARIABLES.items() if name in env and name not in secrets}
    settings = _written_settings(endpoint)
    if holds_secret("start_command", endpoint.start_command):
        secrets.append("start_command")
        del settings["start_command"]
    heading = {"name": settings.pop("name"), **model}
    variables = {name: text for name, text in env.items() if name not in secrets}

    comments = ["Deploy it with: vllm-worker deploy --file FILE"]
    if not endpoint.image:
        comments.append("Fill in `image` first, or pass --image.")
    if "model" in model and "revision" not in model and not model["model"].startswith("/"):
        comments.append("The model has no `revision`, so a new worker may get a newer one.")
    if secrets:
        comments.append(f"These hold secrets, and are left out: {', '.join(secrets)}. An endpoint keeps those it has.")
        comments.append("For a new one, make each in RunPod's console, and set it to '{{ RUNPOD_SECRET_its_name }}'.")
    body = yaml.safe_dump(heading | settings | {"env": variables}, sort_keys=False, allow_unicode=True, width=120)
    return "".join(f"# {comment}\n" for comment in comments) + body


def _pinned(env: Variables, commit: str) -> Variables:
    reference = parse_reference(env["MODEL_NAME"], "MODEL_NAME")
    pinned = env | {"MODEL_REVISION": commit}
    if reference.revision:  # a pin in the name would contradict ours, and callers know the model by that name
        pinned["MODEL_NAME"] = reference.name
        pinned.setdefault("OPENAI_SERVED_MODEL_NAME_OVERRIDE", f"{env['MODEL_NAME']},{reference.name}")
    if reference.revision and reference.gguf_file:
        pinned["GGUF_FILE"] = reference.gguf_file
    return pinned


def _written_settings(endpoint: Endpoint) -> dict[str, object]:
    unused = {"env", "is_queue"}
    if endpoint.request_count:
        unused.add("queue_delay")
    if not endpoint.has_idle_timeout:
        unused.add("idle_timeout")
    values = {key.name: getattr(endpoint, key.name) for key in fields(endpoint) if key.name not in unused}
    if endpoint.cached_model == ITS_OWN_MODEL or caches_its_model(endpoint):
        values["cached_model"] = True
    return {key: _plain(value) for key, value in values.items() if value or key in _ALWAYS_WRITTEN}


def _plain(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return list(value) if isinstance(value, tuple) else value


def write(target: str, endpoint: Endpoint, commit: str | None = None) -> None:
    text = as_text(endpoint, commit)
    if target == "-":
        sys.stdout.write(text)
        return
    try:
        with Path(target).open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        fix = "Name a new file, or pass `--write -` to print it."
        raise _flaw(Path(target), None, f"cannot be written: {error.strerror}", fix) from None
    print(f"Wrote {target}. Next: vllm-worker deploy --file {target}")
