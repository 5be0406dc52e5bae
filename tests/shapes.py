"""Checks annotated arrays, with their shapes, at every call. mypy checks all other types."""

import jaxtyping
from beartype import beartype

PACKAGES = ["core", "metrics", "graph", "operators", "layers"]
# Not data.records: a `Scene` may hold a user's bad arrays, which writing must refuse by name.
PACKAGES += [f"data.{name}" for name in ("augment", "copies", "folds", "loading", "spec", "store")]


def install():
    """Turns the checks on, for those of `PACKAGES` that are imported afterwards."""
    jaxtyping.install_import_hook([f"jaxsocial.{name}" for name in PACKAGES], f"{__name__}.checked")


def checked(function):
    """Returns jaxtyping's copy of a function with a check of each annotation that holds an array.

    The others go, since beartype refuses `Self` and protocols in functions that it gets one by one.
    """
    annotations = function.__annotations__
    function.__annotations__ = {k: v for k, v in annotations.items() if "jaxtyping." in repr(v)}
    return beartype(function)
