"""The user's own boxes and features: an .npz file of clips, or a folder of such files."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxsocial.config.fields import apply
from jaxsocial.data.records import LabelGroup, Scene
from jaxsocial.data.store import Entry, codec
from jaxsocial.errors import UserError
from jaxsocial.sources.common.assign_splits import with_splits
from jaxsocial.sources.common.labels import DEFAULT_GROUP, entries, label_groups
from jaxsocial.sources.common.listing import Contents, Item, ListingOptions, Origin, children
from jaxsocial.sources.features.padded import LABELS, PaddedClips, as_text

LabelGroups = dict[str, LabelGroup]


@dataclass(frozen=True)
class FeatureOptions(ListingOptions):
    """The keys of `prepare features`."""

    dtype: Literal["float32", "bfloat16"] = "float32"  # of the stored features


def read(source: Path, values: Mapping[str, Any]) -> Contents:
    """Returns the clips of an .npz file, or of a folder of them."""
    options = apply(FeatureOptions(), values)
    files = _open(source)
    stored: LabelGroups = {}
    items = with_splits([i for file in files for i in _items(file, options, stored)], options)
    schema = replace(files[0].schema(options.dtype), labels=label_groups(items, options, stored))

    locations = [(file, row) for file in files for row in range(len(file))]

    def scenes(indices: Sequence[int]) -> Iterator[Scene]:
        for file, in_file in itertools.groupby(
            (locations[index] for index in indices), itemgetter(0)
        ):
            yield from file.scenes(options.dtype, {row for _, row in in_file})

    def labelled_entries(indices: Sequence[int]) -> Iterator[Entry]:
        return entries([items[index] for index in indices], schema.labels, scenes(indices))

    def origin(index: int) -> Origin:
        (file, row), item = locations[index], items[index]
        return Origin(item.split, [file.path], (row, item.group, item.labels))

    return Contents.of(schema, items, labelled_entries, origin)


def read_scenes(path: str | Path) -> list[tuple[str, Scene]]:
    """Returns each clip's name and checked scene, with float32 features and no labels."""
    named = []
    for file in _open(Path(path)):
        for name, scene in zip(file.names(), file.scenes("float32"), strict=True):
            codec.check(name, scene, file.schema("float32"))
            named.append((name, scene))
    return named


def _open(source: Path) -> list[PaddedClips]:
    paths = [source]
    if source.is_dir():
        paths = [path for path in children(source) if path.suffix.lower() == ".npz"]
    if not paths:
        raise UserError(f"{source} holds no .npz file.")
    first, *others = files = [PaddedClips(path) for path in paths]
    for file in others:
        if _inputs(file) != _inputs(first):
            raise UserError(f"{file.path} has {_inputs(file)}, but {first.path} {_inputs(first)}.")
    return files


def _inputs(file: PaddedClips) -> str:
    return " and ".join(f"'{key}' {file.npz.shapes[key][-1]} wide" for key in file.inputs)


def _items(file: PaddedClips, options: FeatureOptions, stored: LabelGroups) -> list[Item]:
    """Lists a file's clips, and adds its label groups to `stored`, with which they must agree."""
    columns = {}
    for key in file.npz.shapes:
        if (match := LABELS.fullmatch(key)) and match[1] == "labels":
            group, classes_key = match[2] or DEFAULT_GROUP, "classes" + key.removeprefix("labels")
            listed = options.classes.get(group, ())
            if classes_key in file.npz.shapes:
                listed = tuple(as_text(file.npz.read(classes_key)))
            columns[group], listed = _labels(file, key, listed)
            earlier = stored.get(group, LabelGroup(listed, multi=False))
            if earlier.names != listed:
                raise UserError(f"{file.path}: The classes of '{key}' differ from earlier files'.")
            # An empty row says that no class applies, which takes a multi-label group.
            stored[group] = LabelGroup(listed, earlier.multi or () in columns[group])
    if not columns:
        raise UserError(
            f"{file.path}: Expected an array 'labels', or 'labels_GROUP' for each group."
        )
    items = []
    rows = zip(file.names(), file.texts("split"), file.texts("group"), strict=True)
    for i, (name, split, group) in enumerate(rows):
        where = f"{file.path}, clip {i}" if file.many else str(file.path)
        items.append(Item(name, where, {g: names[i] for g, names in columns.items()}, split, group))
    return items


def _labels(
    file: PaddedClips, key: str, classes: tuple[str, ...]
) -> tuple[list[tuple[str, ...] | None], tuple[str, ...]]:
    """Returns each clip's class names, and the classes where they are known.

    The array `key` may hold names, class ids or multi-hot rows.
    """
    values = file.npz.read(key)
    shape, where = values.shape, f"{file.path}: '{key}'"
    values = values if file.many else values[None]
    if values.ndim not in (1, 2) or len(values) != len(file):
        expected = f"({len(file)},) or ({len(file)}, classes)" if file.many else "() or (classes,)"
        raise UserError(f"{where} has shape {shape}, expected {expected}.")
    values = values[:, None] if values.ndim == 1 else values
    if values.dtype.kind in "US" or not values.size:
        return [tuple(filter(None, as_text(row))) for row in values], classes
    if values.dtype.kind not in "biuf":
        raise UserError(f"{where} must hold names, class ids or 0 and 1, not {values.dtype}.")
    if (width := values.shape[1]) > 1:
        codec.check_classes(key, width)
        if not np.isin(values, (0, 1)).all():
            raise UserError(f"{where} has a column a class, so it must hold only 0 and 1.")
        classes = classes or tuple(map(str, range(width)))
        if len(classes) != width:
            raise UserError(f"{where} has {width} columns for {len(classes)} classes.")
        return [tuple(classes[c] for c in np.flatnonzero(row)) for row in values], classes
    ids = values[:, 0].astype(np.float64)
    count = len(classes) or 2**53
    if len(invalid := np.flatnonzero(~((ids >= 0) & (ids < count) & (ids == np.floor(ids))))):
        valid = f"from 0 to {count - 1}" if classes else "of 0 or more"
        raise UserError(
            f"{where} is {ids[invalid[0]]:g} for clip {invalid[0]}. Use class ids {valid}."
        )
    return [(classes[int(i)] if classes else str(int(i)),) for i in ids], classes
