"""What `predict --render` draws of MSIR, besides its sub-groups."""

import numpy as np

from jaxsocial.data.layout import Layout
from jaxsocial.models.msir.config import MSIRConfig
from jaxsocial.models.shown import Edges, Example, Matrix, Shown


def explain(config: MSIRConfig, layout: Layout, example: Example) -> list[Shown]:
    others = example.outputs["individual"] * (1 - np.eye(layout.people))
    edges = others / np.maximum(others.max((1, 2), keepdims=True), 1e-12)
    shown: list[Shown] = [Edges("Individual graph", edges, "A bolder line counts for more.")]
    if "relations" in example.outputs:
        note = "Nearness mixed with likeness. Two sub-groups relate by their rows and columns."
        shown.append(Matrix("Relation matrix", example.outputs["relations"], note))
    return shown
