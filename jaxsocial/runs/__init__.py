"""A run's folder on disk: its manifest, checkpoints, metrics and code."""
