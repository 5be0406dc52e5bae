"""What MSGRM shows of an answer: its graph, and its attention to objects."""

from typing import Any

import numpy as np

from jaxsocial.data.spec import BatchSpec
from jaxsocial.models.figures import Edges, Example, Figure, Weights


def explain(config: Any, spec: BatchSpec, example: Example) -> list[Figure]:
    outputs, groups = example.outputs, spec.schema.labels
    shown: list[Figure] = []
    if "edges" in outputs:
        note = "The edges within a frame. People of nearby frames are linked as well."
        shown.append(Edges("Graph", outputs["edges"], note))
    if "attention" in outputs:
        gates, note = outputs["attention"], "How much of each object reaches the answer."
        best = 0
        if gates.shape[-1] > 1:
            best = int(np.concatenate([outputs["scores"][name] for name in groups]).argmax())
            labels = [label for group in groups.values() for label in group.names]
            note = f"How much of each object reaches the score of “{labels[best]}”."
        shown.append(Weights("Attention", gates[..., best], note))
    return shown
