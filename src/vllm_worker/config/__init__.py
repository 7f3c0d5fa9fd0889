"""Settings, and the way from the environment to vLLM's arguments."""
