"""Which columns of which array each view is, and a sample's vectors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from jaxsocial.data.records import Schema, is_finite
from jaxsocial.errors import UserError, unknown
from jaxsocial.sources.multiview.arff_file import Column

_RANGES = re.compile(r"\d+(-\d+)?(,\d+(-\d+)?)*")
_MEANS_FROM = 4096  # training samples


@dataclass(frozen=True)
class Cut:
    """A view's place in the source, and what stands in for a value that is missing."""

    array: str
    columns: np.ndarray
    means: np.ndarray


def cuts_of(
    specs: Mapping[str, str],
    arrays: Mapping[str, np.ndarray],
    columns: Sequence[Column],
    training: Sequence[int],
) -> dict[str, Cut]:
    """From `views.NAME=...`. Ranges count an ARFF's attributes, which its `columns` spread out."""
    cuts = {}
    for name, spec in specs.items():
        array, ranges = _parsed(name, spec, arrays)
        x = arrays[array]
        sizes = [len(list(own)) for _, own in groupby(attribute for attribute, _ in columns)]
        attribute = np.repeat(np.arange(len(sizes) or x.shape[1]), sizes or 1)
        chosen = np.full(len(attribute), not ranges)
        for first, last in ranges:
            if not first <= last <= attribute[-1]:
                raise UserError(
                    f"views.{name}={spec}: The features count from 0 to {attribute[-1]}, and a "
                    "range includes its end."
                )
            chosen |= (first <= attribute) & (attribute <= last)
        sample = x[list(training[:: len(training) // _MEANS_FROM + 1])][:, chosen].astype(
            np.float64
        )
        known = np.isfinite(sample)
        means = sample.sum(0, where=known) / np.maximum(known.sum(0), 1)
        cuts[name] = Cut(array, np.flatnonzero(chosen), means.astype(np.float32))
    return cuts


def _parsed(name: str, spec: str, arrays: Mapping[str, Any]) -> tuple[str, list[tuple[int, int]]]:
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
    return array or next(iter(arrays)), [(own[0], own[-1]) for own in ends]


def vectors(
    cuts: Mapping[str, Cut], arrays: Mapping[str, np.ndarray], row: int, dtype: Any, where: str
) -> dict[str, np.ndarray]:
    """A view without any value is missing. In others, a missing value is its column's mean."""
    found = {}
    for name, cut in cuts.items():
        if cut.array not in arrays:
            continue
        x = arrays[cut.array][row]
        x = (x if len(x) == len(cut.columns) else x[cut.columns]).astype(dtype, copy=False)
        if not is_finite(x):
            if (missing := np.isnan(x)).all():
                continue
            if np.isinf(x).any():
                raise UserError(
                    f"{where}: '{name}' holds infinity. Mend it, or mark it as missing."
                )
            x = np.where(missing, cut.means, x).astype(dtype)
        found[name] = x[None]
    return found


def cut_tables(cuts: Mapping[str, Cut]) -> dict[str, np.ndarray]:
    tables = {"arrays": np.array([cut.array for cut in cuts.values()])}
    for number, cut in enumerate(cuts.values()):
        tables |= {f"columns{number}": cut.columns, f"means{number}": cut.means}
    return tables


def stored_cuts(schema: Schema) -> dict[str, Cut]:
    tables = schema.tables
    return {
        name: Cut(str(tables["arrays"][n]), tables[f"columns{n}"], tables[f"means{n}"])
        for n, name in enumerate(schema.views)
    }
