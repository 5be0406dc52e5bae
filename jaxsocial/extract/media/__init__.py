"""Decodes videos and images."""
