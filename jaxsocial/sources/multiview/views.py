"""Which columns of which array each view is, and a sample's vectors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import DTypeLike

from jaxsocial.data.records import Schema, is_finite
from jaxsocial.errors import UserError, unknown
from jaxsocial.sources.multiview.arff_file import Column

_RANGES = re.compile(r"\d+(-\d+)?(,\d+(-\d+)?)*")
_MEANS_FROM = 4096  # training samples


@dataclass(frozen=True)
class ViewSlice:
    """The columns of an array that form a view, and the means that replace missing values."""

    array: str
    columns: np.ndarray
    means: np.ndarray


def make_slices(
    specs: Mapping[str, str],
    arrays: Mapping[str, np.ndarray],
    columns: Sequence[Column],
    training: Sequence[int],
) -> dict[str, ViewSlice]:
    """Returns the slice of each view.

    Args:
        specs: The keys `views.NAME`. Their ranges count an ARFF file's attributes.
        arrays: The arrays to train on, each [samples, features].
        columns: An ARFF file's features, of which an attribute may have several.
        training: The rows from which the means are taken.
    """
    slices = {}
    for name, spec in specs.items():
        array, ranges = _parsed(name, spec, arrays)
        x = arrays[array]
        sizes = [len(list(group)) for _, group in groupby(attribute for attribute, _ in columns)]
        attribute = np.repeat(np.arange(len(sizes) or x.shape[1]), sizes or 1)
        chosen = np.full(len(attribute), not ranges)
        for first, last in ranges:
            if not first <= last <= attribute[-1]:
                raise UserError(
                    f"views.{name}={spec}: The features count from 0 to {attribute[-1]}, and a "
                    "range includes its end."
                )
            chosen |= (first <= attribute) & (attribute <= last)
        rows = list(training[:: len(training) // _MEANS_FROM + 1])
        sample = x[rows][:, chosen].astype(np.float64)
        known = np.isfinite(sample)
        means = sample.sum(0, where=known) / np.maximum(known.sum(0), 1)
        slices[name] = ViewSlice(array, np.flatnonzero(chosen), means.astype(np.float32))
    return slices


def _parsed(
    name: str, spec: str, arrays: Mapping[str, np.ndarray]
) -> tuple[str, list[tuple[int, int]]]:
    if spec in arrays:
        return spec, []
    array, _, ranges = spec.replace(" ", "").rpartition(":")
    if not _RANGES.fullmatch(ranges) or array.isdigit():
        raise UserError(
            f"views.{name}={spec}: Give columns (0-63,70), an array ({', '.join(arrays)}), or both "
            "(ARRAY:0-63)."
        )
    if not array and len(arrays) > 1:
        raise UserError(f"views.{name}: Say of which array, as in {next(iter(arrays))}:{ranges}.")
    if array and array not in arrays:
        raise unknown("array", array, arrays, f"views.{name}")
    ends = [[int(end) for end in part.split("-")] for part in ranges.split(",")]
    return array or next(iter(arrays)), [(pair[0], pair[-1]) for pair in ends]


def view_vectors(
    slices: Mapping[str, ViewSlice],
    arrays: Mapping[str, np.ndarray],
    row: int,
    dtype: DTypeLike,
    where: str,
) -> dict[str, np.ndarray]:
    """Returns one sample's views, each [1, width].

    A view without any value is left out. In others, a missing value becomes its column's mean.
    """
    views = {}
    for name, view_slice in slices.items():
        if view_slice.array not in arrays:
            continue
        x = arrays[view_slice.array][row]
        x = (x if len(x) == len(view_slice.columns) else x[view_slice.columns]).astype(
            dtype, copy=False
        )
        if not is_finite(x):
            if (missing := np.isnan(x)).all():
                continue
            if np.isinf(x).any():
                raise UserError(
                    f"{where}: '{name}' holds infinity. Mend it, or mark it as missing."
                )
            x = np.where(missing, view_slice.means, x).astype(dtype)
        views[name] = x[None]
    return views


def slice_tables(slices: Mapping[str, ViewSlice]) -> dict[str, np.ndarray]:
    """Returns the slices as tables of a dataset."""
    tables = {"arrays": np.array([view_slice.array for view_slice in slices.values()])}
    for number, view_slice in enumerate(slices.values()):
        tables |= {f"columns{number}": view_slice.columns, f"means{number}": view_slice.means}
    return tables


def stored_slices(schema: Schema) -> dict[str, ViewSlice]:
    """Returns the slices that `slice_tables` stored."""
    tables = schema.tables
    return {
        name: ViewSlice(str(tables["arrays"][n]), tables[f"columns{n}"], tables[f"means{n}"])
        for n, name in enumerate(schema.views)
    }
