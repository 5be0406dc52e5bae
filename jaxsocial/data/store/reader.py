"""Reads a dataset: a tfds directory of ArrayRecord files, with a manifest and an index."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from jaxsocial.data.copies import Digests, content_digest
from jaxsocial.data.records import SPLITS, Index, Schema
from jaxsocial.data.store import codec
from jaxsocial.errors import UserError, refuse_newer_format
from jaxsocial.runtime.paths import is_bucket, resolved, to_path, write_whole
from jaxsocial.runtime.progress import progress

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FORMAT_VERSION = 3
MANIFEST = "jaxsocial_dataset.json"
INDEX, LABELS, TABLES = "index.npz", "labels.npz", "tables.npz"
# ArrayRecord verifies each record as it is read. A shard's first bytes, which hold the checksum of
# its first record, tell whether it is the right shard.
SHARD_HEAD = 1 << 17
_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile)


def is_dataset(path: str | Path) -> bool:
    return (to_path(path) / MANIFEST).is_file()


def shard_names(split: str, count: int) -> list[str]:
    return [f"scenes-{split}.array_record-{i:05}-of-{count:05}" for i in range(count)]


def file_checksum(file: Path, is_shard: bool) -> list[int]:
    """Returns a file's size and its CRC-32, which for a shard covers only the first bytes."""
    with file.open("rb") as stream:
        return [_size(file), zlib.crc32(stream.read(SHARD_HEAD if is_shard else -1))]


def manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """Returns the CRC-32 of all that a manifest says besides that checksum."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(json.loads(json.dumps(rest)), sort_keys=True).encode())


def open_records(path: Path) -> ArrayRecordReader:
    """For random access, also to gs://. It fails with RuntimeError."""
    return ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")


