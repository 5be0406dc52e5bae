"""Checks annotated arrays, with their shapes, at every call. mypy checks all other types."""

import jaxtyping
from beartype import beartype


def check_in(packages):
    """Checks these packages of jaxsocial. None of them may have been imported yet."""
    jaxtyping.install_import_hook([f"jaxsocial.{name}" for name in packages], f"{__name__}.checked")


def checked(function):
    """Returns jaxtyping's copy of a function with a check of each annotation that holds an array.

    The others go, since beartype refuses `Self` and protocols in functions that it gets one by one.
    """
    annotations = function.__annotations__
    function.__annotations__ = {k: v for k, v in annotations.items() if "jaxtyping." in repr(v)}
    return beartype(function)
