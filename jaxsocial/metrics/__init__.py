"""The papers' metrics, in NumPy."""

from jaxsocial.metrics.classification import (
    MAX_LISTED_CLASSES,
    Metrics,
    classification_metrics,
    find_metric,
    lower_is_better,
    merit_of,
)
from jaxsocial.metrics.label_ranking import label_ranking_metrics

__all__ = [
    "MAX_LISTED_CLASSES",
    "Metrics",
    "classification_metrics",
    "find_metric",
    "label_ranking_metrics",
    "lower_is_better",
    "merit_of",
]
