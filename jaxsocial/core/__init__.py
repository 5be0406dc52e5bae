"""Building blocks that touch no files and need no Flax."""
