import numpy as np
import pytest
from sklearn import metrics as oracle

from jaxsocial.metrics import label_ranking_metrics, lower_is_better


@pytest.mark.parametrize("seed", range(12))
def test_matches_scikit_learn_with_ties_and_rows_without_labels(seed):
    rng = np.random.default_rng(seed)
    shape = (30, rng.integers(2, 9))
    scores, truth = rng.random(shape).round(1 + seed % 2 * 5), rng.random(shape) < 0.3
    truth[0], truth[1], scores[2] = False, True, 0.5
    kept = truth[truth.any(1)], scores[truth.any(1)]
    false_on_top = [(s[~t] == s.max()).any() for t, s in zip(*kept, strict=True)]
    assert label_ranking_metrics(scores, truth, multi=True) == pytest.approx(
        {
            "average_precision": oracle.label_ranking_average_precision_score(*kept),
            "coverage": oracle.coverage_error(*kept) - 1,
            "hamming_loss": oracle.hamming_loss(truth, scores >= 0.5),
            "ranking_loss": oracle.label_ranking_loss(*kept),
            "one_error": np.mean(false_on_top),
        }
    )


def test_one_error_of_single_labels_is_the_error_rate():
    rng = np.random.default_rng(0)
    scores, classes = rng.random((50, 4)), rng.integers(4, size=50)
    metrics = label_ranking_metrics(scores, np.eye(4, dtype=bool)[classes], multi=False)
    assert metrics["one_error"] == pytest.approx(
        1 - oracle.accuracy_score(classes, scores.argmax(1))
    )
    assert metrics["hamming_loss"] == pytest.approx(metrics["one_error"] * 2 / 4)


def test_rows_that_all_lack_labels_have_no_ranking():
    metrics = label_ranking_metrics(np.full((3, 2), 0.7), np.zeros((3, 2), bool), multi=True)
    assert metrics.pop("hamming_loss") == 1 and set(metrics.values()) == {None}


def test_direction():
    assert all(map(lower_is_better, ["loss", "coverage", "tags/one_error"]))
    assert not any(map(lower_is_better, ["average_precision", "loss/map"]))
