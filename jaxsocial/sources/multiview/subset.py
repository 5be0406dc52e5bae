"""Samples as any of the three kinds of file gives them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxsocial.errors import UserError

MAX_VALUES = 2**30  # of a sparse table, once it is dense

Labels = list[tuple[str, ...] | None]  # each sample's classes; None: unknown


@dataclass(frozen=True)
class Part:
    """A file, or those of its arrays that are one split."""

    path: Path
    split: str  # empty: none is given for all
    arrays: dict[str, np.ndarray]  # [samples, features]; NaN where a value is missing
    labels: Labels
    classes: tuple[str, ...] = ()  # empty: those that occur
    splits: list[str] | None = None  # of each sample
    groups: list[str] | None = None
    in_columns: frozenset[str] = frozenset()  # the file's arrays that have a column for a sample
    label_array: str = ""


def flagged(flags: np.ndarray, classes: tuple[str, ...]) -> Labels:
    """From `[samples, classes]` of 1 for true. A sample with a NaN has unknown labels."""
    return [
        None if np.isnan(row).any() else tuple(classes[n] for n in np.flatnonzero(row == 1))
        for row in flags
    ]


def check_size(path: Path, samples: int, features: int) -> None:
    if samples * features > MAX_VALUES:
        raise UserError(
            f"{path}: {samples:,} samples of {features:,} features are over the {MAX_VALUES:,} "
            "values that a table may have. Select features first."
        )
