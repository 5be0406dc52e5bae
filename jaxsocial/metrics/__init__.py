"""The papers' metrics, in NumPy."""

from collections.abc import Iterable

from jaxsocial.metrics.classification import Metrics, classification_metrics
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

MAX_LISTED_CLASSES = 100  # a label group with more has no metric for each class
_ERRORS = ("loss", "coverage", "hamming_loss", "ranking_loss", "one_error")


def lower_is_better(metric: str) -> bool:
    """Returns whether a metric, named with or without its label group, measures an error."""
    return metric.rpartition("/")[2] in _ERRORS


def find_metric(name: str, names: Iterable[str]) -> str | None:
    """Returns the one of `names` that is `name`, whatever its letter case."""
    alike = [other for other in names if other.lower() == name.lower()]
    return name if name in alike else next(iter(alike), None)


def merit_of(metrics: Metrics, best_by: str) -> float | None:
    """Returns the metric `best_by` with a sign that makes higher better, or None if undefined."""
    value = metrics.get(find_metric(best_by, metrics) or best_by)
    return -value if value is not None and lower_is_better(best_by) else value
