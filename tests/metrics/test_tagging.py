import numpy as np
import pytest
from sklearn.metrics import (
    pairwise_distances,
    precision_recall_fscore_support,
    top_k_accuracy_score,
)
from sklearn.preprocessing import scale

from jaxsocial.metrics.ranked import Ranked
from jaxsocial.metrics.tagging import class_distances, tagging_metrics

NAMES = {1: "accuracy", 3: "top3_accuracy", 5: "top5_accuracy", 10: "top10_accuracy"}
MACRO = ("precision_macro", "recall_macro", "f1_macro")


@pytest.mark.parametrize("seed", range(5))
def test_one_label_with_ties_and_unused_classes(seed):
    random = np.random.default_rng(seed)
    scores, truth = random.integers(4, size=(25, 30)) / 4, random.integers(12, size=25)
    # scikit-learn ranks the last of tied classes highest, so it is given them in reverse.
    expected = {
        name: top_k_accuracy_score(29 - truth, scores[:, ::-1], k=n, labels=np.arange(30))
        for n, name in NAMES.items()
    }
    macro = precision_recall_fscore_support(
        truth, scores.argmax(1), average="macro", zero_division=0
    )
    expected |= zip(MACRO, macro, strict=False)
    assert tagging_metrics(scores, np.eye(30, dtype=bool)[truth], False) == pytest.approx(expected)

    best = np.argsort(-scores, kind="stable")[:, :10]
    ranked = Ranked(best, np.take_along_axis(scores, best, 1))
    assert tagging_metrics(ranked, truth, False) == pytest.approx(expected)


def test_several_labels_and_rows_without_any():
    random = np.random.default_rng(0)
    scores, truth = random.integers(4, size=(30, 6)) / 4, random.random((30, 6)) < 0.2
    assert not truth.any(1).all()
    ours = tagging_metrics(scores, truth, True)
    macro = precision_recall_fscore_support(truth, scores >= 0.5, average="macro", zero_division=0)
    assert [ours[name] for name in MACRO] == pytest.approx(macro[:3])
    assert ours["accuracy"] == truth[np.arange(30), scores.argmax(1)].mean()
    assert ours["top10_accuracy"] == truth.any(1).mean()


def test_distances_are_those_of_all_pairs():
    random = np.random.default_rng(0)
    classes = 7 * random.integers(9, size=30)
    features = random.normal(size=(30, 4)) * [1, 5, 0, 2] + classes[:, None] * [0.1, 0, 0, 1]
    squares = pairwise_distances(scale(features), metric="sqeuclidean") / 4
    same = classes[:, None] == classes
    assert class_distances(features, classes) == pytest.approx(
        {
            "distance_within": squares[same & ~np.eye(30, dtype=bool)].mean() ** 0.5,
            "distance_between": squares[~same].mean() ** 0.5,
        }
    )
    assert class_distances(features, np.arange(30)).keys() == {"distance_between"}
