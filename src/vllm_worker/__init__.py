"""A RunPod serverless worker for vLLM."""

__version__ = "0.5.0"
