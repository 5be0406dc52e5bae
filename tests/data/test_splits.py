import numpy as np
import pytest

from jaxsocial.data.config import DataConfig
from jaxsocial.data.records import Index
from jaxsocial.data.splits import groups_of, split_rows
from jaxsocial.errors import UserError
from jaxsocial.settings import apply


def index_of(groups, splits=None):
    names, ones = np.array([f"clip{i}" for i in range(len(groups))]), np.ones(len(groups), int)
    return Index(names, np.array(splits or ["train"] * len(groups)), np.array(groups), *[ones] * 7)


@pytest.mark.parametrize("seed", range(20))
def test_every_clip_is_in_one_split_and_no_group_in_two(seed):
    rng = np.random.default_rng(seed)
    groups = [str(g) if g else "" for g in rng.integers(8, size=40)]
    stored = dict(zip("1234567", rng.choice(["train", "test"], 7).tolist(), strict=True))
    index = index_of(groups, [stored.get(group, "train") for group in groups])
    for fold in [None, *groups_of(index)]:
        splits = split_rows(index, DataConfig(fold=fold, validation=rng.uniform(0, 0.9)))
        assert sorted(np.concatenate([*splits.values()])) == list(range(40))
        own = [set(index.group[rows]) - {""} for rows in splits.values()]
        assert sum(map(len, own)) == len(set.union(*own)) and len(splits["train"])
        assert fold is None or set(index.group[splits["test"]]) == {fold}


def test_validation_is_carved_only_where_none_is_stored():
    groups = [str(i // 2) for i in range(40)]
    assert len(split_rows(index_of(groups), DataConfig())["validation"]) == 4
    assert not len(split_rows(index_of(groups), DataConfig(validation=0))["validation"])
    stored = index_of(groups, ["train"] * 38 + ["validation"] * 2)
    assert split_rows(stored, DataConfig(validation=0.5))["validation"].tolist() == [38, 39]


def test_folds_come_in_natural_order_and_may_have_any_name():
    index = index_of(["10", "2", "None", "null", "007", ""])
    assert groups_of(index) == ["2", "10", "007", "NULL", "None"]
    tested = [split_rows(index, apply(DataConfig(), {"fold": f}))["test"] for f in groups_of(index)]
    assert np.concatenate(tested).tolist() == [1, 0, 4, 3, 2]


@pytest.mark.parametrize(
    ("groups", "message"),
    [(["", ""], "has no groups"), (["a", "b"], "Unknown group 'c'"), (["c"], "No clips are left")],
)
def test_a_fold_that_cannot_be(groups, message):
    with pytest.raises(UserError, match=message):
        split_rows(index_of(groups), DataConfig(fold="c"))


def test_validation_clips_may_join_training_and_none_are_carved():
    index = index_of([""] * 40, ["validation", "test", *["train"] * 38])
    splits = split_rows(index, DataConfig(train_on_validation=True))
    assert [rows.tolist() for rows in splits.values()] == [[0, *range(2, 40)], [], [1]]
