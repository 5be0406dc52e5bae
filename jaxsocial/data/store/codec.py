"""Checks, encodes and decodes a record of either kind."""

from typing import Any

import numpy as np

from jaxsocial.data.records import Arrays, Record, Schema
from jaxsocial.data.store import scene_codec, tf_example, views_codec
from jaxsocial.errors import UserError, unknown

MAX_CLASSES = 10_000
MAX_NUMBERED_CLASSES = 1_000_000  # where a record holds the number of its one class


def check_classes(group: str, count: int, limit: int = MAX_CLASSES) -> None:
    if not 1 <= count <= limit:
        raise UserError(f"Label group '{group}' has {count:,} classes; use 1 to {limit:,}.")


def check_schema(schema: Schema) -> None:
    for key, group in schema.labels.items():
        numbered = schema.is_views and not group.multi
        check_classes(key, len(group.names), MAX_NUMBERED_CLASSES if numbered else MAX_CLASSES)


def check(name: str, record: Record, schema: Schema) -> None:
    """Raises a UserError that names the record, unless it fits the schema and is finite."""
    for key in record.labels.keys() - schema.labels.keys():
        raise unknown("label group", key, schema.labels, name)
    _kind(schema).check(name, record, schema)


def encode(name: str, group: str, record: Record, schema: Schema) -> bytes:
    names = {"name": name, "group": group}
    texts = {key: text.encode(errors="backslashreplace") for key, text in names.items()}
    return tf_example.encode(texts | _kind(schema).encode(record, schema))


def decode(stored: bytes, schema: Schema) -> Any:
    """The record. Its arrays are read-only views of `stored`."""
    return _kind(schema).decode(tf_example.decode(stored), schema)


def stored_arrays(schema: Schema) -> Arrays:
    """All of a stored record but its name and group."""
    return _kind(schema).stored_arrays(schema)


def counts(record: Record, schema: Schema) -> tuple[int, ...]:
    """The numeric columns of `Index`."""
    return _kind(schema).counts(record)


def true_classes(record: Record, schema: Schema) -> list[int]:
    """A number for each label of a record, with all groups' classes counted end to end."""
    numbers, first = [], 0
    for key, group in schema.labels.items():
        if key in record.labels:
            numbers += np.add(_kind(schema).true_classes(record, schema, key), first).tolist()
        first += len(group.names)
    return numbers


def _kind(schema: Schema) -> Any:
    return views_codec if schema.is_views else scene_codec
