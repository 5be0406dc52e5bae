"""What `predict --render` draws of MSIR, besides its sub-groups."""

from jaxsocial.data.spec import BatchSpec
from jaxsocial.models.figures import Edges, Example, Figure, Matrix
from jaxsocial.models.graph_layers import BOLDER, scaled_edges, sown_edges
from jaxsocial.models.msir.config import MSIRConfig


def explain(config: MSIRConfig, spec: BatchSpec, example: Example) -> list[Figure]:
    """Returns the individual graph and, if there are sub-groups, the relation matrix."""
    individual = Edges("Individual graph", scaled_edges(example.outputs["individual"]), BOLDER)
    figures: list[Figure] = [individual]
    if "sown_edges" in example.outputs:
        figures.append(sown_edges(example.outputs["sown_edges"]))
    if "relations" in example.outputs:
        note = "Nearness mixed with likeness. Two sub-groups relate by their rows and columns."
        figures.append(Matrix("Relation matrix", example.outputs["relations"], note))
    return figures
