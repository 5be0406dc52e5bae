"""Finds the views, labels and splits among a file's arrays, whichever way they lie."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.data.arrays import FEATURE_DTYPES
from jaxsocial.errors import UserError, unknown
from jaxsocial.progress import log
from jaxsocial.sources.listing import natural
from jaxsocial.sources.multiview.array_files import Stored
from jaxsocial.sources.multiview.options import MultiviewOptions
from jaxsocial.sources.multiview.part import Labels, Part, flagged
from jaxsocial.sources.splits import SPLIT_NAMES
from jaxsocial.sources.table import column_key

_SPLIT = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))
_LABELS = ("label", "labels", "y", "gt", "gnd", "target", "targets", "truth", "truelabel", "class")
# Never a view unless it is asked for: a second copy of the labels would give the answer away.
_NO_VIEW = re.compile(r"label|target|truth|class|^(y|gt|gnd)\d*$|idx|ind(ex|ices)|fold|^present$")


def by_split(stored: Stored) -> dict[str, Stored]:
    """`x_train`, `trainX` and the like under their split as `x`. Without such, all under ""."""
    found = {}
    for key in stored:
        if match := re.fullmatch(rf"(?i)({_SPLIT})([_.-]?)(.+)", key):
            found[key] = SPLIT_NAMES[match[1].lower()], match[2], match[3]
        elif match := re.fullmatch(rf"(?i)(.+?)([_.-]?)({_SPLIT})", key):
            found[key] = SPLIT_NAMES[match[3].lower()], match[2], match[1]
    uses = Counter(stem for _, _, stem in found.values())
    # `values` and `contest` name no split.
    found = {key: own for key, own in found.items() if own[1] or uses[own[2]] > 1}
    splits: dict[str, Stored] = defaultdict(dict)
    for key, (split, _, stem) in found.items():
        splits[split][stem] = stored[key]
    if not any(map(_view_arrays, splits.values())):
        return {"": stored}
    texts = {key: own for key, own in stored.items() if key not in found and _is_text(own)}
    return {s: texts | splits[s] for s in ("train", "validation", "test") if s in splits}


def labelled_part(path: Path, split: str, stored: Stored, options: MultiviewOptions) -> Part:
    key = _label_key(path, stored, options.labels)
    truth = stored[key][0] if isinstance(stored[key], list) else stored[key]  # a copy for each view
    asked = {spec.partition(":")[0] for spec in options.views.values()}
    arrays = _view_arrays({name: own for name, own in stored.items() if name != key}, asked)
    if not arrays:
        raise UserError(f"{path} has no matrix of features beside '{key}'.")
    count = _sample_count(path, key, truth, arrays, options.samples)
    chosen = {k: x for k, x in arrays.items() if k in asked} if asked <= arrays.keys() else {}
    arrays = {
        k: _by_sample(path, k, x, count, options.samples) for k, x in (chosen or arrays).items()
    }
    labels, classes = _labels(path, key, truth, count, _texts(stored, "labelnames", "classnames"))
    splits, groups = (_each(path, stored, name, count) for name in ("split", "group"))
    for name in stored if not splits and not split else ():
        if re.search(r"(?i)train|test", name):
            log.warning(f"{path}: '{name}' is not read as a split. Give a text array 'split'.")
    return Part(path, split, _masked(path, stored, arrays), labels, classes, splits, groups)


def input_arrays(path: Path, stored: Stored, widths: Mapping[str, int], across: bool) -> Stored:
    """Those arrays that have a name in `widths`. `across`: samples are a square one's columns."""
    arrays, given = {}, _view_arrays(stored, set(widths))
    for key in filter(widths.__contains__, given):
        x, width = given[key], widths[key]
        x = x.reshape(1, -1) if x.shape == (width, 1) else x
        if width not in x.shape:
            raise UserError(f"{path}: '{key}' has shape {x.shape}; the run needs {width} features.")
        arrays[key] = x.T if x.shape[1] != width or (across and len(x) == width) else x
    if not arrays:
        raise UserError(f"{path} has none of the arrays that the run reads: {', '.join(widths)}.")
    if len({len(x) for x in arrays.values()}) > 1:
        raise UserError(f"{path}: Its views differ in their number of samples: {_shapes(arrays)}.")
    return _masked(path, stored, arrays)


def view_names(stored: Stored) -> list[str]:
    return _texts(stored, "viewname", "viewnames")


def _view_arrays(stored: Stored, asked: Any = ()) -> Stored:
    """Matrices of numbers, and those in cells, which count from 1. A vector must be `asked` for."""
    arrays = {}
    for key, value in stored.items():
        is_cell = isinstance(value, list)
        named = {f"{key}{n}": x for n, x in enumerate(value, 1)} if is_cell else {key: value}
        for name, x in named.items():
            if not _is_numbers(x) or x.ndim not in (1, 2) or not x.size:
                continue
            is_matrix = is_cell or (x.ndim == 2 and min(x.shape) > 1)
            if name in asked or (is_matrix and not _NO_VIEW.search(column_key(key))):
                arrays[name] = x.reshape(len(x), -1)
    return arrays


