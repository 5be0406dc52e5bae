"""Divides a dataset's rows into training, validation and test splits.

This happens twice. `prepare` calls `choose_splits` for clips whose source names no split, and the
dataset stores the result. A run then calls `split_rows`, which starts from the stored splits, or
tests on one group if `data.fold` is set.

Clips are held out in *units*, such as a group, which stay in one split. In order of priority:
training keeps every class; a split that is asked for is not empty; the test split and then the
validation split hold every class; and each has about its fraction of the clips.
"""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped, UInt64

from jaxsocial.config.schema import DataConfig
from jaxsocial.data.copies import Digests
from jaxsocial.data.records import SPLITS, Index
from jaxsocial.data.store.reader import Dataset
from jaxsocial.errors import UserError, unknown

Splits = dict[str, Int[np.ndarray, " _"]]  # the rows of each of SPLITS

# The search for splits with every class is greedy. Small datasets, where it can go astray, get
# further tries for up to this many units in all.
SEARCH_BUDGET = 2000

Classes = Mapping[str, set[Hashable]]  # the classes in each unit


def groups_of(index: Index) -> list[str]:
    """Returns the values that `data.fold` can take, with numbers in their natural order."""
    return sorted(set(_fold_names(index).tolist()) - {""}, key=lambda group: (len(group), group))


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
    row_classes = (classes[start:end] for start, end in itertools.pairwise(counts.indptr.tolist()))
    carved = np.array(carve_validation(units, row_classes, config.validation))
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
        held_out = _fold_names(index) == config.fold
        train, test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        splits = {"train": train, "validation": train[:0], "test": test}
    if config.train_on_validation:
        train = np.union1d(splits["train"], splits["validation"])
        splits |= {"train": train, "validation": train[:0]}
    return splits


def without_copies(dataset: Dataset, splits: Splits) -> Splits:
    """Leaves out copies of training clips from validation, and of either from the test split."""
    kept, earlier = {}, dataset.digests[:0]
    for name in SPLITS:
        digests = dataset.digests[splits[name]]
        kept[name] = splits[name][~are_among(digests, earlier)]
        earlier = np.concatenate([earlier, digests])
    return kept


def are_among(
    digests: Digests, others: UInt64[np.ndarray, "others 2"]
) -> Bool[np.ndarray, " records"]:
    """Returns which records are copies of one of the `others`."""
    return np.logical_or(*np.isin(digests, others).T)


def merge_copies(
    units: Shaped[np.ndarray, " records"], digests: Digests
) -> Shaped[np.ndarray, " records"]:
    """Joins the units that hold copies of one record, and returns each record's new unit.

    A unit is a name for records that must stay together. Joined units take the first of their
    names in sorted order.
    """
    if all(len(np.unique(column)) == len(column) for column in digests.T):
        return units
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, unit_nodes = np.unique(units, return_inverse=True)
    distinct, digest_nodes = np.unique(digests.ravel(), return_inverse=True)
    edges = np.repeat(unit_nodes, digests.shape[1]), len(names) + digest_nodes
    graph = coo_array((np.ones(digests.size, bool), edges), (len(names) + len(distinct),) * 2)
    component = connected_components(graph, directed=False)[1][: len(names)]
    _, first, joined = np.unique(component, return_index=True, return_inverse=True)
    return names[first[joined]][unit_nodes]


def units_of(index: Index) -> Shaped[np.ndarray, " records"]:
    """Returns each record's group, or its name if it has none."""
    return np.where(index.group == "", index.name, index.group)


def _fold_names(index: Index) -> Shaped[np.ndarray, " records"]:
    """Returns each record's group. `data.fold=null` means no fold, so "null" becomes "NULL"."""
    return np.where(index.group == "null", "NULL", index.group)


class Holdout(NamedTuple):
    """The fractions of clips to hold out, and the seed that picks them."""

    test: float
    validation: float
    seed: int


