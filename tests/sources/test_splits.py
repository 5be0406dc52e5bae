from collections import Counter

import numpy as np
import pytest

from jaxsocial.sources.listing import Item, ListingOptions
from jaxsocial.sources.splits import with_splits


@pytest.mark.parametrize("seed", range(25))
def test_groups_stay_whole_and_training_has_every_class(seed):
    rng = np.random.default_rng(seed)
    items = [
        Item(str(i), "", {"l": tuple(map(str, rng.integers(8, size=2)))}, group=f"g{group}")
        for i, group in enumerate(rng.integers(1 + seed, size=rng.integers(1, 60)))
    ]
    split = with_splits(items, ListingOptions())
    assert len({(item.group, item.split) for item in split}) == len({item.group for item in items})
    trained = {name for item in split if item.split == "train" for name in item.labels["l"]}
    assert trained == {name for item in items for name in item.labels["l"]}
    assert with_splits(items[::-1], ListingOptions())[::-1] == split


def test_shares_hold_for_each_class_and_the_seed_matters():
    items = [Item(str(i), "", {"l": ("rare" if i < 20 else "common",)}) for i in range(200)]
    split = with_splits(items, ListingOptions(validation=0, test=0.25))
    assert Counter((item.labels["l"][0], item.split) for item in split) == {
        ("rare", "train"): 15,
        ("rare", "test"): 5,
        ("common", "train"): 135,
        ("common", "test"): 45,
    }
    assert with_splits(items, ListingOptions(validation=0, test=0.25, split_seed=1)) != split


def test_three_groups_fill_three_splits():
    items = [Item(str(i), "", {"l": ("a",)}, group=str(i % 3)) for i in range(30)]
    assert len({item.split for item in with_splits(items, ListingOptions())}) == 3
