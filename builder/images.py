"""Writes down what an image's vLLM offers, for `fit` and `deploy`: python -m builder.images NAME ENGINE_PYTHON"""

import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import urllib.request
from dataclasses import asdict
from pathlib import Path

from uv import find_uv_bin

from vllm_worker.config import images
from vllm_worker.config.schema import Schema
from vllm_worker.engine.installation import Installation


def unpack_source(version: str, folder: Path) -> Path:
    """Fetches vLLM's source package from where uv finds it, without building it."""
    command = [find_uv_bin(), "pip", "compile", "--quiet", "--no-deps", "--format", "pylock.toml", "-"]
    lock = tomllib.loads(subprocess.check_output(command, input=f"vllm=={version}", text=True))
    with urllib.request.urlopen(lock["packages"][0]["sdist"]["url"]) as response:
        content = response.read()
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"vllm-{version}"


def cuda_of_the_official_image(version: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        dockerfile = (unpack_source(version, Path(folder)) / "docker/Dockerfile").read_text()
    return str(re.findall(r"^ARG CUDA_VERSION=(\d+\.\d+)", dockerfile, re.MULTILINE)[0])


def description(schema: Schema, cuda: str) -> str:
    """It has one flag or architecture on a line, so that a diff shows what a release has changed."""
    flags = []
    for name, flag in sorted(schema.flags.items()):
        stated = {key: value for key, value in asdict(flag).items() if value}
        flags.append(f'"{name}": {json.dumps(stated)}')
    flag_lines = ",\n".join(flags)
    architectures = json.dumps(sorted(schema.architectures), indent=0)
    head = f'"vllm": "{schema.version}",\n"cuda": "{cuda}"'
    return f'{{\n{head},\n"flags": {{\n{flag_lines}\n}},\n"architectures": {architectures}\n}}\n'


def main(name: str, engine_python: str) -> None:
    installation = Installation(Path(engine_python).absolute())
    schema = installation.stored_schema() or installation.describe()
    images.file_of(name).write_text(description(schema, cuda_of_the_official_image(schema.version)))


if __name__ == "__main__":
    main(*sys.argv[1:])
