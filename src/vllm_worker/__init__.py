"""A RunPod serverless worker for vLLM."""

import sys

from vllm_worker.compat import OldNames

__version__ = "0.4.0"

sys.meta_path.append(OldNames())
