"""The papers' metrics, in NumPy."""

from jaxsocial.metrics.classification import Metrics, classification_metrics
from jaxsocial.metrics.label_ranking import label_ranking_metrics

__all__ = [
    "MAX_LISTED_CLASSES",
    "Metrics",
    "classification_metrics",
    "label_ranking_metrics",
    "lower_is_better",
]

MAX_LISTED_CLASSES = 100  # a label group with more has no metric for each class
_ERRORS = ("loss", "coverage", "hamming_loss", "ranking_loss", "one_error")


def lower_is_better(metric: str) -> bool:
    """For a metric's name, with or without its label group."""
    return metric.rpartition("/")[2] in _ERRORS
