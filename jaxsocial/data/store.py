"""A dataset on disk: a tfds directory of ArrayRecord files, with a manifest and an index."""

import hashlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from jaxsocial.data import codec
from jaxsocial.data.records import SPLITS, Index, Record, Schema
from jaxsocial.errors import UserError, refuse_newer_format, unknown
from jaxsocial.progress import progress

if TYPE_CHECKING:
    from scipy.sparse import csr_array

FORMAT_VERSION = 2
MANIFEST = "jaxsocial_dataset.json"
_INDEX, _LABELS, TABLES = "index.npz", "labels.npz", "tables.npz"
_SHARD = "scenes-{}.array_record-00000-of-00001"
_FILES = {MANIFEST, _INDEX, _LABELS, TABLES, "dataset_info.json", "features.json"}
_FILES |= set(map(_SHARD.format, SPLITS))


class Entry(NamedTuple):
    name: str
    split: str
    group: str  # empty where the source gives none
    scene: Record  # or views


def is_dataset(path: str | Path) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


class Dataset:
    """Records by their row in `index`. Threads may share one, and it pickles as its path."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        if not is_dataset(self.path):
            fault = "is not a jaxsocial dataset" if self.path.exists() else "does not exist"
            raise UserError(f"{path} {fault}. Make a dataset with 'jaxsocial prepare'.")
        try:
            self._open()
        except UserError:
            raise
        except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            raise self._damaged(error) from error

    def _open(self) -> None:
        manifest = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
        refuse_newer_format(self.path, manifest["format_version"], FORMAT_VERSION)
        self.schema = Schema.from_json(manifest["schema"], read_tables(self.path))
        self.fingerprint: str = manifest["fingerprint"]
        self._version: int = manifest["format_version"]
        columns = read_arrays(self.path / _INDEX)
        if self._version == 1:  # had no pairs
            columns |= dict.fromkeys(("pairs", "frame_pairs"), np.zeros_like(columns["boxes"]))
        self.index = Index(**columns)
        self._positions = np.zeros(len(self), np.int64)
        self._readers = {}
        for split, count in self._split_sizes().items():
            self._positions[self.index.split == split] = np.arange(count)
            shard = self.path / _SHARD.format(split)
            try:
                reader = ArrayRecordReader(str(shard), "readahead_buffer_size:0,max_parallelism:0")
            except RuntimeError as error:
                raise self._damaged(error) from error
            if not reader.ok() or reader.num_records() != count:
                raise self._damaged(f"{shard.name} is missing or incomplete")
            self._readers[split] = reader

    def __len__(self) -> int:
        return len(self.index.name)

    def __getitem__(self, row: int) -> Any:
        """The record of a row. Its arrays are read-only."""
        reader = self._readers[self.index.split[row]]
        try:
            # Unlike seek and read, this keeps no position in the reader, and releases the GIL.
            (record,) = reader.read([self._positions[row]])
        except RuntimeError as error:
            raise self._damaged(f"the record of {self.index.name[row]} is corrupt") from error
        return codec.decode(record, self.schema)

    @cached_property
    def label_counts(self) -> dict[str, "csr_array"]:
        """For each label group, `[records, classes]`: how often a record has each class."""
        from scipy.sparse import csr_array

        if self._version == 1:  # did not list them apart from the records
            rows = range(len(self))
            listed = _listed([codec.true_classes(self[row], self.schema) for row in rows])
        else:
            listed = read_arrays(self.path / _LABELS)
        ends = np.cumsum([len(group.names) for group in self.schema.labels.values()])
        ones = np.ones(len(listed["classes"]), np.int32)
        counts = csr_array((ones, listed["classes"], listed["starts"]), (len(self), ends[-1]))
        counts.sum_duplicates()
        groups = zip(self.schema.labels.items(), ends, strict=True)
        return {name: counts[:, end - len(group.names) : end] for (name, group), end in groups}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Dataset, (self.path,)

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
            "bytes": sum((self.path / _SHARD.format(s)).stat().st_size for s in self._readers),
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


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        return dict(arrays)


def read_tables(folder: Path) -> dict[str, np.ndarray]:
    """The shared tables of a dataset or run."""
    return read_arrays(folder / TABLES) if (folder / TABLES).exists() else {}


def write_tables(folder: Path, schema: Schema) -> None:
    if schema.tables:
        np.savez_compressed(folder / TABLES, allow_pickle=False, **schema.tables)


def _listed(classes: list[list[int]]) -> dict[str, Any]:
    starts = np.cumsum([0, *map(len, classes)])
    return {"starts": starts, "classes": np.array([c for own in classes for c in own], np.int32)}


def check_destination(path: str | Path, overwrite: bool) -> None:
    """Refuses a path that is neither new, nor an empty folder, nor a dataset to `overwrite`."""
    path = Path(path)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not is_dataset(path):
        raise UserError(f"{path} exists and is not a jaxsocial dataset. Choose another path.")
    if not overwrite:
        raise UserError(f"The dataset {path} exists. Choose another path, or pass --overwrite.")
    if others := sorted(set(os.listdir(path)) - _FILES):
        raise UserError(f"{path / others[0]} would be lost with the dataset. Move it out first.")


def write_dataset(
    path: str | Path,
    schema: Schema,
    entries: Iterable[Entry],
    *,
    total: int,
    overwrite: bool = False,
) -> None:
    """Streams `entries` into a folder beside `path`, which takes its place once it is complete."""
    check_destination(path, overwrite)
    codec.check_schema(schema)
    path = Path(path).resolve()
    staging = path.with_name(f"{path.name}.partial-{uuid.uuid4().hex[:8]}")
    new, old = staging / "new", staging / "old"
    try:
        new.mkdir(parents=True)
        index, fingerprint = _write_records(new, schema, entries, total)
        np.savez(new / _INDEX, **vars(index))
        write_tables(new, schema)
        _write_tfds_metadata(new, schema, index)
        manifest = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint}
        text = json.dumps({**manifest, "schema": schema.to_json()}, indent=2)
        (new / MANIFEST).write_text(text, encoding="utf-8")
        check_destination(path, overwrite)  # hours may have passed
        if is_dataset(path):
            path.rename(old)
        new.rename(path)
    except OSError as error:
        raise UserError(f"Cannot write the dataset {path}: {error}") from error
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(staging, ignore_errors=True)


def _write_records(
    folder: Path, schema: Schema, entries: Iterable[Entry], total: int
) -> tuple[Index, str]:
    digest = hashlib.sha256(json.dumps(schema.to_json(), sort_keys=True).encode())
    for key, table in sorted(schema.tables.items()):
        digest.update(repr((key, table.dtype.str, table.shape)).encode() + table.tobytes())
    writers: dict[str, _Shard] = {}
    rows, classes = [], []
    with ExitStack() as stack, progress("Preparing clips", total) as advance:
        for name, split, group, scene in entries:
            if split not in SPLITS:
                raise unknown("split", split, SPLITS, name)
            codec.check(name, scene, schema)
            record = codec.encode(name, group, scene, schema)
            if split not in writers:
                writers[split] = stack.enter_context(closing(_Shard(folder / _SHARD.format(split))))
            writers[split].write(record)
            digest.update(split.encode())
            digest.update(record)
            rows.append((name, split, group, *codec.counts(scene, schema)))
            classes.append(codec.true_classes(scene, schema))
            advance()
    if not rows:
        raise UserError("There are no clips to write.")
    np.savez(folder / _LABELS, **_listed(classes))
    columns = zip(fields(Index), zip(*rows, strict=True), strict=True)
    arrays = {f.name: np.array(v, str if isinstance(v[0], str) else np.int32) for f, v in columns}
    return Index(**arrays), digest.hexdigest()[:32]


class _Shard:
    """An uncompressed ArrayRecord file being written, whose failures (a full disk) are OSErrors."""

    def __init__(self, path: Path) -> None:
        self._writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed,max_parallelism:1")

    def write(self, record: bytes) -> None:
        try:
            self._writer.write(record)
        except RuntimeError as error:
            raise OSError(error) from error

    def close(self) -> None:
        try:
            self._writer.close()
        except RuntimeError as error:
            raise OSError(error) from error


def _write_tfds_metadata(folder: Path, schema: Schema, index: Index) -> None:
    import tensorflow_datasets as tfds  # takes a second, which readers do not pay

    tensors = {
        key: tfds.features.Tensor(shape=(None, *rest), dtype=dtype, encoding="bytes")
        for key, (dtype, rest) in codec.stored_arrays(schema).items()
    }
    splits = [
        tfds.core.SplitInfo(str(split), [int(n)], (folder / _SHARD.format(split)).stat().st_size)
        for split, n in zip(*np.unique(index.split, return_counts=True), strict=True)
    ]
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features={"name": tfds.features.Text(), "group": tfds.features.Text(), **tensors},
        split_infos=splits,
        check_data=False,  # that check needs TensorFlow
    )
