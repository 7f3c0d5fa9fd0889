#!/usr/bin/env bash
# Usage: packages.sh PREFIX
# Makes the worker's environment in PREFIX, and adds the plugins to the vLLM of ENGINE_PYTHON. Needs uv.
set -euo pipefail
prefix=$1
engine=$(command -v "$ENGINE_PYTHON")
cd "$(dirname "$0")/.."
export UV_COMPILE_BYTECODE=1 UV_NO_CACHE=${UV_NO_CACHE:-1}
unset UV_OVERRIDE UV_CONSTRAINT  # the base image's, for its own environment

uv venv --python "$engine" "$prefix"
uv pip install --python "$prefix/bin/python" -r builder/requirements.txt
uv pip install --python "$engine" --break-system-packages --no-deps -r builder/plugins.txt
