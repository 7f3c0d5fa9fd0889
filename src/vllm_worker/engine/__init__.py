"""Start the engine, watch it, and bring it back."""
