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
from jaxsocial.data.store.parts import OpenPart, Part, Parts, Place, Row
from jaxsocial.errors import UserError

OWNER = "join"  # of the parts that merging makes
SMALLEST_SHARD = 16 << 20  # bytes
_MAX_SHARDS = 128  # of a split: a reader keeps them all open

Shards = Mapping[str, Sequence[Part]]  # for each split, in order


class Fingerprint:
    """Of the schema, and of each record and its split in order."""

    def __init__(self, schema: Schema) -> None:
        self._digest = hashlib.sha256(json.dumps(schema.to_json(), sort_keys=True).encode())
        for key, table in sorted(schema.tables.items()):
            self._digest.update(repr((key, table.dtype.str, table.shape)).encode())
            self._digest.update(table.tobytes())

    def add(self, split: str, record: bytes) -> None:
        self._digest.update(split.encode())
        self._digest.update(record)

    def __str__(self) -> str:
        return self._digest.hexdigest()[:32]


def make_shards(parts: Parts, places: Sequence[Place], splits: Sequence[str]) -> Shards:
    """Parts that hold exactly the records at `places`, in order, each under its split.

    A merged part is finished before its sources are removed, so a kill loses nothing, and the disk
    holds little twice.
    """
    unread = Counter(place.part.name for place in places)
    chosen = {s: [p for p, own in zip(places, splits, strict=True) if own == s] for s in SPLITS}
    return {s: list(_shards(parts, own, s, unread)) for s, own in chosen.items() if own}


def _shards(parts: Parts, places: list[Place], split: str, unread: Counter[str]) -> Iterator[Part]:
    runs = [list(run) for _, run in groupby(places, lambda place: place.part.name)]
    smallest = SMALLEST_SHARD if len(runs) > 1 else 0
    if len(runs) > _MAX_SHARDS:
        size = sum(run[0].part.size * len(run) // len(run[0].part.rows) for run in runs)
        smallest = max(smallest, 2 * size // _MAX_SHARDS)
    merged: OpenPart | None = None
    sources: list[str] = []
    for number, run in enumerate(runs):
        part, positions = run[0].part, [place.position for place in run]
        # A small part is left alone if it is the last, and has no other to join.
        large = part.size >= smallest or (merged is None and number == len(runs) - 1)
        kept = large and unread[part.name] == len(run) and _is_all(parts, part, positions)
        if not kept:
            merged = merged or OpenPart(parts, OWNER, split)
            for position, record in zip(positions, _read(parts, part, positions), strict=True):
                merged.write(part.rows[position], record)
            sources += [part.name] * len(run)
        if merged and (kept or merged.size >= smallest or number == len(runs) - 1):
            yield merged.finish()
            unread.subtract(sources)
            for name in {name for name in sources if not unread[name]}:
                parts.remove(name)
            merged, sources = None, []
        if kept:
            yield part


def _is_all(parts: Parts, part: Part, positions: list[int]) -> bool:
    """The file is asked, since an interruption may have left it a record that its note lacks."""
    try:
        count = reader.open_records(parts.file(part.name)).num_records()
    except RuntimeError:
        return False
    return positions == list(range(count))


def _read(parts: Parts, part: Part, positions: Sequence[int]) -> Iterator[bytes]:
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
    parts: Parts, shards: Shards, splits: Sequence[str], schema: Schema
) -> Fingerprint:
    """Reads every record, which also verifies its checksum."""

    def records(split: str) -> Iterator[bytes]:
        for part in shards[split]:
            yield from _read(parts, part, range(len(part.rows)))

    fingerprint, each = Fingerprint(schema), {split: records(split) for split in shards}
    for split in splits:
        fingerprint.add(split, next(each[split]))
    return fingerprint


def write_index(folder: Path, rows: Sequence[Row], splits: Sequence[str], digests: Digests) -> None:
    _, names, groups, counts, classes, seconds, _ = zip(*rows, strict=True)
    texts = (np.array(column, str) for column in (names, splits, groups))
    columns = (*texts, *np.array(counts, np.int32).T.copy(), np.array(seconds, np.float32))
    index = {field.name: column for field, column in zip(fields(Index), columns, strict=True)}
    np.savez(folder / reader.INDEX, allow_pickle=False, digests=digests, **index)
    np.savez(folder / reader.LABELS, **reader.listed_classes(classes))


def write_tfds_metadata(folder: Path, schema: Schema, shards: Shards) -> None:
    import tensorflow_datasets as tfds  # takes a second, which readers do not pay

    tensors = {
        key: tfds.features.Tensor(shape=(None, *rest), dtype=dtype, encoding="bytes")
        for key, (dtype, rest) in codec.stored_arrays(schema).items()
    }
    splits = [
        tfds.core.SplitInfo(split, [len(part.rows) for part in own], sum(p.size for p in own))
        for split, own in sorted(shards.items())
    ]
    # tfds takes the dataset's name and format from the names of the files that it finds.
    stand_ins = [folder / reader.shard_names(split, len(own))[0] for split, own in shards.items()]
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
