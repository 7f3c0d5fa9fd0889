"""A RunPod serverless worker for vLLM."""

__version__ = "0.4.0"
