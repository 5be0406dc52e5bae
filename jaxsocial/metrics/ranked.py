"""Scores of a label group that has too many classes to keep them all."""

from typing import Any, NamedTuple

from jaxtyping import Float, Int


class Ranked(NamedTuple):
    """The best classes, the best first. Their truth is a class number for each example."""

    classes: Int[Any, "examples best"]
    scores: Float[Any, "examples best"]
