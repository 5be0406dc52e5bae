"""Which rows of a dataset a run trains, validates and tests on."""

import hashlib

import numpy as np
from jaxtyping import Int

from jaxsocial.data.config import DataConfig
from jaxsocial.data.records import SPLITS, Index
from jaxsocial.errors import UserError, unknown

Splits = dict[str, Int[np.ndarray, " examples"]]


def groups_of(index: Index) -> list[str]:
    """The values that `data.fold` can take, with numbers in their natural order."""
    return sorted(set(_folds(index).tolist()) - {""}, key=lambda group: (len(group), group))


def stored_splits(index: Index) -> Splits:
    return {name: np.flatnonzero(index.split == name) for name in SPLITS}


def split_rows(index: Index, config: DataConfig) -> Splits:
    """The stored splits or, with a fold, that group against all others."""
    splits = stored_splits(index)
    if config.fold is not None:
        groups = groups_of(index)
        if not groups:
            raise UserError("data.fold tests on a group, and this dataset has no groups.")
        if config.fold not in groups:
            raise unknown("group", config.fold, groups, "data.fold")
        held_out = _folds(index) == config.fold
        train, test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        splits = {"train": train, "validation": train[:0], "test": test}
    if config.train_on_validation:
        train = np.union1d(splits["train"], splits["validation"])
        splits |= {"train": train, "validation": train[:0]}
    if not len(splits["train"]):
        raise UserError("No clips are left to train on. Check the dataset's splits and data.fold.")
    if not len(splits["validation"]) and not config.train_on_validation:
        train = splits["train"]
        carved = _carve(
            np.where(index.group == "", index.name, index.group)[train], config.validation
        )
        splits |= {"train": train[~carved], "validation": train[carved]}
    return splits


def _folds(index: Index) -> np.ndarray:
    """`data.fold=null` means no fold, so a group of that name goes by NULL."""
    return np.where(index.group == "null", "NULL", index.group)


def _carve(groups: np.ndarray, share: float) -> np.ndarray:
    """Whole groups, the same for every seed. At least one is always left to train on."""
    names = sorted(set(groups.tolist()), key=lambda name: hashlib.sha256(name.encode()).digest())
    return np.isin(groups, names[: min(round(share * len(names)), len(names) - 1)])
