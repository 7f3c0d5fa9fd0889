"""A file for each command: its flags as a typed request, and its printing. `cli` imports only the one that runs."""
