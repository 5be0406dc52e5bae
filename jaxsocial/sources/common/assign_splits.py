"""Gives each clip its split, keeping each group of clips whole."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxsocial.data.copies import Digests, merge_copies
from jaxsocial.data.holdout import Holdout, choose_splits
from jaxsocial.data.records import SPLITS
from jaxsocial.data.store.parts import Row
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.listing import (
    Contents,
    Item,
    SplitOptions,
    folded,
    refuse_keys,
    spellings,
)

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def with_splits(items: Sequence[Item], options: SplitOptions) -> list[Item]:
    """Returns the items with one of `SPLITS` each: the source's, or else one chosen by group."""
    groups = spellings(item.group for item in items)
    items = [replace(item, group=groups[folded(item.group)]) for item in items]
    if any(item.split for item in items):
        # A fraction of 0 asks for nothing.
        idle = [key for key in ("test", "validation", "split_seed") if getattr(options, key)]
        refuse_keys(options, idle, "the source has its own splits")
        holdout, splits = None, _source_splits(items)
    else:
        holdout = Holdout(options.test, options.validation, options.split_seed)
        splits = _choose_splits(items, holdout)
    pairs = zip(items, splits, strict=True)
    return [replace(item, split=split, holdout=holdout) for item, split in pairs]


def with_copies_together(
    rows: Sequence[Row], splits: Sequence[str], digests: Digests, contents: Contents
) -> Sequence[str]:
    """Returns the splits of finished records, chosen anew if they separate copies of a record."""
    if contents.holdout is None:
        return splits
    units = merge_copies(np.array([_unit(row.name, row.group) for row in rows]), digests).tolist()
    if len(set(zip(units, splits, strict=True))) == len(set(units)):
        return splits
    log.info("Some clips are copies of others. Each set of copies is kept in one split.")
    classes = (row.classes if contents.stratified else () for row in rows)
    return choose_splits(units, classes, contents.holdout)


def _source_splits(items: Sequence[Item]) -> list[str]:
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


def _unit(name: str, group: str) -> str:
    """Returns a name for the clips that must share a split with this one."""
    return f"group {group}" if group else f"clip {name}"


def _choose_splits(items: Sequence[Item], holdout: Holdout) -> list[str]:
    labels = (
        [(group, folded(name)) for group, names in item.labels.items() for name in names or ()]
        for item in items
    )
    units = [_unit(item.name, item.group) for item in items]
    return choose_splits(units, labels, holdout)
