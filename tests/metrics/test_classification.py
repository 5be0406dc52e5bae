import numpy as np
import pytest
from sklearn import metrics as sk

from jaxsocial.metrics import classification_metrics


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("multi", [False, True])
def test_equals_scikit_learn(seed, multi):
    rng = np.random.default_rng(seed)
    classes = 2 + seed
    truth = np.eye(classes, dtype=bool)[np.arange(60) % classes]
    if multi:
        truth[classes:] = rng.random(truth[classes:].shape) < 0.3
    scores = 0.7 * rng.random(truth.shape) + 0.3 * truth
    scores = scores.round(1) if seed % 2 else scores  # many ties, some on the threshold
    predicted = scores >= 0.5 if multi else np.eye(classes, dtype=bool)[scores.argmax(1)]
    want = {
        "f1_micro": sk.f1_score(truth, predicted, average="micro"),
        "f1_macro": sk.f1_score(truth, predicted, average="macro"),
        "balanced_accuracy": np.mean(list(map(sk.balanced_accuracy_score, truth.T, predicted.T))),
        "subset_accuracy": sk.accuracy_score(truth, predicted),
        "map": sk.average_precision_score(truth, scores),
    }
    if not multi:
        want["accuracy"] = sk.accuracy_score(truth.argmax(1), scores.argmax(1))
        want["balanced_accuracy"] = sk.balanced_accuracy_score(truth.argmax(1), scores.argmax(1))
    assert classification_metrics(scores, truth, multi) == pytest.approx(want, abs=1e-12)


def test_an_absent_class_counts_only_against_false_alarms():
    truth = np.array([[1, 0, 0], [0, 1, 0]], bool)
    assert set(classification_metrics(truth * 0.9, truth, multi=False).values()) == {1.0}
    alarm = classification_metrics(np.array([[1, 0, 0.6], [0, 1, 0]]), truth, multi=True)
    assert alarm == pytest.approx(
        {
            "f1_micro": 4 / 5,
            "f1_macro": 2 / 3,
            "balanced_accuracy": 2.5 / 3,
            "subset_accuracy": 1 / 2,
            "map": 1,
        }
    )


@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.parametrize("clips", [0, 1, 3])
@pytest.mark.parametrize("score", [0.0, 1.0, np.nan])
@pytest.mark.parametrize("true", [False, True])
def test_always_a_fraction_or_undefined(multi, clips, score, true):
    metrics = classification_metrics(np.full((clips, 2), score), np.full((clips, 2), true), multi)
    assert metrics["map"] is None  # no class is both true and false
    assert (metrics["subset_accuracy"] is None) == (clips == 0)
    assert all(v is None or (type(v) is float and 0 <= v <= 1) for v in metrics.values())


def test_one_class_alone_has_an_accuracy_but_no_map():
    truth, scores = np.eye(3, dtype=bool)[[1, 1, 1, 1]], np.eye(3)[[1, 0, 0, 2]]
    metrics = classification_metrics(scores, truth, multi=False)
    assert (metrics["accuracy"], metrics["balanced_accuracy"], metrics["map"]) == (0.25, 0.25, None)
