"""`vllm-worker check-vllm`: lays another release's Python over the engine here, and tries what the worker uses."""

import importlib.metadata
import os
import re
import subprocess
import tempfile
from argparse import Namespace
from pathlib import Path

from vllm_worker.commands.install_engine import pip_install
from vllm_worker.config.schema import WITHOUT_ENGINE, Schema, parse_schema
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.failures import Code, Failure


def run(args: Namespace) -> int:
    installation = Installation.find(os.environ)
    is_version = re.fullmatch(r"v?\d[\w.]*", args.release)
    requirement = f"vllm=={args.release.removeprefix('v')}" if is_version else args.release
    with tempfile.TemporaryDirectory() as folder:
        pip_install(installation.python, [requirement], "--no-deps", "--target", folder)
        schema = _describe(installation, Path(folder))
    ours = installation.stored_schema()
    if ours:
        print(f"New flags: {', '.join(sorted(schema.flags.keys() - ours.flags.keys())) or 'none'}")
        print(f"Flags gone: {', '.join(sorted(ours.flags.keys() - schema.flags.keys())) or 'none'}")
    breaches = [*flag_breaches(schema), *schema.gaps]
    for breach in breaches:
        print(breach)
    print(f"vLLM {schema.version} {'lacks some' if breaches else 'has all'} of what the worker uses.")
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
    env = engine_environment(os.environ, None) | {"PYTHONPATH": str(overlay), "VLLM_TARGET_DEVICE": "cpu"}
    command = installation.command("describe", str(overlay / "schema.json"))
    while True:
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        schema = None if done.returncode else parse_schema((overlay / "schema.json").read_text())
        complaint = " ".join(schema.gaps) if schema else done.stderr.strip().rpartition("\n")[2]
        missing = [name for name in re.findall(r"No module named '(\w+)'", complaint) if name in requirements]
        if missing:
            pip_install(installation.python, [requirements.pop(missing[0])], "--no-deps", "--target", str(overlay))
        elif schema:
            return schema
        else:
            message = f"The plain core does not run on this release: {complaint}"
            raise Failure(Code.INVALID_CONFIG, message, "Adapt src/vllm_worker/inside/core.py to it.")
