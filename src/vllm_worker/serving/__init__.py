"""The ways in: RunPod's queue, plain HTTP, and the local endpoint."""
