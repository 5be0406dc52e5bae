"""Gives each clip its split, keeping each group of clips whole."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxsocial.data.copies import Digests
from jaxsocial.data.folds import Holdout, choose_splits, merge_copies
from jaxsocial.data.records import SPLITS
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.listing import (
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
        splits = choose_splits(_units(items), map(_classes, items), holdout)
    pairs = zip(items, splits, strict=True)
    return [replace(item, split=split, holdout=holdout) for item, split in pairs]


def with_copies_together(items: Sequence[Item], digests: Digests) -> list[str] | None:
    """Returns new splits for the items if the chosen ones separate copies, and else None."""
    if not items or (holdout := items[0].holdout) is None:
        return None
    units = merge_copies(np.array(_units(items)), digests).tolist()
    if len({(unit, item.split) for unit, item in zip(units, items, strict=True)}) == len({*units}):
        return None
    log.info("Some clips are copies of others. Each set of copies is kept in one split.")
    return choose_splits(units, map(_classes, items), holdout)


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


def _units(items: Sequence[Item]) -> list[str]:
    """Returns, for each item, a name for the clips that must share its split."""
    return [f"group {item.group}" if item.group else f"clip {item.name}" for item in items]


def _classes(item: Item) -> list[tuple[str, str]]:
    return [(group, folded(name)) for group, names in item.labels.items() for name in names or ()]
