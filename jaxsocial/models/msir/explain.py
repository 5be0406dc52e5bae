"""What `predict --render` draws of MSIR, besides its sub-groups."""

import numpy as np

from jaxsocial.data.spec import BatchSpec
from jaxsocial.models.figures import Edges, Example, Figure, Matrix
from jaxsocial.models.msir.config import MSIRConfig


def explain(config: MSIRConfig, spec: BatchSpec, example: Example) -> list[Figure]:
    """Returns the individual graph and, if there are sub-groups, the relation matrix."""
    others = example.outputs["individual"] * (1 - np.eye(spec.people))
    edges = others / np.maximum(others.max((1, 2), keepdims=True), 1e-12)
    figures: list[Figure] = [Edges("Individual graph", edges, "A bolder line counts for more.")]
    if "relations" in example.outputs:
        note = "Nearness mixed with likeness. Two sub-groups relate by their rows and columns."
        figures.append(Matrix("Relation matrix", example.outputs["relations"], note))
    return figures
