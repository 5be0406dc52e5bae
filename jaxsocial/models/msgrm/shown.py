"""What MSGRM shows of an answer: its graph, and its attention to objects."""

from typing import Any

import numpy as np

from jaxsocial.data.layout import Layout
from jaxsocial.models.shown import Edges, Example, Shown, Weights


def explain(config: Any, layout: Layout, example: Example) -> list[Shown]:
    outputs, groups = example.outputs, layout.schema.labels
    shown: list[Shown] = []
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
