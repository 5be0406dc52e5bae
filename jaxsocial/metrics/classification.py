"""Metrics of one label group, for one label a clip or several."""

import numpy as np
from jaxtyping import Bool, Float

THRESHOLD = 0.5


def classification_metrics(
    scores: Float[np.ndarray, "clips classes"],
    truth: Bool[np.ndarray, "clips classes"],
    multi: bool,
) -> dict[str, float]:
    """Fractions in 0..1, from probabilities.

    A clip is given its best class (the first of tied ones) or, if `multi`, every class that
    scores 0.5 or more. A mean over classes leaves out those for which its term is undefined:

    - `f1_macro`: classes that are neither true nor predicted anywhere;
    - `map`: classes that are never true;
    - `balanced_accuracy`, the mean of (TP/P + TN/N) / 2: a class that is never true counts with
      TN/N alone, and one that is always true with TP/P alone.

    A mean of nothing is 0. A NaN score counts as 0.
    """
    scores, truth = np.nan_to_num(np.asarray(scores, np.float64)), np.asarray(truth, bool)
    if scores.ndim != 2 or scores.shape != truth.shape:
        raise ValueError(f"Expected two [clips, classes] arrays: {scores.shape}, {truth.shape}.")
    predicted = predicted_classes(scores, multi)

    positives, negatives = truth.sum(axis=0), (~truth).sum(axis=0)
    hits, rejections = (predicted & truth).sum(axis=0), (~predicted & ~truth).sum(axis=0)
    f1_totals = positives + predicted.sum(axis=0)
    rates = hits / np.maximum(positives, 1) + rejections / np.maximum(negatives, 1)
    defined_rates = np.sign(positives) + np.sign(negatives)
    exact = _mean((predicted == truth).all(axis=1))
    precisions = [average_precision(scores[:, c], truth[:, c]) for c in np.flatnonzero(positives)]
    return {
        **({} if multi else {"accuracy": exact}),
        "f1_micro": float(2 * hits.sum() / max(f1_totals.sum(), 1)),
        "f1_macro": _mean(2 * hits[f1_totals > 0] / f1_totals[f1_totals > 0]),
        "balanced_accuracy": _mean(rates / np.maximum(defined_rates, 1)),
        "subset_accuracy": exact,
        "map": _mean(np.array(precisions)),
    }


def predicted_classes(
    scores: Float[np.ndarray, "clips classes"], multi: bool
) -> Bool[np.ndarray, "clips classes"]:
    best = scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])
    return scores >= THRESHOLD if multi else best


def average_precision(
    scores: Float[np.ndarray, " clips"], truth: Bool[np.ndarray, " clips"]
) -> float:
    """The mean, over true clips, of the precision among all clips that score at least as much."""
    everything, true = np.sort(scores), np.sort(scores[truth])
    retrieved = len(everything) - np.searchsorted(everything, true)
    relevant = len(true) - np.searchsorted(true, true)
    return _mean(relevant / retrieved)


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else 0.0
