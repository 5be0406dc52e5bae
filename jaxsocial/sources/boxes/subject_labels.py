"""Turns the class names of people and pairs into label groups that hold one class for each."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxsocial.data.records import LabelGroup, Level
from jaxsocial.sources.common.listing import folded
from jaxsocial.sources.tables.label_cells import Names

_SIDE = re.compile(r"(?<![a-z])(?:left|right|l|r)(?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


class Encoding(NamedTuple):
    """A label group, and which of its classes stands for a subject's `folded` names."""

    group: LabelGroup
    class_of: Callable[[set[str]], int]

    def encode(self, subjects: Sequence[Names]) -> Int32[np.ndarray, " subjects"]:
        classes = {
            names: self.class_of(set(map(folded, names))) for names in set(subjects) if names
        }
        return np.array([classes[names] if names else -1 for names in subjects], np.int32)


def encodings(key: str, names: tuple[str, ...], level: Level, several: bool) -> dict[str, Encoding]:
    """Returns the label groups of one column.

    A scene holds one class for each person or pair in a group. So where one may have `several`,
    each class becomes a group of `no` and `yes`.
    """
    if not several:
        numbers = {folded(name): number for number, name in enumerate(names)}
        group = LabelGroup(names, False, level, mirrored(names))
        return {key: Encoding(group, lambda given: numbers[next(iter(given))])}
    groups: dict[str, Encoding] = {}
    for name, mirror in zip(names, mirrored(names) or names, strict=True):
        if name == mirror:
            group = LabelGroup(("no", "yes"), False, level)
            groups[f"{key}_{name}"] = Encoding(group, _bits(name))
        elif f"{key}_{mirror}_or_{name}" not in groups:
            # A mirror swaps classes only within a group, so left and right share one.
            classes, swapped = ("no", name, mirror, "both"), ("no", mirror, name, "both")
            group = LabelGroup(classes, False, level, swapped)
            groups[f"{key}_{name}_or_{mirror}"] = Encoding(group, _bits(name, mirror))
    return groups


def mirrored(names: tuple[str, ...]) -> tuple[str, ...]:
    """Swaps the classes that differ only in left and right. Returns () if there are none."""
    by_key = {name.casefold(): name for name in names}
    turned = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], key) for key in by_key)
    swapped = tuple(by_key.get(key, name) for key, name in zip(turned, names, strict=True))
    return () if swapped == names else swapped


def _bits(*names: str) -> Callable[[set[str]], int]:
    keys = list(map(folded, names))
    return lambda given: sum(1 << bit for bit, key in enumerate(keys) if key in given)
