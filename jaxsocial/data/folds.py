"""Which rows of a dataset a run trains, validates and tests on."""

import itertools

import numpy as np
from jaxtyping import Int, Shaped

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.copies import are_among, merge_copies
from jaxsocial.data.holdout import carve_validation
from jaxsocial.data.records import SPLITS, Index
from jaxsocial.data.store.reader import Dataset
from jaxsocial.errors import UserError, unknown

Splits = dict[str, Int[np.ndarray, " examples"]]  # the rows of each of SPLITS


def groups_of(index: Index) -> list[str]:
    """Returns the values that `data.fold` can take, with numbers in their natural order."""
    return sorted(set(_folds(index).tolist()) - {""}, key=lambda group: (len(group), group))


def stored_splits(index: Index) -> Splits:
    """Returns the splits that the dataset was prepared with."""
    return {name: np.flatnonzero(index.split == name) for name in SPLITS}


def split_rows(dataset: Dataset, config: DataConfig) -> Splits:
    """Returns the rows for a new run, with validation carved from training if there is none."""
    splits = fold_rows(dataset.index, config)
    if not len(splits["train"]):
        raise UserError("No clips are left to train on. Check the dataset's splits and data.fold.")
    splits = without_copies(dataset, splits)
    if len(splits["validation"]) or config.train_on_validation:
        return splits
    train = splits["train"]
    units = merge_copies(units_of(dataset.index)[train], dataset.digests[train]).tolist()
    counts = dataset.class_counts[train]
    classes = counts.indices.tolist()
    of_rows = (classes[start:end] for start, end in itertools.pairwise(counts.indptr.tolist()))
    carved = np.array(carve_validation(units, of_rows, config.validation))
    return splits | {"train": train[~carved], "validation": train[carved]}


def fold_rows(index: Index, config: DataConfig) -> Splits:
    """Returns the stored splits or, with a fold, that group against all others."""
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
    return splits


def without_copies(dataset: Dataset, splits: Splits) -> Splits:
    """Leaves out copies of training clips from validation, and of either from the test split."""
    kept, seen = {}, dataset.digests[:0]
    for name in SPLITS:
        digests = dataset.digests[splits[name]]
        kept[name] = splits[name][~are_among(digests, seen)]
        seen = np.concatenate([seen, digests])
    return kept


def units_of(index: Index) -> Shaped[np.ndarray, " records"]:
    """Returns each record's group, or its name if it has none."""
    return np.where(index.group == "", index.name, index.group)


def _folds(index: Index) -> Shaped[np.ndarray, " records"]:
    """`data.fold=null` means no fold, so a group of that name goes by NULL."""
    return np.where(index.group == "null", "NULL", index.group)
