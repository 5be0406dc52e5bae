"""Gives each clip its split, keeping each group of clips whole."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jaxsocial.data.records import SPLITS
from jaxsocial.errors import UserError, unknown
from jaxsocial.sources.listing import Item, ListingOptions, folded, spellings

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def with_splits(items: Sequence[Item], options: ListingOptions) -> list[Item]:
    """The items with one of SPLITS each: their own, checked, or else chosen by group."""
    groups = spellings(item.group for item in items)
    items = [replace(item, group=groups[folded(item.group)]) for item in items]
    splits = _given(items) if any(item.split for item in items) else _chosen(items, options)
    return [replace(item, split=split) for item, split in zip(items, splits, strict=True)]


def _given(items: Sequence[Item]) -> list[str]:
    splits = []
    first: dict[str, tuple[str, Item]] = {}
    for item in items:
        if not item.split:
            raise UserError(f"{item.where}: No split. Give every clip a split, or none of them.")
        if (split := SPLIT_NAMES.get(item.split.casefold())) is None:
            raise unknown("split", item.split, SPLITS, item.where)
        earlier_split, earlier = first.setdefault(item.group, (split, item))
        if item.group and earlier_split != split:
            raise UserError(
                f"{item.where}: Group '{item.group}' is in {split} here and in {earlier_split} at "
                f"{earlier.where}. Keep a group in one split, or give these clips different groups."
            )
        splits.append(split)
    return splits


def _chosen(items: Sequence[Item], options: ListingOptions) -> list[str]:
    """Holds out whole groups, spread over the classes, but never a class's last training group."""
    units = [f"group {item.group}" if item.group else f"clip {item.name}" for item in items]
    sizes = Counter(units)
    classes: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for unit, item in zip(units, items, strict=True):
        classes[unit] |= {(g, folded(c)) for g, names in item.labels.items() for c in names or ()}
    in_training = Counter(label for labels in classes.values() for label in labels)
    order = _stratified(classes, in_training, options.split_seed)
    held: dict[str, str] = {}

    def hold(unit: str, split: str) -> bool:
        spare = len(held) + 1 < len(sizes) and all(in_training[c] > 1 for c in classes[unit])
        if unit in held or not spare:
            return False
        held[unit] = split
        in_training.subtract(classes[unit])
        return True

    for split, share in (("test", options.test), ("validation", options.validation)):
        room = share * len(items)
        for unit in order:
            if sizes[unit] <= 2 * room and hold(unit, split):
                room -= sizes[unit]
        if share and split not in held.values():
            any(hold(unit, split) for unit in sorted(order, key=sizes.__getitem__))
    return [held.get(unit, "train") for unit in units]


def _stratified(
    classes: dict[str, set[tuple[str, str]]], counts: Counter[tuple[str, str]], seed: int
) -> list[str]:
    """The units shuffled so that any stretch of them holds each rarest class in proportion."""
    # Hashing names makes the order independent of the order of the rows.
    draw = {unit: hashlib.sha256(ascii((seed, unit)).encode()).digest() for unit in classes}
    strata = defaultdict(list)
    for unit in sorted(classes, key=draw.__getitem__):
        strata[min(classes[unit], key=lambda c: (counts[c], c), default=None)].append(unit)
    place = {u: (i + 0.5) / len(units) for units in strata.values() for i, u in enumerate(units)}
    return sorted(classes, key=lambda unit: (place[unit], draw[unit]))
