"""Checks annotated arrays, with their shapes, at every call. mypy checks all other types."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from types import UnionType
from typing import Union, get_args, get_origin

import jaxtyping
import numpy as np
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
    hints = {name: h for name, h in function.__annotations__.items() if "jaxtyping." in repr(h)}
    function.__annotations__ = {name: _or_numpy(hint) for name, hint in hints.items()}
    return beartype(function)


def _or_numpy(hint):
    """Lets a NumPy array of the same type and shape stand for a JAX array, as JAX itself does."""
    if get_origin(hint) in (Union, UnionType):
        return reduce(or_, map(_or_numpy, get_args(hint)))
    if get_origin(hint) is Sequence:
        return Sequence[_or_numpy(*get_args(hint))]
    if getattr(hint, "array_type", None) is jaxtyping.Array:
        return hint | hint.dtype[np.ndarray, hint.dim_str]
    return hint
