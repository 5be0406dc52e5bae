"""Computes the metrics of a label group, and compares results by a named metric."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

THRESHOLD = 0.5
Metrics = dict[str, float | None]  # None: undefined on these clips
MAX_LISTED_CLASSES = 100  # a label group with more has no metric for each class
_ERRORS = ("loss", "coverage", "hamming_loss", "ranking_loss", "one_error")


def classification_metrics(
    scores: Float[np.ndarray, "clips classes"],
    truth: Bool[np.ndarray, "clips classes"],
    multi: bool,
) -> Metrics:
    """Returns fractions in 0..1, from probabilities.

    A clip is given its best class (the first of tied ones) or, if `multi`, every class that
    scores 0.5 or more. A mean over classes leaves out those for which its term is undefined:

    - `f1_macro`: classes that are neither true nor predicted anywhere;
    - `map`: classes that are never true, or always, since any order of the clips is then right;
    - `balanced_accuracy`, the mean recall: classes that are never true. If `multi`, it is the mean
      of (TP/P + TN/N) / 2, and a class that is never or always true counts with one rate alone.

    A mean of nothing is None. A NaN score counts as 0.
    """
    scores, truth = np.nan_to_num(np.asarray(scores, np.float64)), np.asarray(truth, bool)
    if scores.ndim != 2 or scores.shape != truth.shape:
        raise ValueError(f"Expected two [clips, classes] arrays: {scores.shape}, {truth.shape}.")
    predicted = predicted_classes(scores, multi)

    positives, negatives = truth.sum(axis=0), (~truth).sum(axis=0)
    hits, rejections = (predicted & truth).sum(axis=0), (~predicted & ~truth).sum(axis=0)
    f1_totals = positives + predicted.sum(axis=0)
    occurs, predicted_or_true = positives > 0, f1_totals > 0
    if multi:
        rates = hits / np.maximum(positives, 1) + rejections / np.maximum(negatives, 1)
        balanced = rates / np.maximum(np.sign(positives) + np.sign(negatives), 1)
    else:
        balanced = hits[occurs] / positives[occurs]
    exact = mean((predicted == truth).all(axis=1))
    ranked = np.flatnonzero(occurs & (negatives > 0))
    return {
        **({} if multi else {"accuracy": exact}),
        "f1_micro": float(2 * hits.sum() / f1_totals.sum()) if f1_totals.any() else None,
        "f1_macro": mean(2 * hits[predicted_or_true] / f1_totals[predicted_or_true]),
        "balanced_accuracy": mean(balanced) if len(truth) else None,
        "subset_accuracy": exact,
        "map": mean([average_precision(scores[:, c], truth[:, c]) for c in ranked]),
    }


def predicted_classes(
    scores: Float[np.ndarray, "clips classes"], multi: bool
) -> Bool[np.ndarray, "clips classes"]:
    """Returns each clip's best class or, if `multi`, every class that scores 0.5 or more."""
    best = scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])
    return scores >= THRESHOLD if multi else best


def average_precision(
    scores: Float[np.ndarray, " clips"], truth: Bool[np.ndarray, " clips"]
) -> float:
    """Returns the mean, over true clips, of the precision among those that score no less."""
    everything, true = np.sort(scores), np.sort(scores[truth])
    retrieved = len(everything) - np.searchsorted(everything, true)
    relevant = len(true) - np.searchsorted(true, true)
    return mean(relevant / retrieved) or 0.0


def mean(values: ArrayLike) -> float | None:
    """Returns the mean, or None of no values."""
    values = np.asarray(values, np.float64)
    return float(values.mean()) if values.size else None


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
