#!/usr/bin/env bash
# Usage: bake.sh PREFIX TOKEN_FILE
# Bakes MODEL_NAME and its kernels into the image, if it is set. The token lives only in this step's environment.
set -euo pipefail
mkdir -p "$BASE_PATH"  # without a network volume, downloads go to the container's disk here
[ -n "${MODEL_NAME:-}" ] || exit 0
if [ -s "$2" ]; then
    HF_TOKEN=$(<"$2")
    export HF_TOKEN
fi
HF_XET_CACHE=$(mktemp -d)
export HF_XET_CACHE
trap 'rm -rf "$HF_XET_CACHE"' EXIT
cache=$(dirname "$0")/vllm-cache
if [ -d "$cache" ]; then
    "$1/bin/vllm-worker" bake --compile-cache "$cache"
else
    "$1/bin/vllm-worker" bake
fi
# What the step before has built is not built again.
seconds=${KERNEL_BUILD_SECONDS:-0}
if [ "$seconds" -gt 1 ]; then
    "$1/bin/vllm-worker" build-kernels --own-model --seconds $((seconds / 2))
fi
