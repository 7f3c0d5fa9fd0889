"""Adapters that a request names: finding, checking, keeping and loading them."""
