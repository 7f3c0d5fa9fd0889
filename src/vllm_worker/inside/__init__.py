"""Runs in the engine's interpreter, where only the standard library and vLLM's own dependencies exist."""
