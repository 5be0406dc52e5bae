"""Tables of feature vectors with labels: ARFF as Mulan and MEKA write it, .mat and .npz."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.config.fields import apply
from jaxsocial.data.records import FEATURE_DTYPES, LabelGroup, Schema, View, Views
from jaxsocial.data.store import Entry
from jaxsocial.data.store.codec import check_classes
from jaxsocial.errors import UserError
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.label_words import require_word_model, with_words
from jaxsocial.sources.common.labels import DEFAULT_GROUP
from jaxsocial.sources.common.listing import Contents, Item, SplitOptions, natural
from jaxsocial.sources.multiview.arff_file import read_arff
from jaxsocial.sources.multiview.array_files import read_arrays
from jaxsocial.sources.multiview.files import FEATURES, SUFFIXES, Samples, is_arff, read_samples
from jaxsocial.sources.multiview.matrices import by_split, input_arrays
from jaxsocial.sources.multiview.options import MultiviewOptions
from jaxsocial.sources.multiview.subset import Subset
from jaxsocial.sources.multiview.views import make_slices, slice_tables, stored_slices, view_vectors

INPUT_SUFFIXES = SUFFIXES


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the samples of a file, or of a folder with a file for each split."""
    options = apply(MultiviewOptions(), values)
    require_word_model(options)
    samples = read_samples(source, options)
    subsets, first = samples.subsets, samples.subsets[0]
    has_splits = bool(first.split or first.splits)
    _check_split_keys(source, values, options, has_splits)
    rows = [(subset, row) for subset in subsets for row in range(len(subset.labels))]
    items = [_item(subset, row) for subset, row in rows]
    items = with_splits(items, SplitOptions() if has_splits else options)
    groups = _groups(source, items, options)
    group = _label_group(source, subsets, options.multi_label)

    training = [row for row in range(len(first.labels)) if items[row].split == "train"]
    slices = make_slices(
        samples.views or _whole_arrays(samples), first.arrays, samples.columns, training
    )
    is_half = all(x.dtype == FEATURE_DTYPES["bfloat16"] for x in first.arrays.values())
    dtype = "bfloat16" if is_half else "float32"
    extraction = {
        "format": "multiview",
        "widths": {
            view_slice.array: first.arrays[view_slice.array].shape[1]
            for view_slice in slices.values()
        },
        "samples": options.samples,
    }
    attributes = {"attributes": np.array(samples.columns)} if samples.columns else {}
    views = {name: View(len(view_slice.columns)) for name, view_slice in slices.items()}
    tables = slice_tables(slices) | attributes
    if in_columns := sorted(first.in_columns & first.arrays.keys()):
        tables["in_columns"] = np.array(in_columns)
    schema = Schema({DEFAULT_GROUP: group}, 0, 0, dtype, extraction, views=views, tables=tables)
    numbers = {name: number for number, name in enumerate(group.names)}

    def entries(indices: Sequence[int]) -> Iterator[Entry]:
        for index in indices:
            (subset, row), item = rows[index], items[index]
            record = Views(
                view_vectors(slices, subset.arrays, row, FEATURE_DTYPES[dtype], item.where)
            )
            if (names := subset.labels[row]) is not None:
                classes = sorted(numbers[name] for name in names)
                record.labels[DEFAULT_GROUP] = np.array(classes, np.int32)
            yield Entry(item.name, item.split, groups[index], record)

    return Contents.of(with_words(schema, options), items, entries)


def read_inputs(path: Path, schema: Schema) -> Iterator[tuple[str, Views]]:
    """Yields each sample of a file like the one that the run learned from. It needs no labels."""
    slices, extraction = stored_slices(schema), schema.extraction or {}
    if not is_arff(path):
        widths, in_columns = extraction["widths"], list(schema.tables.get("in_columns", ()))
        if extraction["samples"] == "columns":
            in_columns = list(widths)
        splits = by_split(read_arrays(path), widths)
        subsets = {
            split: input_arrays(path, stored, widths, in_columns)
            for split, stored in splits.items()
        }
    elif "attributes" in schema.tables:
        columns = [(name, value) for name, value in schema.tables["attributes"].tolist()]
        subsets = {"": {FEATURES: read_arff(path).features(columns)}}
    else:
        names = ", ".join(extraction["widths"])
        raise UserError(f"{path}: The run learned from arrays. Give a .mat or .npz with: {names}.")
    dtype = FEATURE_DTYPES[schema.feature_dtype]
    for split, arrays in subsets.items():
        if absent := [
            name for name, view_slice in slices.items() if view_slice.array not in arrays
        ]:
            log.warning(f"{path} lacks these views, which count as missing: {', '.join(absent)}")
        for row in range(len(next(iter(arrays.values())))):
            name = f"{path}#{_name(split, row)}"
            yield name, Views(view_vectors(slices, arrays, row, dtype, name))


def _check_split_keys(
    source: Path, user_keys: Collection[str], options: MultiviewOptions, has_splits: bool
) -> None:
    """Refuses the keys for holding samples out where they would do nothing."""
    fractions = {"test": options.test, "validation": options.validation}
    for key, fraction in fractions.items():
        if has_splits and fraction and key in user_keys:
            raise UserError(f"{key} has no effect: {source} has its own splits. Leave it out.")
    is_random = options.folds or (not has_splits and any(fractions.values()))
    if "split_seed" in user_keys and not is_random:
        raise UserError(
            f"split_seed has no effect: no samples of {source} are chosen at random. Leave it out."
        )


def _name(split: str, row: int) -> str:
    return f"{split}/{row}" if split else str(row)


def _item(subset: Subset, row: int) -> Item:
    name, labels = _name(subset.split, row), {DEFAULT_GROUP: subset.labels[row]}
    split = subset.split or (subset.splits[row] if subset.splits else "")
    return Item(
        name, f"{subset.path}#{name}", labels, split, subset.groups[row] if subset.groups else ""
    )


def _groups(source: Path, items: Sequence[Item], options: MultiviewOptions) -> list[str]:
    if not options.folds:
        return [item.group for item in items]
    if items[0].group:
        raise UserError(f"{source} has groups of its own, which data.fold takes. Leave out folds.")
    order = np.random.default_rng(options.split_seed).permutation(len(items))
    return [str(position % options.folds) for position in order]


def _label_group(source: Path, subsets: Sequence[Subset], multi: bool) -> LabelGroup:
    labels = [names for subset in subsets for names in subset.labels]
    known = [names for names in labels if names is not None]
    if not known:
        raise UserError(f"{source}: No sample has known labels. Check labels=...")
    if unlabelled := len(labels) - len(known):
        log.warning(f"{unlabelled} samples lack the value of a label, and count as unlabelled.")
    listed = dict.fromkeys(name for subset in subsets for name in subset.classes)
    classes = tuple(listed or sorted({name for names in known for name in names}, key=natural))
    check_classes(DEFAULT_GROUP, len(classes))
    return LabelGroup(classes, multi or any(len(names) != 1 for names in known))


def _whole_arrays(samples: Samples) -> dict[str, str]:
    arrays, names = list(samples.subsets[0].arrays), samples.view_names
    fit = len(arrays) == len(names) == len(set(names) - {""})
    return dict(zip(names if fit else arrays, arrays, strict=True))
