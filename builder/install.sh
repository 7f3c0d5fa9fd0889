#!/usr/bin/env bash
# Usage: install.sh PREFIX
# Installs the worker into the environment of packages.sh, and prepares the vLLM of ENGINE_PYTHON. Needs no GPU.
set -euo pipefail
prefix=$1
cd "$(dirname "$0")/.."
export UV_COMPILE_BYTECODE=1 UV_NO_CACHE=${UV_NO_CACHE:-1}
unset UV_OVERRIDE UV_CONSTRAINT  # the base image's, for its own environment

touch README.md  # the package names it. With the real one, each edit of it would build the kernels again
uv pip install --python "$prefix/bin/python" --no-deps .
"$prefix/bin/vllm-worker" install-engine --existing
