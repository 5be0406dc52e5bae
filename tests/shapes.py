"""Checks the types and shapes of annotated arrays at every call. mypy checks all other types."""

from beartype import beartype


def check_arrays(function):
    """Is the type checker for jaxtyping's import hook, which hands it a copy of each function."""
    annotations = function.__annotations__
    function.__annotations__ = {k: v for k, v in annotations.items() if "jaxtyping." in repr(v)}
    return beartype(function)
