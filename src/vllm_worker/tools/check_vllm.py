"""`vllm-worker check-vllm`: lays another release's Python over the engine here, and tries what the worker uses."""

import importlib.metadata
import os
import re
import subprocess
import tempfile
from argparse import Namespace
from pathlib import Path

from vllm_worker.config.flags import to_arguments
from vllm_worker.config.schema import WITHOUT_ENGINE, Schema, parse_schema
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.failures import Failure
from vllm_worker.tools.install_engine import pip_install

# One of each kind of flag that the worker writes.
_SAMPLE = {
    "model": "/model",
    "served_model_name": ["a", "b"],
    "max_model_len": -1,
    "gpu_memory_utilization": 0.88,
    "enforce_eager": False,
    "hf_overrides": {"rope_parameters": {"rope_type": "yarn"}},
    "lora_modules": ['{"name": "a", "path": "/a"}'],
    "uds": "/engine.sock",
}


def run(args: Namespace) -> int:
    installation = Installation.find(os.environ)
    is_version = re.fullmatch(r"v?\d[\w.]*", args.release)
    with tempfile.TemporaryDirectory() as folder:
        overlay = Path(folder)
        requirement = f"vllm=={args.release.removeprefix('v')}" if is_version else args.release
        pip_install(installation.python, [requirement], "--no-deps", "--target", folder)
        schema = _describe(installation, overlay)
        breaches = flag_breaches(schema)
        if not breaches:
            contract = _run(installation, overlay, "contract", *to_arguments(_SAMPLE, schema))
            breaches = re.findall(r"^BREACH (.*)", contract.stdout, re.MULTILINE)
            breaches += [_last_line(contract.stderr)] if contract.returncode and not breaches else []
    if ours := installation.stored_schema():
        print(f"New flags: {', '.join(sorted(schema.flags.keys() - ours.flags.keys())) or 'none'}")
        print(f"Flags gone: {', '.join(sorted(ours.flags.keys() - schema.flags.keys())) or 'none'}")
    print(*breaches, f"vLLM {schema.version} {'breaks' if breaches else 'has all of'} what the worker uses.", sep="\n")
    return int(bool(breaches))


def flag_breaches(schema: Schema) -> list[str]:
    kinds = {name: flag.kind for name, flag in schema.flags.items()}
    return [
        f"The flag {name} is {kinds.get(name, 'gone')}; the worker takes it for {flag.kind}."
        for name, flag in WITHOUT_ENGINE.flags.items()
        if kinds.get(name) != flag.kind
    ]


def _describe(installation: Installation, overlay: Path) -> Schema:
    """Adds the release's new requirements as its imports ask for them."""
    distribution = next(iter(importlib.metadata.distributions(path=[str(overlay)])))
    requirements = {re.split(r"[^\w-]", line)[0].replace("-", "_"): line for line in distribution.requires or ()}
    while (done := _run(installation, overlay, "describe", str(overlay / "schema.json"))).returncode:
        missing = re.search(r"No module named '(\w+)'", _last_line(done.stderr))
        if not missing or missing[1] not in requirements:
            message = f"The worker's engine script does not run on this release: {_last_line(done.stderr)}"
            raise Failure("invalid_config", message, "Adapt src/vllm_worker/engine/child to it.")
        pip_install(installation.python, [requirements.pop(missing[1])], "--no-deps", "--target", str(overlay))
    return parse_schema((overlay / "schema.json").read_text())


def _run(installation: Installation, overlay: Path, *command: str) -> subprocess.CompletedProcess[str]:
    env = engine_environment(os.environ, None) | {"PYTHONPATH": str(overlay), "VLLM_TARGET_DEVICE": "cpu"}
    return subprocess.run(installation.command(*command), env=env, capture_output=True, text=True)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
