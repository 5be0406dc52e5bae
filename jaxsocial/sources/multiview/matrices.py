"""Finds the views, labels and splits among a file's arrays, with samples in rows or in columns."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxsocial.data.records import FEATURE_DTYPES
from jaxsocial.errors import UserError, unknown
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.listing import natural
from jaxsocial.sources.multiview.array_files import Arrays
from jaxsocial.sources.multiview.options import MultiviewOptions
from jaxsocial.sources.multiview.split_arrays import (
    INDEX_KEYS,
    LABEL_KEYS,
    UNNAMED,
    named_split,
    split_arrays,
    without_split,
)
from jaxsocial.sources.multiview.subset import Labels, Subset, labels_from_flags
from jaxsocial.sources.tables.table import column_key

# Never a view unless it is asked for: a second copy of the labels would give the answer away.
_NO_VIEW = re.compile(r"label|target|truth|class|^(y|gt|gnd)\d*$|idx|ind(ex|ices)|fold|^present$")


def by_split(stored: Arrays, wanted: Collection[str] = ()) -> dict[str, Arrays]:
    """Returns the arrays of each split, or all of them under "" if the file has no splits.

    For prediction, `wanted` names the arrays that the run reads.
    """
    splits = split_arrays(stored, wanted)
    views = {name for arrays in splits.values() for name in _view_arrays(arrays, wanted)}
    return splits if (views & set(wanted) if wanted else views) else {"": stored}


def with_short_names(options: MultiviewOptions, stored: Arrays) -> MultiviewOptions:
    """Lets `labels` and `views` name an array as the file does: `train_target` for `target`."""
    known = {*stored, *_elements(stored)}
    views = {}
    for name, spec in options.views.items():
        array, colon, columns = spec.partition(":")
        views[name] = without_split(array, known) + colon + columns
    labels = tuple(without_split(name, known) for name in options.labels)
    return replace(options, labels=labels, views=views)


def labelled_subset(
    path: Path, split: str, stored: Arrays, options: MultiviewOptions, training: Subset | None
) -> Subset:
    """Reads one split. A square matrix is oriented as it is in `training`."""

    def layout(name: str) -> str:
        if training is None or options.samples != "auto":
            return options.samples
        return "columns" if name in training.in_columns else "rows"

    key = _label_key(path, stored, options, training)
    targets = _label_array(path, stored, key)
    asked = {spec.partition(":")[0] for spec in options.views.values()}
    arrays = _view_arrays({name: value for name, value in stored.items() if name != key}, asked)
    arrays.pop(key, None)
    if not arrays:
        raise UserError(f"{path} has no matrix of features beside '{key}'.")
    if asked and asked <= arrays.keys():
        arrays = {name: x for name, x in arrays.items() if name in asked}
    widths = {name: x.shape[1] for name, x in training.arrays.items()} if training else {}
    count = _sample_count(path, key, targets, arrays, options.samples, widths)
    if targets.shape == (count, count) and count > 1:
        is_transposed = _is_in_columns(path, key, targets, count, layout(key))
    else:
        is_transposed = len(targets) != count
    in_columns = {key} if is_transposed else set()
    for name, x in arrays.items():
        samples = layout(name) if x.shape == (count, count) else options.samples
        if _is_in_columns(path, name, x, count, samples):
            arrays[name] = x.T
            in_columns.add(name)
    names = _texts(stored, "labelnames", "classnames")
    labels, classes = _labels(path, key, targets.T if is_transposed else targets, count, names)
    splits, groups = (_per_sample(path, stored, name, count) for name in ("split", "group"))
    if not splits and not split:
        splits = _indexed_splits(stored, count)
    if not splits and not split:
        for name in filter(re.compile("(?i)train|test").search, stored):
            log.warning(f"{path}: '{name}' is not read as a split. Give a text array 'split'.")
    arrays = _masked(path, stored, arrays)
    return Subset(path, split, arrays, labels, classes, splits, groups, frozenset(in_columns), key)


def _indexed_splits(stored: Arrays, count: int) -> list[str] | None:
    """Reads vectors like `train_idx` and `test_mask`, if they give each sample one split."""
    members = {}
    for key, value in stored.items():
        split, stem = named_split(key) or ("", "")
        is_index = column_key(stem) in {UNNAMED, *INDEX_KEYS}
        if is_index and _is_numbers(value) and value.squeeze().ndim < 2:
            is_mask = value.size == count and np.isin(value, (0, 1)).all()
            members[split] = np.flatnonzero(value) if is_mask else value.ravel()
    if len(members) < 2:
        return None
    indices = np.concatenate(list(members.values()))
    if not any(np.array_equal(np.sort(indices), np.arange(count) + first) for first in (0, 1)):
        return None
    splits = np.repeat(list(members), [len(rows) for rows in members.values()])
    return splits[np.argsort(indices)].tolist()


def input_arrays(
    path: Path, stored: Arrays, widths: Mapping[str, int], in_columns: Collection[str]
) -> Arrays:
    """Returns the arrays that `widths` names. A square one is oriented as it was in training."""
    arrays, available = {}, _view_arrays(stored, set(widths))
    for key in filter(widths.__contains__, available):
        x, width = available[key], widths[key]
        x = x.reshape(1, -1) if x.shape == (width, 1) else x
        if width not in x.shape:
            raise UserError(f"{path}: '{key}' has shape {x.shape}; the run needs {width} features.")
        arrays[key] = x.T if x.shape[1] != width or (key in in_columns and len(x) == width) else x
    if not arrays:
        raise UserError(f"{path} has none of the arrays that the run reads: {', '.join(widths)}.")
    if len({len(x) for x in arrays.values()}) > 1:
        raise UserError(f"{path}: Its views differ in their number of samples: {_shapes(arrays)}.")
    return _masked(path, stored, arrays)


def view_names(stored: Arrays) -> list[str]:
    """Returns the names that the file gives its views, if any."""
    return _texts(stored, "viewname", "viewnames")


def _elements(stored: Arrays) -> Arrays:
    """Returns the arrays, with each cell array `X` replaced by `X1`, `X2` and so on."""
    arrays: Arrays = {}
    for key, value in stored.items():
        if isinstance(value, list):
            arrays |= {f"{key}{number}": x for number, x in enumerate(value, 1)}
        else:
            arrays[key] = value
    return arrays


def _view_arrays(stored: Arrays, asked: Collection[str] = ()) -> Arrays:
    """Returns the matrices of numbers. A vector must be in a cell array, or `asked` for."""
    arrays = {}
    for key, value in stored.items():
        for name, x in _elements({key: value}).items():
            if not _is_numbers(x) or x.ndim not in (1, 2) or not x.size:
                continue
            is_matrix = name != key or (x.ndim == 2 and min(x.shape) > 1)
            if name in asked or (is_matrix and not _NO_VIEW.search(column_key(key))):
                arrays[name] = x.reshape(len(x), -1)
    return arrays


def _label_key(
    path: Path, stored: Arrays, options: MultiviewOptions, training: Subset | None
) -> str:
    known = [*stored, *(name for name in _elements(stored) if name not in stored)]
    if len(options.labels) > 1:
        raise UserError(f"{path}: labels takes the name of one array, and got several.")
    if options.labels and options.labels[0] in known:
        return options.labels[0]
    if training and training.label_array in known:
        return training.label_array
    named = [key for key in stored if column_key(key) in LABEL_KEYS]
    if len(named) == 1 and not options.labels:
        return named[0]
    usable = [key for key in known if _can_be_labels(path, stored, key, options)]
    if not usable:
        raise UserError(
            f"{path}: None of its arrays ({', '.join(known)}) can be the labels of the others. Add "
            "an array 'labels' with a class, or a row of 0 and 1, for each sample."
        )
    if options.labels:
        raise unknown("array", options.labels[0], usable, f"{path}: labels")
    if len(usable) == 1 and re.fullmatch(rf"{UNNAMED}\d+", usable[0]):
        log.info(f"{path}: Taking the labels from '{usable[0]}', as no other array could be them.")
        return usable[0]
    choices = " or ".join(f"labels={key}" for key in usable)
    raise UserError(f"{path}: Say which array holds the labels: {choices}.")


def _can_be_labels(path: Path, stored: Arrays, key: str, options: MultiviewOptions) -> bool:
    views = {name: x for name, x in _view_arrays(stored).items() if name != key}
    with suppress(UserError):
        targets = _label_array(path, stored, key)
        count = _sample_count(path, key, targets, views, options.samples, {})
        _labels(path, key, targets if len(targets) == count else targets.T, count, [])
        return count > 1
    return False


def _label_array(path: Path, stored: Arrays, key: str) -> np.ndarray:
    """Returns the array of labels. A cell array may hold a copy of it for each view."""
    value = stored[key] if key in stored else _elements(stored)[key]
    if not isinstance(value, list):
        return value
    if all(isinstance(x, np.ndarray) for x in value):
        if all(x.size == 1 for x in value):
            return np.concatenate([x.ravel() for x in value])
        if all(np.array_equal(x, value[0], equal_nan=_is_numbers(x)) for x in value):
            return value[0]
    raise UserError(
        f"{path}: '{key}' is a cell array of different arrays. Name the one that holds the labels, "
        f"counting from labels={key}1."
    )


def _sample_count(
    path: Path,
    key: str,
    targets: np.ndarray,
    arrays: Arrays,
    samples: str,
    widths: Mapping[str, int],
) -> int:
    """Returns the length that the labels share with the most views.

    `widths` are the views' widths in training, which settle it for the other splits.
    """
    for name, x in arrays.items():
        if widths.get(name) in x.shape and (count := x.size // widths[name]) in targets.shape:
            return count
    axes = {"auto": (0, 1), "rows": (0,), "columns": (1,)}[samples]
    shared = {
        n: sum(any(x.shape[a] == n for a in axes) for x in arrays.values()) for n in targets.shape
    }
    count = max(shared, key=lambda n: (n > 1 and shared[n], n), default=0)
    if targets.ndim > 2 or not shared.get(count):
        raise UserError(
            f"{path}: The labels '{key}' {targets.shape} fit no view: {_shapes(arrays)}. Each "
            "needs a row or a column for each sample."
        )
    return count


def _is_in_columns(path: Path, key: str, x: np.ndarray, count: int, samples: str) -> bool:
    if samples == "auto" and x.shape == (count, count):
        raise UserError(f"{path}: '{key}' is square. Add samples=rows or samples=columns.")
    in_columns = samples == "columns" or (samples == "auto" and len(x) != count)
    if x.shape[1 if in_columns else 0] != count:
        raise UserError(
            f"{path}: '{key}' does not have {count} samples, as the labels do. If it is no view, "
            "name those that are: views.NAME=ARRAY."
        )
    return in_columns


def _labels(
    path: Path, key: str, targets: np.ndarray, count: int, names: list[str]
) -> tuple[Labels, tuple[str, ...]]:
    if _is_text(targets) and targets.size == count:
        return [(name,) if name else None for name in _texts({key: targets}, column_key(key))], ()
    values = targets.reshape(count, -1)
    distinct = np.unique(values.astype(np.float32)) if _is_numbers(values) else np.array([0.5])
    distinct = distinct[~np.isnan(distinct)]
    if (
        values.shape[1] == 1
        and np.isfinite(distinct).all()
        and (distinct == distinct.round()).all()
    ):
        return [None if np.isnan(n) else (str(int(n)),) for n in values[:, 0].astype(float)], ()
    if not (set(distinct) <= {0, 1} or set(distinct) <= {-1, 1}):
        raise UserError(
            f"{path}: '{key}' must hold a class for each sample, or a matrix of 0 and 1 or of -1 "
            "and +1. Write NaN for unknown labels."
        )
    if names and not len(names) == len(set(names)) == values.shape[1]:
        raise UserError(f"{path}: '{key}' has {values.shape[1]} labels. Name each of them once.")
    classes = tuple(names or map(str, range(values.shape[1])))
    return labels_from_flags(values.astype(np.float32), classes), classes


def _masked(path: Path, stored: Arrays, arrays: Arrays) -> Arrays:
    """Puts NaN in the views that the array `present`, of [samples, views], marks as missing."""
    if "present" not in stored:
        return arrays
    present, shape = np.asarray(stored["present"]), (len(next(iter(arrays.values()))), len(arrays))
    present = present if present.shape == shape else present.T
    if present.shape != shape or not _is_numbers(present):
        raise UserError(f"{path}: 'present' needs a 0 or 1 for each sample and view: {shape}.")
    pairs = zip(arrays.items(), present.T, strict=True)
    return {key: np.where(has[:, None], x, np.float32("nan")) for (key, x), has in pairs}


def _per_sample(path: Path, stored: Arrays, name: str, count: int) -> list[str] | None:
    values = _texts(stored, name, f"{name}s")
    if values and len(values) != count:
        raise UserError(f"{path}: '{name}' has {len(values)} entries, for {count} samples.")
    return values or None


def _texts(stored: Arrays, *keys: str) -> list[str]:
    for key, value in stored.items():
        if column_key(key) in keys and not isinstance(value, list):
            texts = np.char.decode(value, "utf-8", "replace") if value.dtype.kind == "S" else value
            return [str(text).strip() for text in texts.ravel().tolist()]
    return []


def _is_text(value: np.ndarray) -> bool:
    return value.dtype.kind in "US"


def _is_numbers(x: object) -> bool:
    if not isinstance(x, np.ndarray):
        return False
    return x.dtype.kind in "biuf" or x.dtype == FEATURE_DTYPES["bfloat16"]


def _shapes(arrays: Arrays) -> str:
    return ", ".join(f"'{key}' {arrays[key].shape}" for key in sorted(arrays, key=natural))
