"""Operators and models from users' files: read once, fingerprinted, and run from that copy."""
