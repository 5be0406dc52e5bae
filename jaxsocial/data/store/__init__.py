"""Datasets on disk: `Dataset` reads one, and `write_dataset` writes one.

A dataset is a folder with a JSON manifest, an index of its records, and for each split one or more
*shards*: ArrayRecord files of encoded records.

To read `dataset[row]`, `reader` finds the row's shard and reads the record's bytes. `tf_example`
cuts those into named features, and `codec` views the features as the arrays of a `Scene` or
`Views`. `migrations` supplies what older datasets lack.

To write a record, `writer` has `codec` check and encode it, and appends it to a temporary file
(`parts`). When all records are there, `finalize` turns those files into shards and writes the
index, and `writer` moves the result into place.
"""

import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxsocial.data.records import Schema
from jaxsocial.data.store import codec
from jaxsocial.data.store.finalize import Fingerprint
from jaxsocial.data.store.reader import MANIFEST, Dataset, is_dataset, read_tables, write_tables
from jaxsocial.data.store.writer import DatasetWriter, Entry, check_destination, explained
from jaxsocial.runtime.paths import resolved

__all__ = [
    "MANIFEST",
    "Dataset",
    "Entry",
    "is_dataset",
    "read_tables",
    "write_dataset",
    "write_tables",
]


def write_dataset(
    path: str | Path,
    schema: Schema,
    entries: Iterable[Entry],
    *,
    total: int,
    overwrite: bool = False,
) -> None:
    """Writes a dataset, holding one record at a time. It appears at `path` only when complete.

    Args:
        path: the dataset's folder, on a disk or in gs://.
        schema: what all records share. Each record is checked against it.
        entries: the records, each with its name, split and group.
        total: the number of entries, for the progress bar.
        overwrite: whether to replace a dataset at `path`.
    """
    path = resolved(path)
    check_destination(path, overwrite)
    codec.check_schema(schema)
    # Nothing says whether another call has the same entries, so nothing is kept for it.
    writer, fingerprint = DatasetWriter(path, f".{uuid.uuid4().hex[:8]}"), Fingerprint(schema)
    with explained(path):
        try:
            stamped = ((str(number), entry) for number, entry in enumerate(entries))
            writer.write("all", schema, stamped, total, fingerprint)
            by_stamp = writer.parts.look()
            locations = [by_stamp[str(number)] for number in range(len(by_stamp))]
            splits = [location.part.split for location in locations]
            digests = np.array([[location.row.content] * 2 for location in locations], np.uint64)
            writer.publish(schema, locations, splits, digests, fingerprint, overwrite, {})
        finally:
            writer.recover()
            writer.remove()
