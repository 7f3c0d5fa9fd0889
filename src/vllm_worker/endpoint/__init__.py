"""An endpoint on RunPod: its settings, its file, a change, a rollout and the API."""
