"""What the paths given to `predict` stand for."""

import os
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from jaxsocial.errors import UserError
from jaxsocial.sources.listing import children

RENDERED = ".explained"  # marks what `--render` makes, which a folder never gives as input


class Failure(NamedTuple):
    input: str
    error: str

    @classmethod
    def of(cls, path: object, error: Exception) -> "Failure":
        """With a message that names the file."""
        message = str(error)
        return cls(str(path), message if Path(str(path)).name in message else f"{path}: {message}")


def expand(path: Path, files: Set[str], frames: Set[str]) -> list[Path | Failure]:
    """A file itself, or those with the suffixes `files` in and below a folder.

    A folder that has none of them, but has `frames`, is itself one clip.
    """
    if not os.path.exists(path):  # which, unlike pathlib, never raises
        return [Failure.of(path, UserError(f"{path} does not exist."))]
    if not path.is_dir():
        return [path]
    kinds = ", ".join(sorted(files | frames))
    nothing = Failure.of(path, UserError(f"{path} holds no file that this run reads: {kinds}."))
    return list(_walk(path, files, frames, set())) or [nothing]


def _walk(
    folder: Path, files: Set[str], frames: Set[str], visited: set[Path]
) -> Iterator[Path | Failure]:
    if folder.resolve() in visited:  # by way of a link
        return
    visited.add(folder.resolve())
    try:
        entries = [own for own in children(folder) if RENDERED not in own.suffixes[-2:]]
    except OSError as error:
        yield Failure.of(folder, error)
        return
    suffixes = {own.suffix.lower() for own in entries}
    if suffixes & frames and not suffixes & files:
        yield folder
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry, files, frames, visited)
        elif entry.suffix.lower() in files:
            yield entry
