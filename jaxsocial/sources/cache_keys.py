"""A cache key for each entry of a source, which changes with all that decides its record."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsocial.config.fields import flatten
from jaxsocial.data import copies
from jaxsocial.data.store.finalize import Fingerprint
from jaxsocial.data.store.reader import FORMAT_VERSION
from jaxsocial.data.store.writer import SUFFIX
from jaxsocial.sources.common.listing import Contents, children

SAMPLE_BYTES = 1 << 16


class CacheKeys(NamedTuple):
    """The keys under which `prepare` recognises finished entries, and a finished dataset."""

    entries: list[str]
    # A record does not hold its split, so a finished clip may move to another. None: as written.
    splits: list[str] | None
    dataset: str


def cache_keys(
    format: str, source: Path | None, options: Mapping[str, Any], contents: Contents, out: Path
) -> CacheKeys:
    """Returns the keys of a source's entries, and of the dataset `out` as a whole.

    A file counts as changed when its size or its time of modification has changed.
    """
    schema, names, origins = contents.schema, contents.names, contents.origins
    file_state = functools.cache(lambda path: _digest([Path(path), *_states(path, str(out))]))
    # Extraction names local weights by their absolute paths.
    weights = [value for value in flatten(schema.extraction or {}).values() if _is_path(value)]
    # The command line gives text where Python gives numbers.
    option_texts = {key: str(value) for key, value in options.items()}
    shared_inputs: list[object] = [FORMAT_VERSION, format, option_texts, str(Fingerprint(schema))]
    shared_inputs.append([file_state(path) for path in weights if os.path.isabs(path)])
    if origins is None:
        paths = [value for value in (source, *options.values()) if _is_path(value)]
        dataset_key = _digest([shared_inputs, list(names), [file_state(path) for path in paths]])
        return CacheKeys(
            [f"{dataset_key}:{index}" for index in range(len(names))], None, dataset_key
        )
    shared_key, entry_keys, splits = _digest(shared_inputs), [], []
    for index, name in enumerate(names):
        split, files, facts, _ = origins(index)
        entry_keys.append(_digest([shared_key, name, facts, [file_state(file) for file in files]]))
        splits.append(split)
    return CacheKeys(entry_keys, splits, _digest([entry_keys, splits]))


def footage_digests(contents: Contents) -> list[int | None]:
    """Returns a digest of what each entry is extracted from, or None where it is not."""
    if contents.origins is None:
        return [None] * len(contents.names)
    sample = functools.cache(_sample_digest)
    digests: list[int | None] = []
    for origin in map(contents.origins, range(len(contents.names))):
        if origin.footage is None:
            digests.append(None)
        else:
            samples = list(map(sample, _ends_and_middle(origin.files)))
            digests.append(copies.digest([_digest([samples, origin.footage]).encode()]))
    return digests


def _sample_digest(path: Path) -> str:
    """Returns a digest of a file's size and three parts of it, or of three files of a folder."""
    if path.is_dir():
        return _digest(list(map(_sample_digest, _ends_and_middle(children(path)))))
    size = path.stat().st_size
    hasher = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in sorted({0, size // 2, max(size - SAMPLE_BYTES, 0)}):
            file.seek(start)
            hasher.update(file.read(SAMPLE_BYTES))
    return hasher.hexdigest()


def _ends_and_middle(files: Sequence[Path]) -> list[Path]:
    return [files[0], files[len(files) // 2], files[-1]] if files else []


def _is_path(value: object) -> bool:
    if not isinstance(value, str | Path) or not str(value).strip("/"):  # "/" is a separator
        return False
    return os.path.exists(os.path.expanduser(value))


def _states(path: str | Path, out: str, within: tuple[int, ...] = ()) -> Iterator[object]:
    """Yields the size and time of a file, or of each file under a folder.

    Hidden files and the dataset `out` are left out.
    """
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
    text = json.dumps(value, sort_keys=True, default=_to_json)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _to_json(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Path):
        return os.path.abspath(value)
    raise TypeError(f"An origin cannot hold a {type(value).__name__}.")
