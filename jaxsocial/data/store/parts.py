"""The finished pieces of a dataset that is being written. They outlive a killed process.

A part is an ArrayRecord file with records of one split, and a note that lists them. The note is
written last, so a part with a note is whole. A record is found by its stamp, which changes with
anything that decides the record; so parts of any age, from any process, may lie side by side.
"""

import json
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from array_record.python.array_record_module import ArrayRecordWriter

from jaxsocial.runtime.paths import is_bucket, write_whole

_RECORDS, _NOTE = ".records", ".json"


class Row(NamedTuple):
    """What the index needs of a record."""

    stamp: str
    name: str
    group: str
    counts: tuple[int, ...]
    classes: list[int]
    # With defaults, so that the notes of an earlier release can be listed and then discarded.
    seconds: float = 0.0
    content: int = 0  # see `copies.content_digest`


class Part(NamedTuple):
    name: str
    split: str
    size: int  # bytes
    rows: list[Row]


class Place(NamedTuple):
    part: Part
    position: int

    @property
    def row(self) -> Row:
        return self.part.rows[self.position]


class Parts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, Part] = {}

    def file(self, name: str) -> Path:
        return self.folder / (name + _RECORDS)

    def look(self) -> dict[str, Place]:
        """Where the record of each stamp lies now; in the longest part, if it is in several."""
        files = self._files()
        names = sorted(file.removesuffix(_NOTE) for file in files if file.endswith(_NOTE))
        parts = []
        for name in names:
            # Another process may just have merged it, or a power cut may have emptied its note.
            with suppress(FileNotFoundError, ValueError):
                if name + _RECORDS in files:
                    parts.append(self._known.get(name) or self._read(name))
        return {
            row.stamp: Place(part, position)
            for part in sorted(parts, key=lambda part: len(part.rows))
            for position, row in enumerate(part.rows)
        }

    def add(self, part: Part) -> None:
        write_whole(self.folder / (part.name + _NOTE), json.dumps(part))
        self._known[part.name] = part

    def remove(self, name: str) -> None:
        (self.folder / (name + _NOTE)).unlink(missing_ok=True)
        self.file(name).unlink(missing_ok=True)

    def remove_unfinished(self, owner: str) -> None:
        """Frees the space of what `owner` had open when it was killed."""
        files = self._files()
        for name in (file.removesuffix(_RECORDS) for file in files if file.endswith(_RECORDS)):
            if name.startswith(f"{owner}.") and name + _NOTE not in files:
                self.remove(name)

    def _files(self) -> set[str]:
        try:
            return {file.name for file in self.folder.iterdir()}
        except FileNotFoundError:
            return set()

    def _read(self, name: str) -> Part:
        _, split, size, rows = json.loads((self.folder / (name + _NOTE)).read_bytes())
        self._known[name] = Part(name, split, size, [Row(*row) for row in rows])
        return self._known[name]


class OpenPart:
    """A part being written, uncompressed. Its failures, such as a full disk, are OSErrors."""

    def __init__(self, parts: Parts, owner: str, split: str) -> None:
        self._parts, self._split, self._name = parts, split, f"{owner}.{uuid.uuid4().hex[:12]}"
        self._rows: list[Row] = []
        self.size = 0
        parts.folder.mkdir(parents=True, exist_ok=True)
        self._local = parts.file(self._name)
        if is_bucket(self._local):  # ArrayRecord reads from a bucket, but cannot write to one
            self._temporary = tempfile.TemporaryDirectory(prefix="jaxsocial-part-")
            self._local = Path(self._temporary.name, "part")
        options = "group_size:1,uncompressed,max_parallelism:1"
        self._writer = ArrayRecordWriter(str(self._local), options)

    def write(self, row: Row, record: bytes) -> None:
        try:
            self._writer.write(record)
        except RuntimeError as error:
            raise OSError(error) from error
        self._rows.append(row)
        self.size += len(record)

    def finish(self) -> Part:
        file = self._parts.file(self._name)
        try:
            self._writer.close()
        except RuntimeError as error:
            self._local.unlink(missing_ok=True)
            raise OSError(error) from error
        if is_bucket(file):
            with self._temporary, self._local.open("rb") as source, file.open("wb") as target:
                shutil.copyfileobj(source, target)
        part = Part(self._name, self._split, self.size, self._rows)
        self._parts.add(part)
        return part
