"""The settings that name a model which is baked into the image."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm_worker.config.references import parse_reference
from vllm_worker.config.values import tidy
from vllm_worker.failures import Problem, quoted, since_0_5

MANIFEST = "variables.json"


_INCUMBENT_MANIFEST = Path("/local_model_args.json")


_MODEL_VARIABLES = (
    "MODEL_NAME",
    "MODEL_REVISION",
    "TOKENIZER_NAME",
    "TOKENIZER_REVISION",
    "GGUF_FILE",
    "BASE_MODEL_NAME",
    "BASE_MODEL_REVISION",
)


def read_baked(baked_dir: Path) -> dict[str, str]:
    for path in (baked_dir / MANIFEST, _INCUMBENT_MANIFEST):
        try:
            return tidy({name: str(value) for name, value in json.loads(path.read_text()).items()})
        except (OSError, ValueError, AttributeError):
            continue
    return {}


def write_baked(baked_dir: Path, env: Mapping[str, str]) -> None:
    variables = {name: env[name] for name in (*_MODEL_VARIABLES, "QUANTIZATION") if name in env}
    baked_dir.mkdir(parents=True, exist_ok=True)
    (baked_dir / MANIFEST).write_text(json.dumps(variables, indent=1))


def contradictions(env: Mapping[str, str], baked: Mapping[str, str], baked_dir: Path) -> Iterator[Problem]:
    """Names each setting that asks for something else than the image holds."""
    for name in _MODEL_VARIABLES:
        if name in env and name in baked and not _is_the_same(name, env[name], baked[name], baked_dir):
            yield _contradiction(name, env[name], baked[name])
    revision = env.get("MODEL_REVISION") or _revision_in(env.get("MODEL_NAME", ""))
    its_own = baked.get("MODEL_REVISION") or _revision_in(baked.get("MODEL_NAME", "")) or "main"
    was_compared = "MODEL_REVISION" in env.keys() & baked.keys()
    if revision and not was_compared and not _is_the_same("MODEL_REVISION", revision, its_own, baked_dir):
        yield _contradiction("MODEL_REVISION", revision, its_own)


def _contradiction(name: str, asked: str, baked: str) -> Problem:
    message = f"{name} asks for {quoted(asked, 200)}, but this image has {quoted(baked, 200)} baked in."
    return Problem(name, message, since_0_5(f"Unset {name} to serve the baked model, or use an image without one."))


def _is_the_same(name: str, asked: str, baked: str, baked_dir: Path) -> bool:
    if name.endswith("_REVISION"):
        commits = [path.name for path in baked_dir.glob("models--*/snapshots/*")]
        is_its_commit = len(asked) >= 7 and any(commit.startswith(asked.lower()) for commit in commits)
        return asked == baked or is_its_commit
    repo = _repo_in(asked)
    is_its_snapshot = f"/models--{repo.replace('/', '--')}/" in baked.lower()  # as worker-vllm's images may name it
    return repo == _repo_in(baked) or is_its_snapshot


def _repo_in(text: str) -> str:
    try:
        return parse_reference(text, "MODEL_NAME").label.lower()
    except ValueError:
        return text.lower()


def _revision_in(text: str) -> str | None:
    try:
        return parse_reference(text, "MODEL_NAME").revision
    except ValueError:
        return None
