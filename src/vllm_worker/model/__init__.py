"""Find or download a checkpoint, and read its shape."""
