"""Samples as any of the three kinds of file gives them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxsocial.errors import UserError

MAX_VALUES = 2**30  # of a sparse table, once it is dense

Labels = list[tuple[str, ...] | None]  # each sample's classes; None: unknown


@dataclass(frozen=True)
class Subset:
    """The samples of one file, or of those of its arrays that form one split."""

    path: Path
    split: str  # empty: none is given for all
    arrays: dict[str, np.ndarray]  # [samples, features]; NaN where a value is missing
    labels: Labels
    classes: tuple[str, ...] = ()  # empty: those that occur
    splits: list[str] | None = None  # of each sample
    groups: list[str] | None = None
    in_columns: frozenset[str] = frozenset()  # the file's arrays that have a column for a sample
    label_array: str = ""


def labels_from_flags(flags: np.ndarray, classes: tuple[str, ...]) -> Labels:
    """Returns the classes that are 1 in [samples, classes]. A NaN makes a sample's unknown."""
    return [
        None if np.isnan(row).any() else tuple(classes[n] for n in np.flatnonzero(row == 1))
        for row in flags
    ]


def check_size(path: Path, samples: int, features: int) -> None:
    """Refuses a sparse table that would be too large once it is dense."""
    if samples * features > MAX_VALUES:
        raise UserError(
            f"{path}: {samples:,} samples of {features:,} features are over the {MAX_VALUES:,} "
            "values that a table may have. Select features first."
        )
