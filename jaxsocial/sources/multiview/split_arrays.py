"""Sorts a file's arrays into splits by their names, such as `train_data`, `Xtest` or `Ytr`."""

import re
from collections import defaultdict
from collections.abc import Collection

from jaxsocial.sources.common.assign_splits import SPLIT_NAMES
from jaxsocial.sources.multiview.array_files import Arrays
from jaxsocial.sources.tables.table import column_key

LABEL_KEYS = {
    "label",
    "labels",
    "y",
    "gt",
    "gnd",
    "target",
    "targets",
    "truth",
    "truelabel",
    "class",
}
UNNAMED = "data"  # stands for an array that is named after its split alone
INDEX_KEYS = {"idx", "ind", "inds", "index", "indices", "id", "ids", "mask"}  # of `train_idx`
_ABBREVIATIONS = {"trn": "train", "tr": "train", "tst": "test", "te": "test", "ts": "test"}
_ABBREVIATIONS |= {"t": "test"}  # as in X, Y, Xt, Yt


def split_arrays(stored: Arrays, wanted: Collection[str] = ()) -> dict[str, Arrays]:
    """Returns each split's arrays, with the split taken out of their names.

    The result is empty if no name has a split. `wanted` are names that a run is known to read.
    """
    parsed = _with_full_names(stored, wanted) or _with_abbreviations(stored, wanted)
    splits: dict[str, Arrays] = defaultdict(dict)
    for key, (split, stem) in parsed.items():
        splits[split] |= _named(stem, stored[key])
    rest = {key: value for key, value in stored.items() if key not in parsed}
    if "train" not in splits and any(stem in rest for _, stem in parsed.values()):
        splits["train"] = rest  # X and Y, beside X_test and Y_test
    if len(splits) == 1:
        return {split: rest | arrays for split, arrays in splits.items()}
    texts = {k: v for k, v in rest.items() if not isinstance(v, list) and v.dtype.kind in "US"}
    return {s: texts | splits[s] for s in ("train", "validation", "test") if s in splits}


def without_split(name: str, known: Collection[str]) -> str:
    """Returns the one of `known` that a user means by a name from the file, or else the name."""
    for words in (SPLIT_NAMES, _ABBREVIATIONS):
        if name not in known and (parsed := _parse(name, words)) and parsed[1] in known:
            return parsed[1]
    return name


def named_split(name: str) -> tuple[str, str] | None:
    """Returns the split that a name spells out, and the rest of the name."""
    return _parse(name, SPLIT_NAMES)


def _parse(name: str, words: dict[str, str]) -> tuple[str, str] | None:
    word = f"(?P<word>{'|'.join(sorted(words, key=len, reverse=True))})"
    patterns = (
        rf"(?P<head>.+?)[_.-]?{word}(?P<tail>\d*)",
        rf"(?P<head>){word}[_.-]?(?P<tail>.*)",
        rf"(?P<head>.+?)[_.-]?{word}(?P<tail>[_.-].+)",
    )
    matches = [m for pattern in patterns if (m := re.fullmatch(pattern, name, re.IGNORECASE))]
    if not matches:
        return None
    # The longest word wins: `test_eval` is a test array, although it ends in "val".
    match = max(matches, key=lambda match: len(match["word"]))
    stem = match["head"] + match["tail"]
    return words[match["word"].lower()], stem if stem.strip("0123456789") else UNNAMED + stem


def _with_full_names(stored: Arrays, wanted: Collection[str]) -> dict[str, tuple[str, str]]:
    """Leaves out names like `values` and `contest`, which hold a split's name by chance."""
    parsed = {key: parts for key in stored if (parts := named_split(key))}
    parsed = {key: parts for key, parts in parsed.items() if column_key(parts[1]) not in INDEX_KEYS}
    stems = [stem for _, stem in parsed.values()]
    return {
        key: (split, stem)
        for key, (split, stem) in parsed.items()
        if stems.count(stem) > 1
        or column_key(stem) in {"x", UNNAMED, *LABEL_KEYS}
        or any(name.startswith(stem) for name in wanted)
        or SPLIT_NAMES.keys() & re.split(r"[_.-]", key.lower())
    }


def _with_abbreviations(stored: Arrays, wanted: Collection[str]) -> dict[str, tuple[str, str]]:
    """Trusts an abbreviation only where the same array exists for another split."""
    parsed = {key: parts for key in stored if (parts := _parse(key, _ABBREVIATIONS))}
    stems = [stem for _, stem in parsed.values()] + list(stored)
    parsed = {k: v for k, v in parsed.items() if stems.count(v[1]) > 1 or v[1] in wanted}
    is_meant = any(column_key(stem) in LABEL_KEYS or stem in wanted for _, stem in parsed.values())
    return parsed if is_meant else {}


def _named(stem: str, value: object) -> Arrays:
    """Names an array. A cell array that is a whole split is taken apart, as it holds labels."""
    if stem != UNNAMED or not isinstance(value, list):
        return {stem: value}
    flat = [x for cell in value for x in (cell if isinstance(cell, list) else [cell])]
    return {f"{stem}{number}": x for number, x in enumerate(flat, 1)}
