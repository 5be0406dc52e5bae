"""Gives each clip its split, keeping each group of clips whole."""

from collections.abc import Sequence
from dataclasses import replace

from jaxsocial.data.holdout import Holdout, choose_splits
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


def holdout_of(options: ListingOptions) -> Holdout:
    """Returns what the options say about choosing splits."""
    return Holdout(options.test, options.validation, options.split_seed)


def unit_of(name: str, group: str) -> str:
    """Returns a name for the clips that must share a split with this one."""
    return f"group {group}" if group else f"clip {name}"


def _chosen(items: Sequence[Item], options: ListingOptions) -> list[str]:
    labels = (
        [(group, folded(name)) for group, names in item.labels.items() for name in names or ()]
        for item in items
    )
    units = [unit_of(item.name, item.group) for item in items]
    return choose_splits(units, labels, holdout_of(options))
