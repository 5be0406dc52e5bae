"""Reads a dataset: a tfds directory of ArrayRecord files, with a manifest and an index."""

import io
import json
import operator
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from jaxtyping import Real

from jaxsocial.data.copies import Digests
from jaxsocial.data.records import SPLITS, Index, Record, Scene, Schema
from jaxsocial.data.store import codec, migrations
from jaxsocial.errors import UserError, refuse_newer_format
from jaxsocial.runtime.paths import is_bucket, resolved, to_path, write_whole

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FORMAT_VERSION = 3
MANIFEST = "jaxsocial_dataset.json"
INDEX, LABELS, TABLES = "index.npz", "labels.npz", "tables.npz"
# ArrayRecord verifies each record as it is read. A shard's first bytes, which hold the checksum of
# its first record, tell whether it is the right shard.
SHARD_HEAD = 1 << 17
_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile)
_CLIPS_MEASURED = 25  # by `clip_frames`
_OUTLIER = 4  # times the typical length of a clip


def is_dataset(path: str | Path) -> bool:
    """Returns whether `path` is the folder of a complete dataset."""
    return (to_path(path) / MANIFEST).is_file()


def shard_names(split: str, count: int) -> list[str]:
    """Returns the file names of a split's `count` shards, as tfds expects them."""
    return [f"scenes-{split}.array_record-{i:05}-of-{count:05}" for i in range(count)]


def file_checksum(file: Path, is_shard: bool) -> list[int]:
    """Returns a file's size and its CRC-32, which for a shard covers only the first bytes."""
    with file.open("rb") as stream:
        return [_file_size(file), zlib.crc32(stream.read(SHARD_HEAD if is_shard else -1))]


def manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """Returns the CRC-32 of all that a manifest says besides that checksum."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(json.loads(json.dumps(rest)), sort_keys=True).encode())


def open_records(path: Path) -> ArrayRecordReader:
    """Opens an ArrayRecord file, also in gs://, for random access. It fails with RuntimeError."""
    return ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")


class Dataset:
    """A prepared dataset: a read-only sequence of `Scene` or `Views` records, of all splits.

        dataset = Dataset("data")
        scene = dataset[0]
        test_scenes = [dataset[row] for row in np.flatnonzero(dataset.index.split == "test")]

    Opening reads only the metadata, and each record is read when it is asked for. Threads may share
    a dataset, and it pickles as its path, so it can be a grain source.

    Args:
        path: a folder that `jaxsocial prepare` or `write_dataset` made, on a disk or in gs://.

    Attributes:
        path: the folder, as an absolute path.
        schema: what all records share, such as the label groups and the widths of features.
        index: each record's name, split, group and sizes, as arrays with an entry for each row.
        fingerprint: a hash of the schema, the records and their splits.

    Raises:
        UserError: if the folder is no dataset, is damaged, or has a newer format.
    """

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
        self._manifest = manifest = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
        refuse_newer_format(self.path, manifest["format_version"], FORMAT_VERSION)
        # Checksums came with version 3. The version alone does not decide, as it may be damaged.
        if manifest["format_version"] >= 3 or "checksum" in manifest:
            self._verify(manifest)
        self.schema = Schema.from_json(manifest["schema"], read_tables(self.path))
        if self.schema.ids.keys() - self.schema.tables.keys():
            raise self._damaged(f"{TABLES} is missing")
        self.fingerprint: str = manifest["fingerprint"]
        columns = read_arrays(self.path / INDEX)
        if manifest["format_version"] < FORMAT_VERSION:
            migrations.upgrade(manifest, columns)
        self._stored_digests = columns.pop("digests", None)
        self.index = Index(**columns)
        self._shards: list[Path] = []
        self._readers: list[ArrayRecordReader] = []
        # For each row: which shard holds its record, and at which position.
        self._shard, self._position = np.zeros((2, len(self)), np.int64)
        for split in self._split_sizes():
            lengths = manifest["shards"][split]
            rows = np.flatnonzero(self.index.split == split)
            rows_by_shard = np.split(rows, np.cumsum(lengths)[:-1])
            for name, shard_rows in zip(
                shard_names(split, len(lengths)), rows_by_shard, strict=True
            ):
                self._open_shard(self.path / name, shard_rows)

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

    def __iter__(self) -> Iterator[Record]:
        """Yields every record of all splits, in the order of `index`."""
        return (self[row] for row in range(len(self)))

    def __getitem__(self, row: SupportsIndex) -> Record:
        """Reads one record, whose arrays are read-only. A negative row counts from the end."""
        row = operator.index(row)
        if not -len(self) <= row < len(self):
            raise IndexError(f"Row {row} is out of range: {self!r} has {len(self):,} records.")
        reader = self._readers[self._shard[row]]
        try:
            # Unlike seek and read, this keeps no position in the reader, and releases the GIL.
            (record,) = reader.read([self._position[row]])
        except RuntimeError as error:
            raise self._damaged(f"the record of {self.index.name[row]} is corrupt") from error
        return codec.decode(record, self.schema)

    @cached_property
    def digests(self) -> Digests:
        """The `[records, 2]` hashes by which copies of a record are recognised."""
        if self._stored_digests is None:
            return migrations.compute_digests(self, self.index.name.tolist())
        return self._stored_digests

    @cached_property
    def class_counts(self) -> "csr_array":
        """A sparse `[records, classes]` count of labels, with all label groups end to end."""
        from scipy.sparse import csr_array

        if self._manifest["format_version"] == 1:
            labels = pack_classes(migrations.compute_classes(self))
        else:
            try:
                labels = read_arrays(self.path / LABELS)
            except _READ_ERRORS as error:
                raise self._damaged(error) from error
        shape = len(self), sum(len(group.names) for group in self.schema.labels.values())
        ones = np.ones(len(labels["classes"]), np.int32)
        counts = csr_array((ones, labels["classes"], labels["starts"]), shape)
        counts.sum_duplicates()
        return counts

    @cached_property
    def label_counts(self) -> dict[str, "csr_array"]:
        """The columns of `class_counts` that belong to each label group."""
        counts, start = {}, 0
        for name, group in self.schema.labels.items():
            counts[name] = self.class_counts[:, start : start + len(group.names)]
            start += len(group.names)
        return counts

    def missing_classes(self) -> dict[str, dict[str, list[str]]]:
        """Returns, by split and label group, the classes that only other splits have.

        It leaves out a group in which no class has two records, such as a catalogue's titles.
        """
        missing: dict[str, dict[str, list[str]]] = {}
        for name, counts in self.label_counts.items():
            names, totals = np.array(self.schema.labels[name].names), counts.sum(axis=0)
            if totals.max(initial=0) < 2:
                continue
            for split in self._split_sizes():
                absent = (totals > 0) & (counts[self.index.split == split].sum(axis=0) == 0)
                if absent.any():
                    missing.setdefault(split, {})[name] = names[absent].tolist()
        return missing

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Dataset, (str(self.path),)

    def __repr__(self) -> str:
        return f"Dataset({str(self.path)!r})"

    def describe(self) -> dict[str, Any]:
        """Returns the summary that `jaxsocial inspect` shows, in JSON's types."""
        index, labels = self.index, self.schema.labels
        return {
            "path": str(self.path),
            "clips": len(self),
            "splits": self._split_sizes(),
            "labels": {key: list(group.names) for key, group in labels.items()},
            "multi_label": [key for key, group in labels.items() if group.multi],
            "groups": len(set(index.group.tolist()) - {""}),
            **(self._describe_views() if self.schema.is_views else self._describe_scenes()),
            "feature_dtype": self.schema.feature_dtype,
            "bytes": sum(map(_file_size, self._shards)),
            "extraction": self.schema.extraction,
            "fingerprint": self.fingerprint,
        }

    def _describe_scenes(self) -> dict[str, Any]:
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

    def _describe_views(self) -> dict[str, Any]:
        return {
            "views": {name: view.width for name, view in self.schema.views.items()},
            "tables": {name: len(table) for name, table in self.schema.tables.items()},
        }

    def _split_sizes(self) -> dict[str, int]:
        sizes = {split: int((self.index.split == split).sum()) for split in SPLITS}
        return {split: count for split, count in sizes.items() if count}

    def _damaged(self, cause: object) -> UserError:
        return UserError(f"The dataset {self.path} is damaged ({cause}). Prepare or copy it again.")


