"""An endpoint as a YAML file, which holds all of its settings and no secret. docs/deploying.md lists the keys."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from vllm_worker.config import yaml_file
from vllm_worker.config.references import parse_reference
from vllm_worker.config.values import did_you_mean, parse_bool, parse_choice, parse_float, parse_int, unquote
from vllm_worker.config.yaml_file import YamlError
from vllm_worker.endpoint.cached_model import caches_its_model, url_of
from vllm_worker.endpoint.settings import (
    FLASHBOOT,
    ITS_OWN_MODEL,
    LONGEST_IDLE_TIMEOUT_S,
    Endpoint,
    as_one_limit,
    image_reference,
)
from vllm_worker.endpoint.shown import EXTRA_ARGS, arguments_in, is_safe, looks_like_a_secret, safe_arguments
from vllm_worker.endpoint.variables import Variables, spelled, with_local_files
from vllm_worker.failures import Code, Failure, quoted
from vllm_worker.fit.hardware import find_pool

_AS_VARIABLES = {"model": "MODEL_NAME", "revision": "MODEL_REVISION"}
_VARIABLE = re.compile(r"[A-Za-z_][\w.-]*")
_NEEDED = ("name", "image", "pools")
KEPT_UNLESS_STATED = ("global_volume", "cached_model", "start_command")  # the first files had no such keys
_ALWAYS_WRITTEN = ("name", "image", "pools", "min_workers", "max_workers")


@dataclass(frozen=True)
class EndpointFile:
    endpoint: Endpoint
    keys: frozenset[str]  # those that it states
    kept: tuple[str, ...] = ()  # variables, and flags of vllm serve, that stay as the endpoint has them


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
    "kept": str,
}
_OTHER_SPELLINGS = {"volume": "volumes", "pool": "pools", "variables": "env", "args": "start_command"}


def read(path: Path, overridden: Collection[str] = ()) -> EndpointFile:
    """The file may lack the keys that are `overridden` by flags."""
    try:
        settings = dict(_settings(yaml_file.read(path)))
        kept = settings.pop("kept", ())
        return EndpointFile(_endpoint(path.parent, dict(settings), overridden), frozenset(settings), kept)
    except YamlError as error:
        raise Failure(Code.INVALID_CONFIG, error.in_file(path), error.fix) from None


def _key(typed: str) -> str:
    key = re.sub(r"[ -]", "_", typed.lower())
    return _OTHER_SPELLINGS.get(key, key)


def _settings(root: yaml.Node | None) -> Iterator[tuple[str, Any]]:
    for key, node in yaml_file.entries(root, _key):
        try:
            yield key, _value(key, node)
        except ValueError as expected:
            raise YamlError(f"sets {key}, which must be {expected}", "Correct it.", node) from None


def _value(key: str, node: yaml.Node) -> Any:
    if key == "env":
        return dict(_variables(node))
    if key == "start_command" and _holds_a_secret(EXTRA_ARGS, _text(node)):
        raise YamlError("holds a secret in start_command", "Give it in API_KEY or HF_TOKEN instead.", node)
    if key in _SINGLE:
        return _SINGLE[key](_text(node))
    if key in _LISTED:
        items = map(_text, node.value) if isinstance(node, yaml.SequenceNode) else _text(node).split(",")
        return tuple(dict.fromkeys(_LISTED[key](unquote(item)) for item in items if unquote(item)))
    hint = did_you_mean(key, [*_SINGLE, *_LISTED, "env"])
    raise YamlError(
        f"has the unknown key {quoted(key)}{hint}", "Correct it. The worker's variables go under `env`.", node
    )


def _holds_a_secret(name: str, text: str) -> bool:
    return looks_like_a_secret(name, text) and not is_safe(name, text)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("a single value")
    return unquote(node.value)


def _variables(node: yaml.Node) -> Iterator[tuple[str, str]]:
    for name, value in yaml_file.entries(node, spelled):
        if not _VARIABLE.fullmatch(name):
            raise YamlError("has no variable's name", "Write it as in `MAX_MODEL_LEN: 8192`.", value)
        if name.islower() and _key(name) in (*_SINGLE, *_LISTED):
            raise YamlError(f"has {name} under `env`, as a variable", "Remove the spaces before it.", value)
        text = yaml_file.text_of(value)
        if _holds_a_secret(name, text):
            fix = f"Make a secret in RunPod's console, and write `{name}: '{{{{ RUNPOD_SECRET_its_name }}}}'`."
            raise YamlError(f"holds a secret in {name}", fix, value)
        yield name, text


def _endpoint(folder: Path, settings: dict[str, Any], overridden: Collection[str]) -> Endpoint:
    for key in _NEEDED:
        if not (settings.get(key) or key in overridden):
            raise YamlError(f"has no `{key}`", f"Add it. An endpoint's file needs {', '.join(_NEEDED)}.")
    if settings.get("queue_delay") and settings.get("request_count"):
        raise YamlError("has both `queue_delay` and `request_count`", "Keep one of the two.")
    min_cuda, cuda_versions = as_one_limit(settings.pop("min_cuda", ""), settings.pop("cuda_versions", ()))
    env: Variables = settings.pop("env", {})
    for key, name in _AS_VARIABLES.items():
        if key in settings and name in env:
            raise YamlError(f"has both `{key}` and {name}", "Keep one of the two.")
        if key in settings:
            env[name] = settings.pop(key)
    return Endpoint(**settings, min_cuda=min_cuda, cuda_versions=cuda_versions, env=with_local_files(env, folder))


def as_text(endpoint: Endpoint) -> str:
    variables, kept = _without_secrets(endpoint.env)
    settings = _written_settings(endpoint)
    if not is_safe(EXTRA_ARGS, endpoint.start_command):
        del settings["start_command"]  # which leaves it as it is
    model = {key: variables.pop(name) for key, name in _AS_VARIABLES.items() if name in variables}
    document = {"name": settings.pop("name"), **model, **settings, "env": variables}

    comments = ["Deploy it with: vllm-worker deploy --file FILE"]
    if not endpoint.image:
        comments.append("Fill in `image` first, or pass --image.")
    if "model" in model and "revision" not in model and not model["model"].startswith("/"):
        comments.append("The model has no `revision`, so a new worker may get a newer one.")
    if endpoint.start_command and "start_command" not in settings:
        comments.append("The start command may hold a secret, so it is left out. An endpoint keeps its own.")
    if kept:
        document["kept"] = kept
        comments.append("What `kept` names may be secret, and stays as the endpoint has it.")
        comments.append("For a new endpoint, move each to `env`, a secret as '{{ RUNPOD_SECRET_its_name }}'.")
    body = yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=120)
    return "".join(f"# {comment}\n" for comment in comments) + body


def _without_secrets(env: Variables) -> tuple[Variables, list[str]]:
    """Returns the variables that are safe, and the names of the variables and the flags that are left out."""
    variables = {}
    kept = []
    for name, text in env.items():
        if not text:
            continue
        if is_safe(name, text) and _VARIABLE.fullmatch(name):
            variables[name] = text
        elif name == EXTRA_ARGS and safe_arguments(text):
            variables[name] = safe_arguments(text)
            kept += [argument.flag for argument in arguments_in(text) if not argument.is_safe]
        else:
            kept.append(name)
    return variables, kept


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
