"""Chooses which clips to hold out of training.

Clips move in *units*, such as a group, which stay in one split. In order of priority: training
keeps every class; a split that is asked for is not empty; the test split and then the validation
split hold every class; and each has about its share.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

# The search for splits with every class is greedy. Small datasets, where it can go astray, get
# further tries for up to this many units in all.
SEARCH_BUDGET = 2000

Classes = Mapping[str, set[Hashable]]  # of each unit


class Holdout(NamedTuple):
    """The shares of clips to hold out, and the seed that picks them."""

    test: float
    validation: float
    seed: int


def choose_splits(
    units: Sequence[str], labels: Iterable[Iterable[Hashable]], holdout: Holdout
) -> list[str]:
    """Returns each clip's split, given its unit and its classes. The clips' order has no effect."""
    classes, sizes = _classes_of(units, labels), Counter(units)
    shares = {"test": holdout.test, "validation": holdout.validation}
    shares = {split: share for split, share in shares.items() if share}

    def attempt(order: list[str]) -> _Assignment:
        assignment = _Assignment(classes, sizes, order)
        for split, share in shares.items():
            room = share * len(units)
            for unit in assignment.order:
                if sizes[unit] <= 2 * room and assignment.hold_out(unit, split):
                    room -= sizes[unit]
        assignment.complete(list(shares))
        return assignment

    best = attempt(_stratified(classes, holdout.seed))
    for retry in range(SEARCH_BUDGET // max(len(classes), 20)):
        if not any(best.shortfall(list(shares))):
            break
        other = attempt(_shuffled(classes, (holdout.seed, retry)))
        best = min(best, other, key=lambda assignment: assignment.shortfall(list(shares)))
    return [best.split_of[unit] for unit in units]


def carve_validation(
    units: Sequence[str], labels: Iterable[Iterable[Hashable]], share: float
) -> list[bool]:
    """Returns which training clips to validate on: about `share` of the units, for any seed."""
    if not share:
        return [False] * len(units)
    classes = _classes_of(units, labels)
    order = sorted(classes, key=lambda unit: hashlib.sha256(unit.encode()).digest())
    assignment, wanted = _Assignment(classes, Counter(units), order), round(share * len(order))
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
        self.units = Counter(train=len(order))  # in each split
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
