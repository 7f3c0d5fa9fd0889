"""Writes down what an image's vLLM offers, for `fit` and `deploy`: python -m builder.images NAME ENGINE_PYTHON"""

import json
import re
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from builder.vllm_source import parsers_by_architecture, unpack_source
from vllm_worker.config import images
from vllm_worker.config.schema import Schema
from vllm_worker.engine.installation import Installation


def description(schema: Schema, source: Path) -> str:
    """It has one entry on a line, so that a diff shows what a release has changed."""
    flags = {}
    for name, flag in schema.flags.items():
        flags[name] = {key: value for key, value in asdict(flag).items() if value}
    dockerfile = (source / "docker/Dockerfile").read_text()
    cuda = re.findall(r"^ARG CUDA_VERSION=(\d+\.\d+)", dockerfile, re.MULTILINE)[0]
    parts = [
        f'"vllm": "{schema.version}"',
        f'"cuda": "{cuda}"',
        f'"flags": {_one_on_a_line(flags)}',
        f'"variables": {_one_on_a_line(schema.variables)}',
        f'"parsers": {_one_on_a_line(parsers_by_architecture(source, schema))}',
        f'"reasoning_tokens": {_one_on_a_line(schema.reasoning_tokens)}',
        f'"least_capabilities": {_one_on_a_line(schema.least_capabilities)}',
        f'"names": {_one_on_a_line(names_of(schema))}',
        f'"architectures": {json.dumps(sorted(schema.architectures), indent=0)}',
    ]
    return "{\n" + ",\n".join(parts) + "\n}\n"


def names_of(schema: Schema) -> dict[str, list[str]]:
    kinds = ("tool_parsers", "reasoning_parsers", "quantizations", "model_types", "transformers_architectures")
    return {kind: sorted(getattr(schema, kind)) for kind in kinds}


def _one_on_a_line(entries: dict[str, Any]) -> str:
    lines = [f'"{name}": {json.dumps(value)}' for name, value in sorted(entries.items())]
    return "{\n" + ",\n".join(lines) + "\n}"


def main(name: str, engine_python: str) -> None:
    installation = Installation(Path(engine_python).absolute())
    schema = installation.stored_schema() or installation.describe(fill_registry_cache=True)
    with tempfile.TemporaryDirectory() as folder:
        text = description(schema, unpack_source(schema.version, Path(folder)))
    images.file_of(name).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
