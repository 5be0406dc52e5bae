"""What MSGRM shows of an answer: its graph, and its attention to objects."""

from typing import Any

import numpy as np

from jaxsocial.data.spec import BatchSpec
from jaxsocial.models.figures import Edges, Example, Figure, Weights
from jaxsocial.models.graph_layers import sown_edges


def explain(config: Any, spec: BatchSpec, example: Example) -> list[Figure]:
    """Returns the edges within each frame, and the gates on the objects."""
    outputs, groups = example.outputs, spec.schema.groups("clip")
    figures: list[Figure] = []
    if "sown_edges" in outputs:
        figures.append(sown_edges(outputs["sown_edges"]))
    elif "edges" in outputs:
        note = "The edges within a frame. People of nearby frames are linked as well."
        figures.append(Edges("Graph", outputs["edges"], note))
    if "attention" in outputs:
        gates, note = outputs["attention"], "How much of each object reaches the answer."
        best = 0
        if gates.shape[-1] > 1:
            best = int(np.concatenate([outputs["scores"][name] for name in groups]).argmax())
            labels = [label for name in groups for label in spec.schema.labels[name].names]
            note = f"How much of each object reaches the score of “{labels[best]}”."
        figures.append(Weights("Attention", gates[..., best], note))
    return figures
