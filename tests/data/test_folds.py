import numpy as np
import pytest

from jaxsocial.config.fields import apply
from jaxsocial.config.schema import DataConfig
from jaxsocial.data.folds import groups_of, split_rows
from jaxsocial.data.records import LabelGroup, Schema, View, Views
from jaxsocial.data.store import Dataset, Entry, write_dataset
from jaxsocial.errors import UserError

SCHEMA = Schema({"l": LabelGroup(tuple("abcd"), False)}, 0, 0, "float32", views={"x": View(1)})


@pytest.fixture
def dataset_of(tmp_path):
    def dataset_of(groups, splits=None, classes=None, contents=None):
        count = len(groups)
        columns = splits or ["train"] * count, classes or [0] * count, contents or range(count)
        entries = [
            Entry(
                f"clip{i}", split, group, Views({"x": np.full((1, 1), x)}, {}, {"l": np.array([c])})
            )
            for i, (group, split, c, x) in enumerate(zip(groups, *columns, strict=True))
        ]
        write_dataset(tmp_path / "data", SCHEMA, entries, total=count, overwrite=True)
        return Dataset(tmp_path / "data")

    return dataset_of


@pytest.mark.parametrize("seed", range(10))
def test_no_group_or_copy_is_in_two_splits_and_only_copies_are_left_out(dataset_of, seed):
    rng = np.random.default_rng(seed)
    groups = [str(g) if g else "" for g in rng.integers(8, size=40)]
    stored = dict(zip("1234567", rng.choice(["train", "test"], 7).tolist(), strict=True))
    contents = rng.integers(100, size=40)
    dataset = dataset_of(groups, [stored.get(g, "train") for g in groups], None, contents.tolist())
    for fold in [None, *groups_of(dataset.index)]:
        splits = split_rows(dataset, DataConfig(fold=fold, validation=rng.uniform(0, 0.9)))
        used = np.concatenate([*splits.values()])
        assert len(set(used)) == len(used) and set(contents[used]) == set(contents)
        for column in (dataset.index.group, contents):
            values = [set(column[rows].tolist()) - {""} for rows in splits.values()]
            assert sum(map(len, values)) == len(set.union(*values))
        assert len(splits["train"])
        assert fold is None or set(dataset.index.group[splits["test"]]) <= {fold}


def test_validation_is_carved_only_where_none_is_stored(dataset_of):
    groups = [str(i // 2) for i in range(40)]
    assert len(split_rows(dataset_of(groups), DataConfig())["validation"]) == 4
    assert not len(split_rows(dataset_of(groups), DataConfig(validation=0))["validation"])
    stored = dataset_of(groups, ["train"] * 38 + ["validation"] * 2)
    assert split_rows(stored, DataConfig(validation=0.5))["validation"].tolist() == [38, 39]


def test_carved_validation_never_rounds_to_nothing_and_both_sides_have_every_class(dataset_of):
    assert len(split_rows(dataset_of(list("xyz")), DataConfig())["validation"]) == 1
    classes = np.array([0, 0, 1, 1, 2, 2, 3])
    splits = split_rows(dataset_of([""] * 7, None, classes.tolist()), DataConfig())
    assert classes[splits["train"]].tolist() == [0, 1, 2, 3]
    assert classes[splits["validation"]].tolist() == [0, 1, 2]


def test_folds_come_in_natural_order_and_may_have_any_name(dataset_of):
    dataset = dataset_of(["10", "2", "None", "null", "007", ""])
    folds = groups_of(dataset.index)
    assert folds == ["2", "10", "007", "NULL", "None"]
    tested = [split_rows(dataset, apply(DataConfig(), {"fold": f}))["test"] for f in folds]
    assert np.concatenate(tested).tolist() == [1, 0, 4, 3, 2]


@pytest.mark.parametrize(
    ("groups", "message"),
    [(["", ""], "has no groups"), (["a", "b"], "Unknown group 'c'"), (["c"], "No clips are left")],
)
def test_a_fold_that_cannot_be(dataset_of, groups, message):
    with pytest.raises(UserError, match=message):
        split_rows(dataset_of(groups), DataConfig(fold="c"))


def test_validation_clips_may_join_training_and_none_are_carved(dataset_of):
    dataset = dataset_of([""] * 40, ["validation", "test", *["train"] * 38])
    splits = split_rows(dataset, DataConfig(train_on_validation=True))
    assert [rows.tolist() for rows in splits.values()] == [[0, *range(2, 40)], [], [1]]