def _label_key(path: Path, stored: Stored, given: tuple[str, ...]) -> str:
    if given and given[0] not in stored:
        raise unknown("array", given[0], stored, f"{path}: labels")
    keys = given[:1] or [key for key in stored if column_key(key) in _LABELS]
    if len(keys) != 1:
        raise UserError(
            f"{path}: Say which array holds the labels: labels=NAME, one of {', '.join(stored)}."
        )
    return keys[0]


def _sample_count(path: Path, key: str, truth: np.ndarray, arrays: Stored, samples: str) -> int:
    """The length that the labels share with the most views."""
    axes = {"auto": (0, 1), "rows": (0,), "columns": (1,)}[samples]
    shared = {
        n: sum(any(x.shape[a] == n for a in axes) for x in arrays.values()) for n in truth.shape
    }
    count = max(shared, key=lambda n: (n > 1 and shared[n], n), default=0)
    if truth.ndim > 2 or not shared.get(count):
        raise UserError(
            f"{path}: The labels '{key}' {truth.shape} fit no view: {_shapes(arrays)}. Each needs "
            "a row or a column for each sample."
        )
    return count


def _by_sample(path: Path, key: str, x: np.ndarray, count: int, samples: str) -> np.ndarray:
    if samples == "auto" and x.shape == (count, count):
        raise UserError(f"{path}: '{key}' is square. Add samples=rows or samples=columns.")
    x = x.T if samples == "columns" or (samples == "auto" and len(x) != count) else x
    if len(x) != count:
        raise UserError(
            f"{path}: '{key}' does not have {count} samples, as the labels do. If it is no view, "
            "name those that are: views.NAME=ARRAY."
        )
    return x


def _labels(
    path: Path, key: str, truth: np.ndarray, count: int, names: list[str]
) -> tuple[Labels, tuple[str, ...]]:
    if _is_text(truth) and truth.size == count:
        return [(name,) if name else None for name in _texts({key: truth}, column_key(key))], ()
    values = (truth if len(truth) == count else truth.T).reshape(count, -1)
    found = np.unique(values.astype(np.float32)) if _is_numbers(values) else np.array([0.5])
    found = found[~np.isnan(found)]
    if values.shape[1] == 1 and np.isfinite(found).all() and (found == found.round()).all():
        return [None if np.isnan(n) else (str(int(n)),) for n in values[:, 0].astype(float)], ()
    if not (set(found) <= {0, 1} or set(found) <= {-1, 1}):
        raise UserError(
            f"{path}: '{key}' must hold a class for each sample, or a matrix of 0 and 1 or of -1 "
            "and +1. Write NaN for unknown labels."
        )
    if names and not len(names) == len(set(names)) == values.shape[1]:
        raise UserError(f"{path}: '{key}' has {values.shape[1]} labels. Name each of them once.")
    classes = tuple(names or map(str, range(values.shape[1])))
    return flagged(values.astype(np.float32), classes), classes


def _masked(path: Path, stored: Stored, arrays: Stored) -> Stored:
    """NaN in place of the views that `present`, of `[samples, views]`, says are missing."""
    if "present" not in stored:
        return arrays
    present, shape = np.asarray(stored["present"]), (len(next(iter(arrays.values()))), len(arrays))
    present = present if present.shape == shape else present.T
    if present.shape != shape or not _is_numbers(present):
        raise UserError(f"{path}: 'present' needs a 0 or 1 for each sample and view: {shape}.")
    each = zip(arrays.items(), present.T, strict=True)
    return {key: np.where(has[:, None], x, np.float32("nan")) for (key, x), has in each}


def _each(path: Path, stored: Stored, name: str, count: int) -> list[str] | None:
    values = _texts(stored, name, f"{name}s")
    if values and len(values) != count:
        raise UserError(f"{path}: '{name}' has {len(values)} entries, for {count} samples.")
    return values or None


def _texts(stored: Stored, *keys: str) -> list[str]:
    for key, value in stored.items():
        if column_key(key) in keys and not isinstance(value, list):
            texts = np.char.decode(value, "utf-8", "replace") if value.dtype.kind == "S" else value
            return [str(text).strip() for text in texts.ravel().tolist()]
    return []


def _is_text(value: Any) -> bool:
    return not isinstance(value, list) and value.dtype.kind in "US"


def _is_numbers(x: Any) -> bool:
    is_array = isinstance(x, np.ndarray)
    return is_array and (x.dtype.kind in "biuf" or x.dtype == FEATURE_DTYPES["bfloat16"])


def _shapes(arrays: Stored) -> str:
    return ", ".join(f"'{key}' {arrays[key].shape}" for key in sorted(arrays, key=natural))
