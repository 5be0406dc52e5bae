"""Which files a source stands for, and their samples."""

import re
from pathlib import Path
from typing import NamedTuple

from jaxsocial.errors import UserError
from jaxsocial.runtime.progress import log
from jaxsocial.sources.common.assign_splits import SPLIT_NAMES
from jaxsocial.sources.common.listing import children
from jaxsocial.sources.multiview.arff_file import Column, read_arff
from jaxsocial.sources.multiview.array_files import read_arrays
from jaxsocial.sources.multiview.matrices import (
    by_split,
    labelled_subset,
    view_names,
    with_short_names,
)
from jaxsocial.sources.multiview.options import MultiviewOptions
from jaxsocial.sources.multiview.subset import Subset

SUFFIXES = frozenset({".arff", ".mat", ".npz"})
FEATURES = "features"  # the one array of an ARFF file


class Samples(NamedTuple):
    """All samples of a source."""

    subsets: list[Subset]  # the first is the one to train on
    columns: list[Column]  # of ARFF files
    view_names: list[str]  # that the file gives its arrays
    views: dict[str, str]  # the key `views`, with the arrays named as in `subsets`


def read_samples(source: Path, options: MultiviewOptions) -> Samples:
    """Reads every file of a source, and checks that its splits agree in views and labels."""
    files = _files(source, options.test_file)
    kinds = {is_arff(path) for path in files.values()}
    if kinds == {True}:
        return _arff_samples(files, options)
    if kinds != {False}:
        raise UserError(f"{source}: Give all splits as ARFF, or none.")
    subsets: list[Subset] = []
    names: list[str] = []
    for file_split, path in files.items():
        stored = read_arrays(path)
        splits = by_split(stored)
        if not subsets:
            names = view_names(stored)
            options = with_short_names(options, next(iter(splits.values())))
        for split, arrays in splits.items():
            # As with a lone NAME-train file, one split by itself is all the data there is.
            split = split if len(splits) > 1 else file_split
            subsets.append(
                labelled_subset(path, split, arrays, options, subsets[0] if subsets else None)
            )
    shapes = [{key: x.shape[1] for key, x in subset.arrays.items()} for subset in subsets]
    for subset, widths in zip(subsets, shapes, strict=True):
        if not widths.items() <= shapes[0].items():
            raise UserError(
                f"{subset.path}: The {subset.split} split has the views {widths}, not {shapes[0]}."
            )
        if set(subset.classes) != set(subsets[0].classes):
            raise UserError(
                f"{subset.path}: The {subset.split} split has other labels than training."
            )
    if len({subset.split for subset in subsets}) < len(subsets):
        raise UserError(f"{source}: Two files hold the same split. Give one of them.")
    return Samples(subsets, [], names, options.views)


def is_arff(path: Path) -> bool:
    """Tells an ARFF file from a .mat or .npz file, and refuses any other path."""
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path}: Give an .arff, .mat or .npz file.")
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    return path.suffix.lower() == ".arff"


def _arff_samples(files: dict[str, Path], options: MultiviewOptions) -> Samples:
    if options.samples != "auto":
        raise UserError(
            "samples has no effect on ARFF, which has a sample in each row. Leave it out."
        )
    tables = {split: read_arff(path) for split, path in files.items()}
    first = next(iter(tables.values()))
    labels = first.label_names(options.labels)
    columns = first.columns(labels)
    subsets = [
        Subset(table.path, split, {FEATURES: table.features(columns)}, *table.labels(labels))
        for split, table in tables.items()
    ]
    return Samples(subsets, columns, [], options.views)


def _files(source: Path, test_file: str | None) -> dict[str, Path]:
    """Returns the files by split, training first. A folder's splits win over a file of all."""
    if source.is_dir():
        files = [path for path in children(source) if path.suffix.lower() in SUFFIXES]
        named = [path for path in files if _split_of(path)]
        by_name = {_split_of(path): path for path in named}
        if "train" in by_name and len(by_name) == len(named) > 1 and not test_file:
            return {"train": by_name.pop("train"), **by_name}
        if len(files) != 1:
            listed = ", ".join(path.name for path in files[:10]) or "no .arff, .mat or .npz file"
            raise UserError(
                f"{source} holds {listed}. Name one file, or a folder with one NAME-train and one "
                "NAME-test file."
            )
        source = files[0]
    if test_file:
        return {"train": source, "test": Path(test_file).expanduser()}
    if _split_of(source) == "train":
        log.info(f"Reading {source.name} alone. For its official test split, name its folder.")
    return {"": source}


def _split_of(path: Path) -> str:
    words = re.findall(r"[a-z]+", path.stem.lower())
    return next((SPLIT_NAMES[word] for word in reversed(words) if word in SPLIT_NAMES), "")
