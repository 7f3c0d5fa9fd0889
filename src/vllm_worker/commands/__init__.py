"""One module for each command. `cli` imports only the one that runs."""
