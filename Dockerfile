# syntax=docker/dockerfile:1
ARG VLLM_VERSION=v0.32.0
# Empty for CUDA 13.0, or -cu129 for hosts with older drivers.
ARG CUDA_SUFFIX=""
# RunPod's hosts are x86-64, whatever machine builds the image.
# hadolint ignore=DL3029
FROM --platform=linux/amd64 vllm/vllm-openai:${VLLM_VERSION}${CUDA_SUFFIX}

# vLLM stays in the base image's Python. The worker gets its own, as the two pin FastAPI apart.
ENV ENGINE_PYTHON=python3 \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HTTP_HOST=0.0.0.0 \
    PORT=80

WORKDIR /app
# What seldom changes comes first, so that a later build finds it in the cache.
COPY builder/packages.sh builder/requirements.txt builder/plugins.txt builder/
RUN bash builder/packages.sh /opt/worker

COPY pyproject.toml LICENSE ./
COPY builder/install.sh builder/
COPY src src
RUN bash builder/install.sh /opt/worker && ln -s /opt/worker/bin/vllm-worker /usr/local/bin/

# RunPod gives a build 30 minutes. A kernel that is not reached in this time is built when a worker starts.
ARG KERNEL_BUILD_SECONDS=420
RUN vllm-worker build-kernels --seconds "$KERNEL_BUILD_SECONDS"

ARG MODEL_NAME=""
ARG MODEL_REVISION=""
# hadolint ignore=DL3064
ARG TOKENIZER_NAME=""
# hadolint ignore=DL3064
ARG TOKENIZER_REVISION=""
ARG BASE_MODEL_NAME=""
ARG GGUF_FILE=""
ARG QUANTIZATION=""
ARG FIT_CHECK=""
ARG BASE_PATH=/runpod-volume
ENV BASE_PATH=${BASE_PATH}
# With builder/vllm-cache, if there is one.
COPY builder builder
RUN --mount=type=secret,id=HF_TOKEN bash builder/bake.sh /opt/worker /run/secrets/HF_TOKEN
COPY handler.py ./

# As in vLLM's own image, so that a relative path such as examples/template.jinja means the same.
WORKDIR /vllm-workspace
ENTRYPOINT ["/opt/worker/bin/python", "/app/handler.py"]