def _file_size(file: Path) -> int:
    return getattr(file.stat(), "length" if is_bucket(file) else "st_size")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns all arrays of an `.npz` file."""
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)


def read_tables(folder: Path) -> dict[str, np.ndarray]:
    """Returns the schema's tables that lie in the folder of a dataset or run, if any."""
    return read_arrays(folder / TABLES) if (folder / TABLES).exists() else {}


def write_tables(folder: Path, schema: Schema) -> None:
    """Writes the schema's tables, if it has any, into the folder of a dataset or run."""
    if schema.tables:
        packed = io.BytesIO()  # a file in a bucket cannot be written out of order
        np.savez_compressed(packed, allow_pickle=False, **schema.tables)
        write_whole(folder / TABLES, packed.getvalue())


def pack_classes(classes: Sequence[list[int]]) -> dict[str, np.ndarray]:
    """Returns the arrays of `labels.npz`: all records' classes, and where each record's start."""
    starts = np.cumsum([0, *map(len, classes)])
    return {
        "starts": starts,
        "classes": np.array([n for numbers in classes for n in numbers], np.int32),
    }


def clip_seconds(dataset: Dataset) -> tuple[float, float] | None:
    """Returns the lengths in seconds of a typical and of a long clip.

    It returns None for photos, and for a dataset that records no lengths.
    """
    index = dataset.index
    is_known = (index.seconds > 0) & (index.frames > 1)
    if 2 * is_known.sum() < len(is_known):
        return None
    typical, long = _typical_and_long(index.seconds[is_known])
    return round(typical, 5), round(long, 5)  # the index holds float32


def clip_frames(dataset: Dataset) -> tuple[int, int] | None:
    """Returns the lengths in source frames of a typical and of a long clip, or None for views.

    It measures a few clips that are spread over the dataset.
    """
    if dataset.schema.is_views:
        return None
    rows = np.unique(np.linspace(0, len(dataset) - 1, _CLIPS_MEASURED).astype(int))
    typical, long = _typical_and_long(
        np.array([_source_length(dataset[row]) for row in rows.tolist()])
    )
    return round(typical), round(long)


def _typical_and_long(lengths: Real[np.ndarray, " clips"]) -> tuple[float, float]:
    """Returns the median and the 90th percentile, which a few very long clips do not move."""
    typical = np.quantile(lengths, 0.5, method="lower")
    long = np.quantile(lengths[lengths <= _OUTLIER * typical], 0.9, method="lower")
    return float(typical), float(long)


def _source_length(scene: Record) -> int:
    """Returns a clip's length in frames. Each stored frame is the middle of an equal part."""
    if not isinstance(scene, Scene) or scene.num_frames < 2:
        return 1
    return max(round(int(np.ptp(scene.source_frames)) * (1 + 1 / (scene.num_frames - 1))), 1)
