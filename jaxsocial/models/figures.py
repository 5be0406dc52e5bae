"""What a model can show of one answer. `predict --render` draws these, and knows no model.

Arrays are NumPy, of one example, in the batch's frames and slots. What lies outside the mask is
ignored. A `title` is a few words, and a `note` a sentence on how to read the figure.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int32

from jaxsocial.data.records import Record


class Example(NamedTuple):
    """One example with the network's outputs for it, which `Model.explain` turns into figures."""

    outputs: dict[str, Any]  # this example's row of each of the network's outputs
    record: Record
    buffers: Mapping[str, np.ndarray]
    mask: Bool[np.ndarray, "frames slots"] | None = None  # None for views
    pairs: Int32[np.ndarray, "frames pairs 2"] | None = None


class Edges(NamedTuple):
    """Draws lines between the boxes of a frame."""

    title: str
    weights: Float[np.ndarray, "frames slots slots"]  # 0: none; 1: the boldest
    note: str = ""


class Weights(NamedTuple):
    """Highlights each box in proportion to its weight."""

    title: str
    weights: Float[np.ndarray, "frames slots"]  # 0 .. 1
    note: str = ""
    pair: int | None = None  # an index into the pairs; that pair gets a picture of its own


class Matrix(NamedTuple):
    """Draws a shaded table. Without `rows` it is `[frames, slots, slots]`, labelled by box."""

    title: str
    values: Float[np.ndarray, "... rows columns"]
    note: str = ""
    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None


class Bars(NamedTuple):
    """Draws a bar for each named value."""

    title: str
    values: Mapping[str, float | None]  # None: missing
    note: str = ""


class Node(NamedTuple):
    """A node of a `Graph`."""

    name: str
    kind: str = ""  # nodes of two kinds stand in two columns, and others in a ring
    weight: float | None = None  # 0 .. 1, such as its score


class Graph(NamedTuple):
    """Draws up to a few dozen named nodes, such as the evidence for an answer."""

    title: str
    nodes: Sequence[Node]
    edges: Sequence[tuple[int, int, float]]  # two indices into `nodes`, and a weight in 0 .. 1
    note: str = ""


Figure = Edges | Weights | Matrix | Bars | Graph