def choose_splits(
    units: Sequence[str], labels: Iterable[Iterable[Hashable]], holdout: Holdout
) -> list[str]:
    """Returns each clip's split, given its unit and its classes. The clips' order has no effect."""
    classes, sizes = _classes_of(units, labels), Counter(units)
    fractions = {"test": holdout.test, "validation": holdout.validation}
    fractions = {split: fraction for split, fraction in fractions.items() if fraction}

    def attempt(order: list[str]) -> _Assignment:
        assignment = _Assignment(classes, sizes, order)
        for split, fraction in fractions.items():
            room = fraction * len(units)
            for unit in assignment.order:
                if sizes[unit] <= 2 * room and assignment.hold_out(unit, split):
                    room -= sizes[unit]
        assignment.complete(list(fractions))
        return assignment

    best = attempt(_stratified(classes, holdout.seed))
    for retry in range(SEARCH_BUDGET // max(len(classes), 20)):
        if not any(best.shortfall(list(fractions))):
            break
        other = attempt(_shuffled(classes, (holdout.seed, retry)))
        best = min(best, other, key=lambda assignment: assignment.shortfall(list(fractions)))
    return [best.split_of[unit] for unit in units]


def carve_validation(
    units: Sequence[str], labels: Iterable[Iterable[Hashable]], fraction: float
) -> list[bool]:
    """Returns which training clips to validate on: about `fraction` of the units.

    The choice does not depend on the run's seed, so all seeds of a sweep share it.
    """
    if not fraction:
        return [False] * len(units)
    classes = _classes_of(units, labels)
    order = sorted(classes, key=lambda unit: hashlib.sha256(unit.encode()).digest())
    assignment, wanted = _Assignment(classes, Counter(units), order), round(fraction * len(order))
    for unit in order:
        if assignment.units["validation"] < max(wanted, 1):
            assignment.hold_out(unit, "validation")
    assignment.complete(["validation"])
    if not assignment.units["validation"]:
        # Every unit has a class of its own, as the titles of a catalogue do.
        chosen = set(order[: min(wanted, len(order) - 1)])
        return [unit in chosen for unit in units]
    return [assignment.split_of[unit] == "validation" for unit in units]


class _Assignment:
    """A split for each unit. All begin in training, and ties go to the earlier in `order`."""

    def __init__(self, classes: Classes, sizes: Mapping[str, int], order: list[str]) -> None:
        self.classes, self.sizes, self.order = classes, sizes, order
        self.split_of = dict.fromkeys(order, "train")
        self.units = Counter(train=len(order))  # the number of units in each split
        self.total = Counter(label for labels in classes.values() for label in labels)
        # For each split, how many of its units have each class.
        self.counts: dict[str, Counter[Hashable]] = defaultdict(Counter, train=self.total.copy())

    def hold_out(self, unit: str, split: str) -> bool:
        """Moves a unit from training to `split`, if training can spare it."""
        return self.split_of[unit] == "train" and self._move_if_spare(unit, split)

    def complete(self, splits: Sequence[str]) -> None:
        """Gives each of `splits` a unit, and then every class that can be spared for it."""
        by_size = sorted(self.order, key=self.sizes.__getitem__)
        for split in splits:
            if not self.units[split]:
                self._take(by_size, split, splits)
        holders = defaultdict(list)
        for unit in by_size:
            for label in self.classes[unit]:
                holders[label].append(unit)
        for split in splits:
            missing = [label for label in self.total if not self.counts[split][label]]
            for label in sorted(missing, key=lambda label: (self.total[label], repr(label))):
                if not self.counts[split][label]:
                    self._take(holders[label], split, splits)

    def shortfall(self, splits: Sequence[str]) -> list[int]:
        """Returns what `splits` lack that they might have, in order of priority."""
        empty, missing = [], []
        for rank, split in enumerate(splits, start=2):  # training comes first
            empty.append(int(len(self.order) >= rank and not self.units[split]))
            counts = self.counts[split]
            missing.append(sum(n >= rank and not counts[label] for label, n in self.total.items()))
        return empty + missing

    def _take(self, candidates: Sequence[str], split: str, splits: Sequence[str]) -> None:
        """Moves the first unit that another split can spare, and tries training last."""
        for source in [*(other for other in splits if other != split), "train"]:
            for unit in candidates:
                if self.split_of[unit] == source and self._move_if_spare(unit, split):
                    return

    def _move_if_spare(self, unit: str, split: str) -> bool:
        source, labels = self.split_of[unit], self.classes[unit]
        is_last_of_a_class = any(self.counts[source][label] == 1 for label in labels)
        # The test split may have a class at the cost of validation, and an empty validation split
        # may have a unit at the cost of the test split.
        may_lose_class = source == "validation" or (source == "test" and not self.units[split])
        if self.units[source] == 1 or (is_last_of_a_class and not may_lose_class):
            return False
        self.split_of[unit] = split
        self.units.update({source: -1, split: 1})
        self.counts[source].subtract(labels)
        self.counts[split].update(labels)
        return True


def _classes_of(units: Sequence[str], labels: Iterable[Iterable[Hashable]]) -> Classes:
    classes: dict[str, set[Hashable]] = defaultdict(set)
    for unit, clip_labels in zip(units, labels, strict=True):
        classes[unit].update(clip_labels)
    return classes


def _shuffled(units: Iterable[str], seed: Hashable) -> list[str]:
    """Sorts by a hash, so that the result is independent of the order of `units`."""
    return sorted(units, key=lambda unit: hashlib.sha256(ascii((seed, unit)).encode()).digest())


def _stratified(classes: Classes, seed: int) -> list[str]:
    """Shuffles the units so that any stretch of them holds each rarest class in proportion."""
    counts = Counter(label for labels in classes.values() for label in labels)
    order, strata = _shuffled(classes, seed), defaultdict(list)
    for unit in order:
        strata[min(classes[unit], key=lambda c: (counts[c], c), default=None)].append(unit)
    position = {u: (i + 0.5) / len(units) for units in strata.values() for i, u in enumerate(units)}
    return sorted(order, key=position.__getitem__)
