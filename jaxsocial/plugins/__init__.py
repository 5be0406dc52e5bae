"""Flax modules from users' own files: read once, fingerprinted, and run from what was read."""
