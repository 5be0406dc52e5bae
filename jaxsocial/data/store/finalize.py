"""Joins parts into a dataset's shards and metadata. A part is copied only where it must be."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import groupby
from pathlib import Path

import numpy as np

from jaxsocial.data.copies import Digests
from jaxsocial.data.records import SPLITS, Index, Schema
from jaxsocial.data.store import codec, reader
from jaxsocial.data.store.parts import PartFile, PartFolder, PartWriter, Place, Row
from jaxsocial.errors import UserError

OWNER = "join"  # the owner of the parts that merging makes
SMALLEST_SHARD = 16 << 20  # bytes
_MAX_SHARDS = 128  # in a split, since a reader keeps them all open

Shards = Mapping[str, Sequence[PartFile]]  # for each split, in order


class Fingerprint:
    """A running hash of a dataset: its schema, then each record and its split in order."""

    def __init__(self, schema: Schema) -> None:
        self._digest = hashlib.sha256(json.dumps(schema.to_json(), sort_keys=True).encode())
        for key, table in sorted(schema.tables.items()):
            self._digest.update(repr((key, table.dtype.str, table.shape)).encode())
            self._digest.update(table.tobytes())

    def add(self, split: str, record: bytes) -> None:
        """Adds the next encoded record."""
        self._digest.update(split.encode())
        self._digest.update(record)

    def __str__(self) -> str:
        return self._digest.hexdigest()[:32]


def make_shards(parts: PartFolder, locations: Sequence[Place], splits: Sequence[str]) -> Shards:
    """Returns, for each split, parts that hold exactly its records among `locations`, in order.

    A merged part is finished before its sources are removed, so a kill loses nothing, and the disk
    holds little twice.
    """
    unread = Counter(location.part.name for location in locations)
    by_split: dict[str, list[Place]] = {split: [] for split in SPLITS}
    for location, split in zip(locations, splits, strict=True):
        by_split[split].append(location)
    return {
        split: list(_shards(parts, members, split, unread))
        for split, members in by_split.items()
        if members
    }


def _shards(
    parts: PartFolder, locations: list[Place], split: str, unread: Counter[str]
) -> Iterator[PartFile]:
    """Yields one split's shards. Large parts are reused as they are, and the rest are merged.

    `unread` counts each part's records that are not yet copied. A part is deleted at zero.
    """
    runs = [list(run) for _, run in groupby(locations, lambda location: location.part.name)]
    smallest = SMALLEST_SHARD if len(runs) > 1 else 0
    if len(runs) > _MAX_SHARDS:
        size = sum(run[0].part.size * len(run) // len(run[0].part.rows) for run in runs)
        smallest = max(smallest, 2 * size // _MAX_SHARDS)
    merged: PartWriter | None = None
    sources: list[str] = []
    for number, run in enumerate(runs):
        part, positions = run[0].part, [location.position for location in run]
        # A small part is left alone if it is the last, and has no other to join.
        is_large = part.size >= smallest or (merged is None and number == len(runs) - 1)
        is_reused = (
            is_large and unread[part.name] == len(run) and _is_whole_part(parts, part, positions)
        )
        if not is_reused:
            merged = merged or PartWriter(parts, OWNER, split)
            for position, record in zip(positions, _read(parts, part, positions), strict=True):
                merged.write(part.rows[position], record)
            sources += [part.name] * len(run)
        if merged and (is_reused or merged.size >= smallest or number == len(runs) - 1):
            yield merged.finish()
            unread.subtract(sources)
            for name in {name for name in sources if not unread[name]}:
                parts.remove(name)
            merged, sources = None, []
        if is_reused:
            yield part


def _is_whole_part(parts: PartFolder, part: PartFile, positions: list[int]) -> bool:
    """Returns whether `positions` are all records of a part.

    It asks the file, to which an interruption may have added a record that the listing lacks.
    """
    try:
        count = reader.open_records(parts.file(part.name)).num_records()
    except RuntimeError:
        return False
    return positions == list(range(count))


def _read(parts: PartFolder, part: PartFile, positions: Sequence[int]) -> Iterator[bytes]:
    try:
        records = reader.open_records(parts.file(part.name))
        for position in positions:
            yield records.read([position])[0]
    except (RuntimeError, IndexError) as error:
        parts.remove(part.name)
        raise UserError(
            f"{parts.file(part.name)} was damaged ({error}). Run the same command again: it makes "
            f"those {len(part.rows):,} clips anew, and keeps the rest."
        ) from error


def read_fingerprint(
    parts: PartFolder, shards: Shards, splits: Sequence[str], schema: Schema
) -> Fingerprint:
    """Returns the fingerprint by reading every record, which also verifies its checksum."""

    def records(split: str) -> Iterator[bytes]:
        for part in shards[split]:
            yield from _read(parts, part, range(len(part.rows)))

    fingerprint, streams = Fingerprint(schema), {split: records(split) for split in shards}
    for split in splits:
        fingerprint.add(split, next(streams[split]))
    return fingerprint


def write_index(folder: Path, rows: Sequence[Row], splits: Sequence[str], digests: Digests) -> None:
    """Writes `index.npz` and `labels.npz` into `folder`."""
    _, names, groups, counts, classes, seconds, _ = zip(*rows, strict=True)
    texts = (np.array(column, str) for column in (names, splits, groups))
    columns = (*texts, *np.array(counts, np.int32).T.copy(), np.array(seconds, np.float32))
    index = {field.name: column for field, column in zip(fields(Index), columns, strict=True)}
    np.savez(folder / reader.INDEX, allow_pickle=False, digests=digests, **index)
    np.savez(folder / reader.LABELS, allow_pickle=False, **reader.pack_classes(classes))


def write_tfds_metadata(folder: Path, schema: Schema, shards: Shards) -> None:
    """Writes the two JSON files with which tensorflow-datasets can open the dataset."""
    import tensorflow_datasets as tfds  # takes a second, which readers do not pay

    tensors = {
        key: tfds.features.Tensor(shape=(None, *rest), dtype=dtype, encoding="bytes")
        for key, (dtype, rest) in codec.stored_arrays(schema).items()
    }
    splits = [
        tfds.core.SplitInfo(split, [len(part.rows) for part in files], sum(p.size for p in files))
        for split, files in sorted(shards.items())
    ]
    # tfds takes the dataset's name and format from the names of the files that it finds.
    stand_ins = [
        folder / reader.shard_names(split, len(files))[0] for split, files in shards.items()
    ]
    for file in stand_ins:
        file.touch()
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features={"name": tfds.features.Text(), "group": tfds.features.Text(), **tensors},
        split_infos=splits,
        check_data=False,  # that check needs TensorFlow
    )
    for file in stand_ins:
        file.unlink()
