"""The stand-in for RunPod that `vllm-worker local` runs."""
