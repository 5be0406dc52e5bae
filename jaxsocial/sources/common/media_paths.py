"""Turns the paths in a table into files."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePath

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from jaxsocial.sources.tables.table import TextTable

_WEB_ADDRESS = re.compile(r"(https?|ftp|s3|gs)://", re.IGNORECASE)
_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES


def is_video(name: str | PurePath) -> bool:
    """Tells whether a name has the suffix of a video."""
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def is_image(name: str | PurePath) -> bool:
    """Tells whether a name has the suffix of an image."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def read_paths(table: TextTable, column: int) -> list[str]:
    """Returns a column of paths that must all be filled in, with forward slashes."""
    names = [name.replace("\\", "/") for name in table.texts(column)]
    if "" in names:
        raise UserError(
            f"{table.where(names.index(''))}: The path is empty. Fill it in or remove the row."
        )
    return names


def refuse_web_addresses(table: TextTable, column: int, other_hint: str = "") -> None:
    """Refuses a column of paths that holds a URL. `other_hint` ends the message."""
    for row, cell in enumerate(table.texts(column)):
        if _WEB_ADDRESS.match(cell):
            raise UserError(
                f"{table.where(row)}: '{table.header[column]}' holds web addresses, which are "
                f"never fetched. Download the files and give their paths{other_hint}."
            )


class MediaFolder:
    """The folder at which a table's relative paths start."""

    def __init__(self, table: Path, root: str | None) -> None:
        self.root = Path(root).expanduser() if root else table.parent
        self._by_stem: dict[Path, dict[str, list[Path]]] = {}

    def resolve(self, name: str) -> Path:
        """Returns the file of this name. Many datasets list names without their suffix."""
        path = self.root / os.path.expanduser(name)
        if not name.isascii() and not os.path.exists(path):
            # macOS stores an accent apart from its letter, and other systems do not.
            forms = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
            paths = (self.root / os.path.expanduser(form) for form in forms)
            path = next(filter(os.path.exists, paths), path)
        if path.suffix.lower() in _MEDIA_SUFFIXES or os.path.exists(path):
            return path
        files = self._files_in(path.parent).get(path.name, [path])
        files = [file for file in files if is_video(file)] or files  # not its thumbnail
        if len(files) > 1:
            raise UserError(f"'{name}' may be {files[0]} or {files[1]}. List it with its suffix.")
        return files[0]

    def _files_in(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._by_stem:
            files = self._by_stem[folder] = defaultdict(list)
            for file in sorted(folder.iterdir()) if os.path.isdir(folder) else ():
                if file.suffix.lower() in _MEDIA_SUFFIXES:
                    files[file.stem].append(file)
        return self._by_stem[folder]
