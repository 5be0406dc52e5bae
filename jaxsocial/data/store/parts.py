"""The temporary files of a dataset that is being written. They outlive a killed process.

A *part* is an ArrayRecord file with records of one split, and a JSON listing of those records. The
listing is written last, so a part that has one is complete. A record is found by its *stamp*, a
cache key that changes with anything that decides the record. So parts of any age, from any process,
may lie side by side.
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

_RECORDS, _LISTING = ".records", ".json"


class Row(NamedTuple):
    """What the dataset's index needs to know of one written record."""

    stamp: str  # the record's cache key
    name: str
    group: str
    counts: tuple[int, ...]  # see `codec.index_counts`
    classes: list[int]
    # These have defaults, so that parts of an earlier release can be read and discarded.
    seconds: float = 0.0
    content: int = 0  # see `copies.content_digest`


class PartFile(NamedTuple):
    """A finished part, as its listing describes it."""

    name: str
    split: str
    size: int  # bytes
    rows: list[Row]


class Place(NamedTuple):
    """The location of a written record: a part, and a position in it."""

    part: PartFile
    position: int

    @property
    def row(self) -> Row:
        """The record's entry in the part's listing."""
        return self.part.rows[self.position]


class PartFolder:
    """The folder that holds the parts of one dataset. Several processes may share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, PartFile] = {}

    def file(self, name: str) -> Path:
        """Returns the path of a part's records."""
        return self.folder / (name + _RECORDS)

    def look(self) -> dict[str, Place]:
        """Returns where each stamp's record lies now. Of several parts, the longest wins."""
        files = self._files()
        names = sorted(file.removesuffix(_LISTING) for file in files if file.endswith(_LISTING))
        parts = []
        for name in names:
            # Another process may just have merged it, or a power cut may have emptied its listing.
            with suppress(FileNotFoundError, ValueError):
                if name + _RECORDS in files:
                    parts.append(self._known.get(name) or self._read(name))
        return {
            row.stamp: Place(part, position)
            for part in sorted(parts, key=lambda part: len(part.rows))
            for position, row in enumerate(part.rows)
        }

    def add(self, part: PartFile) -> None:
        """Marks a part as complete by writing its listing."""
        write_whole(self.folder / (part.name + _LISTING), json.dumps(part))
        self._known[part.name] = part

    def remove(self, name: str) -> None:
        """Deletes a part, its listing first."""
        (self.folder / (name + _LISTING)).unlink(missing_ok=True)
        self.file(name).unlink(missing_ok=True)

    def remove_unfinished(self, owner: str) -> None:
        """Deletes the parts that `owner` had open when it was killed."""
        files = self._files()
        for name in (file.removesuffix(_RECORDS) for file in files if file.endswith(_RECORDS)):
            if name.startswith(f"{owner}.") and name + _LISTING not in files:
                self.remove(name)

    def _files(self) -> set[str]:
        try:
            return {file.name for file in self.folder.iterdir()}
        except FileNotFoundError:
            return set()

    def _read(self, name: str) -> PartFile:
        _, split, size, rows = json.loads((self.folder / (name + _LISTING)).read_bytes())
        self._known[name] = PartFile(name, split, size, [Row(*row) for row in rows])
        return self._known[name]


class PartWriter:
    """A part that is being written, uncompressed. Failures, such as a full disk, are OSErrors."""

    def __init__(self, parts: PartFolder, owner: str, split: str) -> None:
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
        """Appends an encoded record."""
        try:
            self._writer.write(record)
        except RuntimeError as error:
            raise OSError(error) from error
        self._rows.append(row)
        self.size += len(record)

    def finish(self) -> PartFile:
        """Closes the part, writes its listing and returns it."""
        file = self._parts.file(self._name)
        try:
            self._writer.close()
        except RuntimeError as error:
            self._local.unlink(missing_ok=True)
            raise OSError(error) from error
        if is_bucket(file):
            with self._temporary, self._local.open("rb") as source, file.open("wb") as target:
                shutil.copyfileobj(source, target)
        part = PartFile(self._name, self._split, self.size, self._rows)
        self._parts.add(part)
        return part
