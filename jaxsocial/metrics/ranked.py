"""Scores of a label group that has too many classes to keep them all."""

from typing import Any, NamedTuple

from jaxtyping import Float, Int


class Ranked(NamedTuple):
    """Each example's best classes, in order. The matching truth is a class number an example."""

    classes: Int[Any, "examples best"]
    scores: Float[Any, "examples best"]
