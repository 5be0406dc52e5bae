"""The paper's metrics, and what a prediction shows."""

import numpy as np
from jaxtyping import Bool, Float

from jaxsocial.data.records import LabelGroup
from jaxsocial.data.spec import BatchSpec
from jaxsocial.metrics import MAX_LISTED_CLASSES, Metrics, classification_metrics
from jaxsocial.models.dual_glance.config import DualGlanceConfig
from jaxsocial.models.figures import Example, Figure, Weights

_NOTE = "The brighter a region, the more the second glance counts it for this pair."


def metrics(
    scores: Float[np.ndarray, "pairs classes"],
    truth: Bool[np.ndarray, "pairs classes"],
    group: LabelGroup,
) -> Metrics:
    """Returns the usual metrics, `recall_CLASS` for each class that occurs, and their mean."""
    common = classification_metrics(scores, truth, multi=False)
    # Reports lead with the first.
    metrics = {"map": common["map"], "mean_recall": common["balanced_accuracy"]} | common
    if len(group.names) <= MAX_LISTED_CLASSES:
        true = truth.argmax(1)
        hits = scores.argmax(1) == true
        for number in np.unique(true).tolist():
            metrics[f"recall_{group.names[number]}"] = float(hits[true == number].mean())
    return metrics


def explain(config: DualGlanceConfig, spec: BatchSpec, example: Example) -> list[Figure]:
    """Returns a figure of each pair's attention over the regions."""
    if "attention" not in example.outputs or example.pairs is None:
        return []
    attention = example.outputs["attention"]
    indices = np.flatnonzero((example.pairs[..., 0] >= 0).any(0)).tolist()
    return [Weights("Context regions", attention[:, p], _NOTE, pair=p) for p in indices]
