"""How well each example's true labels rank above its false ones (Zhang and Zhou, 2014)."""

import numpy as np
from jaxtyping import Bool, Float

from jaxsocial.metrics.classification import Metrics, mean, predicted_classes


def label_ranking_metrics(
    scores: Float[np.ndarray, "clips classes"],
    truth: Bool[np.ndarray, "clips classes"],
    multi: bool,
) -> Metrics:
    """Returns means over clips. A tie counts against the true label, as in scikit-learn.

    - `average_precision`: the fraction of true labels at or above each true label;
    - `coverage`: how many places below the first the last true label lies;
    - `ranking_loss`: the fraction of pairs of a true and a false label that are out of order;
    - `one_error`: whether a false label has the best score;
    - `hamming_loss`: the fraction of wrong decisions.

    The first four leave out clips without a label, and are None if that is all. NaN is 0.
    """
    scores, truth = np.nan_to_num(np.asarray(scores, np.float64)), np.asarray(truth, bool)
    wrong = predicted_classes(scores, multi) != truth
    scores, truth = scores[truth.any(1)], truth[truth.any(1)]

    order = np.argsort(-scores, axis=1)
    scores, truth = (np.take_along_axis(x, order, 1) for x in (scores, truth))
    classes, true = truth.shape[1], truth.sum(1)
    ends_tie = np.diff(scores, append=-np.inf) < 0
    positions = np.where(ends_tie, np.arange(1, classes + 1), classes)
    rank = np.minimum.accumulate(positions[:, ::-1], axis=1)[:, ::-1]  # the last of its tie
    true_above = np.take_along_axis(truth.cumsum(1), rank - 1, 1)
    false_above = rank - true_above
    per_clip = {
        "average_precision": (true_above / rank).sum(1, where=truth) / true,
        "coverage": rank.max(1, where=truth, initial=1) - 1,
        "hamming_loss": wrong.mean(1),
        "ranking_loss": false_above.sum(1, where=truth) / np.maximum(true * (classes - true), 1),
        "one_error": false_above[:, 0] > 0,
    }
    return {name: mean(values) for name, values in per_clip.items()}
