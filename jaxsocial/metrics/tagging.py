"""The film tagger's metrics. For `Ranked` scores, none needs a cell for each sample and class."""

import numpy as np
from jaxtyping import Float, Int

from jaxsocial.metrics.classification import Metrics, mean, predicted_classes
from jaxsocial.metrics.ranked import Ranked

TOP = (1, 3, 5, 10)
_TOP_NAMES = {"accuracy" if n == 1 else f"top{n}_accuracy": n for n in TOP}


def tagging_metrics(
    scores: Float[np.ndarray, "samples classes"] | Ranked, truth: np.ndarray, multi: bool
) -> Metrics:
    """Returns top-N accuracy (`accuracy` is top-1), and macro precision, recall and F1.

    A sample is right if a true class is among its N best; of tied ones, the first ranks higher.
    It is given its best class or, if `multi`, every class that scores 0.5 or more. The macro means
    run over the classes that are true or given somewhere, and 0 / 0 counts as 0.
    """
    if isinstance(scores, Ranked):
        is_true, chosen = scores.classes == truth[:, None], scores.classes[:, 0]
        size = max(truth.max(), chosen.max()) + 1
        hits, true, predicted = (
            np.bincount(x, minlength=size) for x in (truth[is_true[:, 0]], truth, chosen)
        )
    else:
        scores = np.nan_to_num(np.asarray(scores, np.float64))
        best = np.argsort(-scores, axis=1, kind="stable")[:, : max(TOP)]
        is_true, chosen = np.take_along_axis(truth, best, axis=1), predicted_classes(scores, multi)
        hits, true, predicted = (x.sum(0) for x in (chosen & truth, truth, chosen))
    occurs = true + predicted > 0

    def macro(totals: np.ndarray) -> float | None:
        return mean(hits[occurs] / np.maximum(totals[occurs], 1e-9))

    return {
        **{name: float(is_true[:, :n].any(1).mean()) for name, n in _TOP_NAMES.items()},
        "precision_macro": macro(predicted),
        "recall_macro": macro(true),
        "f1_macro": macro((true + predicted) / 2),
    }


def class_distances(
    features: Float[np.ndarray, "samples width"], classes: Int[np.ndarray, " samples"]
) -> dict[str, float]:
    """Returns the root mean square difference of two samples, within and between classes.

    It is in standard deviations of each feature. A figure without such a pair is left out.
    """
    if len(classes) < 2:
        return {}
    x = features - features.mean(0, np.float64)
    x /= np.maximum(x.std(0), 1e-12)
    _, classes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), x.shape[1]))
    np.add.at(sums, classes, x)
    # Over the ordered pairs of n points, |a - b|^2 adds up to 2 n sum |a|^2 - 2 |sum a|^2.
    squares = np.square(x).mean(1)
    within = 2 * sizes[classes] @ squares - 2 * np.square(sums).mean(1).sum()
    totals = {
        "distance_within": (within, sizes @ (sizes - 1)),
        "distance_between": (2 * len(x) * squares.sum() - within, len(x) ** 2 - sizes @ sizes),
    }
    return {key: float(np.sqrt(max(total, 0) / n)) for key, (total, n) in totals.items() if n}
