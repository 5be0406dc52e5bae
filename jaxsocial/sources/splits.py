"""Assigns clips to splits, keeping each group of clips whole."""

HELD_OUT_SHARE = 0.15  # for validation, and as much for test
