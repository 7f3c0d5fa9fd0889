"""Decide whether a model fits a machine, from metadata alone."""
