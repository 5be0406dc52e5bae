"""A stamp for each entry of a source. It changes with anything that decides the entry's record."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.data.dataset import FORMAT_VERSION
from jaxsocial.data.draft import SUFFIX
from jaxsocial.data.join import Fingerprint
from jaxsocial.settings import flatten
from jaxsocial.sources.listing import Contents


class Stamps(NamedTuple):
    each: list[str]
    # A record does not hold its split, so a finished clip may move to another. None: as written.
    splits: list[str] | None
    whole: str


def stamp(
    format: str, source: Path | None, options: Mapping[str, Any], contents: Contents, out: Path
) -> Stamps:
    """A file counts as changed when its size or its time of modification is."""
    schema, names, origins = contents.schema, contents.names, contents.origins
    state = functools.cache(lambda path: _digest([Path(path), *_states(path, str(out))]))
    # Extraction names local weights by their absolute paths.
    weights = [value for value in flatten(schema.extraction or {}).values() if _is_path(value)]
    # The command line gives text where Python gives numbers.
    typed = {key: str(value) for key, value in options.items()}
    shared: list[object] = [FORMAT_VERSION, format, typed, str(Fingerprint(schema))]
    shared.append([state(path) for path in weights if os.path.isabs(path)])
    if origins is None:
        paths = [value for value in (source, *options.values()) if _is_path(value)]
        whole = _digest([shared, list(names), [state(path) for path in paths]])
        return Stamps([f"{whole}:{place}" for place in range(len(names))], None, whole)
    common, each, splits = _digest(shared), [], []
    for place, name in enumerate(names):
        split, files, facts = origins(place)
        each.append(_digest([common, name, facts, [state(file) for file in files]]))
        splits.append(split)
    return Stamps(each, splits, _digest([each, splits]))


def _is_path(value: object) -> bool:
    if not isinstance(value, str | Path) or not str(value).strip("/"):  # "/" is a separator
        return False
    return os.path.exists(os.path.expanduser(value))


def _states(path: str | Path, out: str, within: tuple[int, ...] = ()) -> Iterator[object]:
    """Of a file, or of all that is under a folder, but for hidden files and the dataset's own."""
    path = os.path.expanduser(path)
    try:
        status = os.stat(path)
        names = sorted(os.listdir(path)) if os.path.isdir(path) else None
    except OSError:  # the reader will say so, if it needs the file
        return
    if names is None:
        yield status.st_size, status.st_mtime_ns
    elif status.st_ino not in within and os.path.realpath(path) != out:  # links may form a loop
        for name in names:
            if not name.startswith(".") and not name.endswith(SUFFIX):
                inner = _states(os.path.join(path, name), out, (*within, status.st_ino))
                yield from ((name, state) for state in inner)


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Path):
        return os.path.abspath(value)
    raise TypeError(f"An origin cannot hold a {type(value).__name__}.")
