import itertools

import numpy as np
import pytest

from jaxsocial.data.folds import Holdout, carve_validation, choose_splits
from jaxsocial.data.records import SPLITS


def coverage(splits, labels):
    """In order of priority: the classes in training, which splits have clips, and their classes."""
    held = {
        name: {c for split, of in zip(splits, labels, strict=True) if split == name for c in of}
        for name in SPLITS
    }
    train, validation, test = (len(held[name]) for name in SPLITS)
    return train, test > 0, validation > 0, test, validation


@pytest.mark.parametrize("seed", range(60))
def test_no_assignment_of_the_groups_covers_more_classes(seed):
    rng = np.random.default_rng(seed)
    labels = [rng.integers(4, size=rng.integers(1, 4)).tolist() for _ in range(rng.integers(2, 8))]
    best = max(coverage(s, labels) for s in itertools.product(SPLITS, repeat=len(labels)))
    units = [f"group {n}" for n in range(len(labels))]
    assert coverage(choose_splits(units, labels, Holdout(0.15, 0.15, 0)), labels) == best


@pytest.mark.parametrize("classes", [2, 4, 30, 1500])
def test_three_groups_of_a_class_go_to_three_splits(classes):
    labels = [[n % classes] for n in range(3 * classes)]
    splits = choose_splits(list(map(str, range(len(labels)))), labels, Holdout(0.15, 0.15, 0))
    assert coverage(splits, labels) == (classes, True, True, classes, classes)


@pytest.mark.parametrize(("units", "carved"), [(3, 0), (50, 5)])
def test_classes_of_one_unit_each_are_validated_on_only_where_there_are_many(units, carved):
    names = list(map(str, range(units)))
    assert sum(carve_validation(names, [[name] for name in names], 0.1)) == carved
