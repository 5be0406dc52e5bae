"""Writes the files of `predict` whole, and recognises those that the user has not edited since.

A CSV file or a picture has no room for a checksum, so each file has a hidden one beside it.
"""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def may_replace(path: Path) -> bool:
    """Returns whether `path` is absent, or exactly as `publish` left it."""
    if not path.is_file():
        return not os.path.lexists(path)
    return _digest(path) in _recorded(path.resolve())


def free_name(path: Path) -> Path:
    """Returns `path`, or else the first of `NAME-2.EXT`, `NAME-3.EXT`, ... that may be replaced."""
    stem, dot, suffixes = path.name.partition(".")
    numbered = (path.with_name(f"{stem}-{n}{dot}{suffixes}") for n in itertools.count(2))
    return next(filter(may_replace, itertools.chain([path], numbered)))


def partial_name(path: Path) -> Path:
    """Returns a hidden name under which this process can write the next content of `path`."""
    path = path.resolve()
    return path.with_name(f".jaxsocial-{os.getpid()}-{path.name[:40]}.partial")


def publish(partial: Path, path: Path) -> None:
    """Moves a finished file to `path` in one step. A link stays, and its target is replaced."""
    path = path.resolve()
    # The old digest stays on record, in case the process is killed before the file is moved.
    digests = [_digest(partial)]
    if path.is_file():
        shutil.copymode(path, partial)
        digests += {_digest(path)} & set(_recorded(path))
    record = partial.with_suffix(".sha256")
    try:
        record.write_text("".join(f"{digest}\n" for digest in digests))
        record.replace(_record(path))
    finally:
        record.unlink(missing_ok=True)
    partial.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` unless the block fails."""
    partial = partial_name(path)
    try:
        yield partial
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _record(path: Path) -> Path:
    return path.with_name(f".{path.name}.jaxsocial")


def _recorded(path: Path) -> list[str]:
    record = _record(path)
    return record.read_text(errors="replace").split() if record.is_file() else []


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
