import os
from pathlib import Path

import pytest

from vllm_worker.config.features import parse_features

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEATURES_ON = parse_features(os.environ.get("ENGINE_FEATURES", "all"))
# Every start and restart of plain vLLM imports it twice.
thorough_on_plain = (lambda test: test) if FEATURES_ON else pytest.mark.thorough
CUDA_FEATURES = [
    "evidence",
    "prebuilt_kernels",
    "fork",
    "cuda_start",
    "rehearsal",
    "kv_size",
    "fused_norm",
    "guards",
    "usage",
    "pacing",
    "resume",
]
CPU_FEATURES = ["evidence", "fork", "cpu_start", "guards", "usage", "pacing", "resume"]