class Dataset:
    """Records by their row in `index`. Threads may share one, and it pickles as its path."""

    def __init__(self, path: str | Path) -> None:
        self.path = resolved(path)
        if not is_dataset(self.path):
            fault = "is not a jaxsocial dataset" if self.path.exists() else "does not exist"
            raise UserError(f"{path} {fault}. Make a dataset with 'jaxsocial prepare'.")
        try:
            self._open()
        except UserError:
            raise
        except _READ_ERRORS as error:
            raise self._damaged(error) from error

    def _open(self) -> None:
        manifest = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
        refuse_newer_format(self.path, manifest["format_version"], FORMAT_VERSION)
        if manifest["format_version"] >= 3 or "checksum" in manifest:
            self._verify(manifest)
        self.schema = Schema.from_json(manifest["schema"], read_tables(self.path))
        if self.schema.ids.keys() - self.schema.tables.keys():
            raise self._damaged(f"{TABLES} is missing")
        self.fingerprint: str = manifest["fingerprint"]
        self._version: int = manifest["format_version"]
        columns = read_arrays(self.path / INDEX)
        if self._version == 1:  # had no pairs
            columns |= dict.fromkeys(("pairs", "frame_pairs"), np.zeros_like(columns["boxes"]))
        columns.setdefault("seconds", np.zeros(len(columns["name"]), np.float32))
        self._digests = columns.pop("digests", None)
        self.index = Index(**columns)
        self._shards: list[Path] = []
        self._readers: list[ArrayRecordReader] = []
        self._shard, self._position = np.zeros((2, len(self)), np.int64)  # of each row
        for split, size in self._split_sizes().items():
            lengths = manifest.get("shards", {}).get(split, [size])
            parted = np.split(np.flatnonzero(self.index.split == split), np.cumsum(lengths)[:-1])
            for name, rows in zip(shard_names(split, len(lengths)), parted, strict=True):
                self._open_shard(self.path / name, rows)

    def _verify(self, manifest: dict[str, Any]) -> None:
        if manifest["checksum"] != manifest_checksum(manifest):
            raise self._damaged(f"{MANIFEST} has changed")
        for name, checksum in manifest["files"].items():
            file = self.path / name
            if not file.is_file() or file_checksum(file, ".array_record" in name) != checksum:
                raise self._damaged(f"{name} is missing, incomplete or has changed")

    def _open_shard(self, shard: Path, rows: np.ndarray) -> None:
        try:
            reader = open_records(shard)
        except RuntimeError as error:
            raise self._damaged(error) from error
        if not reader.ok() or reader.num_records() != len(rows):
            raise self._damaged(f"{shard.name} is missing or incomplete")
        self._shard[rows], self._position[rows] = len(self._readers), np.arange(len(rows))
        self._shards.append(shard)
        self._readers.append(reader)

    def __len__(self) -> int:
        return len(self.index.name)

    def __getitem__(self, row: int) -> Any:
        """The record of a row. Its arrays are read-only."""
        reader = self._readers[self._shard[row]]
        try:
            # Unlike seek and read, this keeps no position in the reader, and releases the GIL.
            (record,) = reader.read([self._position[row]])
        except RuntimeError as error:
            raise self._damaged(f"the record of {self.index.name[row]} is corrupt") from error
        return codec.decode(record, self.schema)

    @cached_property
    def digests(self) -> Digests:
        """What tells copies of a record. Before version 3, this takes reading every record."""
        if self._digests is not None:
            return self._digests
        content = np.empty(len(self), np.uint64)
        with progress("Looking for copies", len(self)) as advance:
            for row, name in enumerate(self.index.name.tolist()):
                content[row] = content_digest(name, self[row])
                advance()
        return np.stack([content, content], axis=1)

    @cached_property
    def class_counts(self) -> "csr_array":
        """How often each record has each class, with all label groups' classes end to end."""
        from scipy.sparse import csr_array

        if self._version == 1:  # did not list them apart from the records
            rows = range(len(self))
            listed = listed_classes([codec.true_classes(self[row], self.schema) for row in rows])
        else:
            try:
                listed = read_arrays(self.path / LABELS)
            except _READ_ERRORS as error:
                raise self._damaged(error) from error
        shape = len(self), sum(len(group.names) for group in self.schema.labels.values())
        ones = np.ones(len(listed["classes"]), np.int32)
        counts = csr_array((ones, listed["classes"], listed["starts"]), shape)
        counts.sum_duplicates()
        return counts

    @cached_property
    def label_counts(self) -> dict[str, "csr_array"]:
        """For each label group, its columns of `class_counts`."""
        counts, start = {}, 0
        for name, group in self.schema.labels.items():
            counts[name] = self.class_counts[:, start : start + len(group.names)]
            start += len(group.names)
        return counts

    def missing_classes(self) -> dict[str, dict[str, list[str]]]:
        """Returns, by split and label group, the classes that only other splits have."""
        missing: dict[str, dict[str, list[str]]] = {}
        for name, counts in self.label_counts.items():
            names, occurs = np.array(self.schema.labels[name].names), counts.sum(axis=0) > 0
            for split in self._split_sizes():
                absent = occurs & (counts[self.index.split == split].sum(axis=0) == 0)
                if absent.any():
                    missing.setdefault(split, {})[name] = names[absent].tolist()
        return missing

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Dataset, (str(self.path),)

    def __repr__(self) -> str:
        return f"Dataset({str(self.path)!r})"

    def describe(self) -> dict[str, Any]:
        """A summary in JSON's types."""
        index, labels = self.index, self.schema.labels
        return {
            "path": str(self.path),
            "clips": len(self),
            "splits": self._split_sizes(),
            "labels": {key: list(group.names) for key, group in labels.items()},
            "multi_label": [key for key, group in labels.items() if group.multi],
            "groups": len(set(index.group.tolist()) - {""}),
            **(self._of_views() if self.schema.is_views else self._of_scenes()),
            "feature_dtype": self.schema.feature_dtype,
            "bytes": sum(map(_size, self._shards)),
            "extraction": self.schema.extraction,
            "fingerprint": self.fingerprint,
        }

    def _of_scenes(self) -> dict[str, Any]:
        index, schema = self.index, self.schema
        return {
            "label_levels": {key: group.level for key, group in schema.labels.items()},
            "max_frames": int(index.frames.max()),
            "max_people": int(index.people.max()),
            "max_objects": int(index.objects.max()),
            "boxes": int(index.boxes.sum()),
            "pairs": int(index.pairs.sum()),
            "box_features": schema.box_width,
            "frame_features": schema.frame_width,
            "pair_features": schema.pair_width,
            "image_size": schema.image_size and list(schema.image_size),
        }

    def _of_views(self) -> dict[str, Any]:
        return {
            "views": {name: view.width for name, view in self.schema.views.items()},
            "tables": {name: len(table) for name, table in self.schema.tables.items()},
        }

    def _split_sizes(self) -> dict[str, int]:
        sizes = {split: int((self.index.split == split).sum()) for split in SPLITS}
        return {split: count for split, count in sizes.items() if count}

    def _damaged(self, cause: object) -> UserError:
        return UserError(f"The dataset {self.path} is damaged ({cause}). Prepare or copy it again.")


def _size(file: Path) -> int:
    return getattr(file.stat(), "length" if is_bucket(file) else "st_size")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)


def read_tables(folder: Path) -> dict[str, np.ndarray]:
    """The shared tables of a dataset or run."""
    return read_arrays(folder / TABLES) if (folder / TABLES).exists() else {}


def write_tables(folder: Path, schema: Schema) -> None:
    if schema.tables:
        packed = io.BytesIO()  # a file in a bucket cannot be written out of order
        np.savez_compressed(packed, allow_pickle=False, **schema.tables)
        write_whole(folder / TABLES, packed.getvalue())


def listed_classes(classes: Sequence[list[int]]) -> Mapping[str, Any]:
    starts = np.cumsum([0, *map(len, classes)])
    return {"starts": starts, "classes": np.array([c for own in classes for c in own], np.int32)}
