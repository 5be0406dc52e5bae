"""The way to read and write datasets. `dataset` reads; `draft`, `parts` and `join` write."""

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
    """Streams `entries` into a folder beside `path`, which takes its place once it is complete."""
    path = resolved(path)
    check_destination(path, overwrite)
    codec.check_schema(schema)
    # Nothing says whether another call has the same entries, so nothing is kept for it.
    draft, fingerprint = DatasetWriter(path, f".{uuid.uuid4().hex[:8]}"), Fingerprint(schema)
    with explained(path):
        try:
            stamped = ((str(number), entry) for number, entry in enumerate(entries))
            draft.write("all", schema, stamped, total, fingerprint)
            found = draft.parts.look()
            places = [found[str(number)] for number in range(len(found))]
            splits = [place.part.split for place in places]
            digests = np.array([[place.row.content] * 2 for place in places], np.uint64)
            draft.publish(schema, places, splits, digests, fingerprint, overwrite, {})
        finally:
            draft.recover()
            draft.remove()
