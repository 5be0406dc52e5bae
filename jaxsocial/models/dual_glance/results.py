"""The paper's metrics, and what a prediction shows."""

import numpy as np
from jaxtyping import Bool, Float

from jaxsocial.data.layout import Layout
from jaxsocial.data.records import LabelGroup
from jaxsocial.metrics import classification_metrics
from jaxsocial.models.dual_glance.config import DualGlanceConfig
from jaxsocial.models.shown import Example, Shown, Weights

_NOTE = "The brighter a region, the more the second glance counts it for this pair."


def metrics(
    scores: Float[np.ndarray, "pairs classes"],
    truth: Bool[np.ndarray, "pairs classes"],
    group: LabelGroup,
) -> dict[str, float]:
    """The usual ones, `recall_CLASS` for each class that occurs, and their mean."""
    true = truth.argmax(1)
    hits = scores.argmax(1) == true
    present = [(name, true == n) for n, name in enumerate(group.names) if n in true]
    recalls = {f"recall_{name}": float(hits[own].mean()) for name, own in present}
    usual = classification_metrics(scores, truth, multi=False)
    # Reports lead with the first.
    leading = {"map": usual["map"], "mean_recall": float(np.mean(list(recalls.values())))}
    return leading | usual | recalls


def explain(config: DualGlanceConfig, layout: Layout, example: Example) -> list[Shown]:
    if "attention" not in example.outputs or example.pairs is None:
        return []
    attention = example.outputs["attention"]
    places = np.flatnonzero((example.pairs[..., 0] >= 0).any(0)).tolist()
    return [Weights("Context regions", attention[:, p], _NOTE, pair=p) for p in places]
