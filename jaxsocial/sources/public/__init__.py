"""Readers of public datasets, in the layouts that their authors distribute."""
