"""Turns the class names of listed clips into label groups and multi-hot labels."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from jaxsocial.data.records import LabelGroup, Scene
from jaxsocial.data.store import Entry
from jaxsocial.data.store.codec import check_classes
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.listing import Item, ListingOptions, folded, spellings

DEFAULT_GROUP = "label"


def label_groups(
    items: Sequence[Item], options: ListingOptions, stored: Mapping[str, LabelGroup]
) -> dict[str, LabelGroup]:
    """Returns the label groups of `items`, which must have their splits already.

    A group's classes are those of `options.classes`, or else of `stored` (which the source lists),
    or else those that occur. Letter case does not tell classes apart.
    """
    keys = list(dict.fromkeys(key for item in items for key in item.labels))
    listed = {key.casefold(): names for key, names in options.classes.items()}
    if strays := sorted(listed.keys() - {key.casefold() for key in keys}):
        raise unknown("label group", strays[0], keys, "classes")
    groups = {}
    for key in keys:
        group = stored.get(key, LabelGroup((), multi=False))
        names = listed.get(key.casefold(), group.names)
        groups[key] = _group(key, items, names, group.multi or options.multi_label)
    _check_labelled(items, groups)
    return groups


def entries(
    items: Sequence[Item], groups: Mapping[str, LabelGroup], scenes: Iterable[Scene]
) -> Iterator[Entry]:
    """Yields each item's scene with its labels."""
    for item, scene in zip(items, scenes, strict=True):
        labels = clip_labels(item, groups)
        yield Entry(item.name, item.split, item.group, replace(scene, labels=labels))


def clip_labels(item: Item, groups: Mapping[str, LabelGroup]) -> dict[str, np.ndarray]:
    """Returns a multi-hot vector for each group in which the item's label is known."""
    labels = {}
    for key, group in groups.items():
        if _is_known(item, key, group):
            numbers = _class_numbers(group.names)
            labels[key] = np.zeros(len(group.names), bool)
            labels[key][[numbers[folded(name)] for name in item.labels[key] or ()]] = True
    return labels


@lru_cache(maxsize=64)
def _class_numbers(names: tuple[str, ...]) -> dict[str, int]:
    return {folded(name): number for number, name in enumerate(names)}


def _check_labelled(items: Sequence[Item], groups: Mapping[str, LabelGroup]) -> None:
    """Refuses a clip whose label was forgotten. One that is marked as unknown may stay."""
    unlabelled = [
        item
        for item in items
        if not any(_is_known(item, key, group) for key, group in groups.items())
    ]
    for item in unlabelled:
        if None not in item.labels.values():
            raise UserError(
                f"{item.where}: The clip has no label. Label it, leave it out, or add "
                "multi_label=true if clips may have any number of labels."
            )
    if unlabelled:
        log.warning(
            f"Clips without a known label count in no loss and no score: {len(unlabelled):,}, "
            f"the first at {unlabelled[0].where}."
        )


def _is_known(item: Item, key: str, group: LabelGroup) -> bool:
    """Tells whether an item has a label. An empty one counts only in a multi-label group."""
    names = item.labels.get(key)
    return names is not None and (group.multi or len(names) > 0)


def _group(key: str, items: Sequence[Item], listed: Sequence[str], multi: bool) -> LabelGroup:
    uses = [(name, item) for item in items for name in item.labels.get(key) or ()]
    names = tuple(listed or spellings(name for name, _ in uses).values())
    if not names:
        raise UserError(f"No clip has a label in '{key}'. Fill it in or leave it out.")
    check_classes(key, len(names))
    known = {folded(name) for name in names}
    if len(known) < len(names):
        raise UserError(f"The classes of '{key}' list a name twice, letter case aside.")
    for name, item in uses:
        if folded(name) not in known:
            raise unknown("label", name, names, item.where)
    if not listed:
        _check_trained(key, uses)
    several = any(len({folded(n) for n in item.labels.get(key) or ()}) > 1 for item in items)
    return LabelGroup(names, multi=several or multi)


def _check_trained(key: str, uses: Sequence[tuple[str, Item]]) -> None:
    """Refuses, as a typo, a class outside training that nearly spells one within it."""
    trained = {folded(name) for name, item in uses if item.split == "train"}
    untrained = {folded(n): item for n, item in reversed(uses) if folded(n) not in trained}
    if not trained or not untrained:
        return
    examples = sorted(untrained)[:30]
    for name in examples:
        for nearest in difflib.get_close_matches(name, trained, n=1, cutoff=0.8):
            if re.sub(r"\d", "", nearest) != re.sub(r"\d", "", name):
                raise UserError(
                    f"{untrained[name].where}: No training clip has the label '{name}'. Did you "
                    f"mean '{nearest}'? If not, list all classes with classes.{key}=A,B,..."
                )
    log.warning(f"No training clip has these classes of '{key}': {', '.join(examples)}")
