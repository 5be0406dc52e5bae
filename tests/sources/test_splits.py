from collections import Counter

import numpy as np
import pytest

import jaxsocial
from jaxsocial.data.store import Dataset
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.listing import Item, ListingOptions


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


def prepare_noise(folder, rows, *settings, labels, **columns):
    features = np.random.default_rng(0).normal(size=(200, 1, 2, 8)).astype("f4")
    np.savez(folder / "x.npz", box_features=features[rows], labels=labels, **columns)
    out = folder / "data"
    return jaxsocial.prepare("features", folder / "x.npz", *settings, out=out), Dataset(out)


def test_copies_share_a_split_and_the_shares_still_hold(tmp_path):
    rows = np.arange(200) % 100
    described, dataset = prepare_noise(tmp_path, rows, labels=rows % 4)
    assert described["splits"] == {"train": 140, "validation": 30, "test": 30}
    assert (dataset.index.split[:100] == dataset.index.split[100:]).all()
    assert described["missing_classes"] == {}


def test_prepare_names_the_classes_that_the_groups_leave_a_split_without(tmp_path):
    videos = np.arange(200) // 25
    described, dataset = prepare_noise(tmp_path, np.arange(200), labels=videos % 4, group=videos)
    for split, count in {"train": 4, "test": 3, "validation": 1}.items():
        held = set(map(str, videos[dataset.index.split == split] % 4))
        missing = described["missing_classes"].get(split, {"label": []})["label"]
        assert len(held) == count and sorted([*held, *missing]) == list("0123")


@pytest.mark.parametrize("key", ["test=0.3", "validation=0.2", "split_seed=1"])
def test_keys_for_choosing_splits_are_refused_where_the_source_has_them(tmp_path, key):
    with pytest.raises(jaxsocial.UserError, match="has no effect"):
        prepare_noise(tmp_path, [0, 1], key, labels=[0, 1], split=["train", "test"])


def test_a_catalogue_whose_queries_repeat_still_holds_titles_out(tmp_path):
    rows = "".join(f"Title {n},Actor {n // 2}\n" for n in range(100))
    (tmp_path / "titles.csv").write_text("title,cast\n" + rows)
    described = jaxsocial.prepare("films", tmp_path / "titles.csv", out=tmp_path / "data")
    assert described["splits"] == {"train": 68, "validation": 16, "test": 16}
    # Each title has one query, so every split lacks the titles of the others by design.
    assert described["missing_classes"] == {}
