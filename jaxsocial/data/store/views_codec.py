"""Checks a views record against its schema, and turns it into a record's features and back.

Features go by number and not by name, since users name views in any script.
"""

import numpy as np

from jaxsocial.data.records import (
    FEATURE_DTYPES,
    Arrays,
    Features,
    Schema,
    Views,
    as_bytes,
    is_finite,
)
from jaxsocial.errors import UserError, unknown

_INTEGER = np.dtype(np.int32)


def stored_arrays(schema: Schema) -> Arrays:
    dtype = FEATURE_DTYPES[schema.feature_dtype]
    arrays: Arrays = {"labelled": (np.dtype(np.bool_), ())}
    arrays |= {f"labels{n}": (_INTEGER, ()) for n in range(len(schema.labels))}
    arrays |= {f"ids{n}": (_INTEGER, ()) for n in range(len(schema.ids))}
    return arrays | {f"view{n}": (dtype, (v.width,)) for n, v in enumerate(schema.views.values())}


def check(name: str, record: Views, schema: Schema) -> None:
    for key, vectors in record.vectors.items():
        if key not in schema.views:
            raise unknown("view", key, schema.views, name)
        width, most = schema.views[key]
        if vectors.ndim != 2 or vectors.shape[1] != width or len(vectors) > most:
            raise UserError(f"{name}: '{key}' has shape {vectors.shape}, expected {most, width}.")
        if not is_finite(vectors.astype(FEATURE_DTYPES[schema.feature_dtype], copy=False)):
            raise UserError(f"{name}: '{key}' holds NaN or infinity. Mend it, or leave it out.")
    for key, ids in record.ids.items():
        if key not in schema.ids:
            raise unknown("list", key, schema.ids, name)
        if len(ids) > schema.ids[key] or not _within(ids, len(schema.tables[key])):
            raise UserError(f"{name}: '{key}' must be at most {schema.ids[key]} rows of its table.")
    for key, classes in record.labels.items():
        group = schema.labels[key]
        if not _within(classes, len(group.names)):
            raise UserError(f"{name}: Labels '{key}' must be classes below {len(group.names)}.")
        if not group.multi and len(classes) != 1:
            raise UserError(f"{name}: Labels '{key}' need exactly one class, got {len(classes)}.")


def encode(record: Views, schema: Schema) -> Features:
    values = [
        [key in record.labels for key in schema.labels],
        *(record.labels.get(key, ()) for key in schema.labels),
        *(record.ids.get(key, ()) for key in schema.ids),
        *(record.vectors.get(key, ()) for key in schema.views),
    ]
    arrays = zip(stored_arrays(schema).items(), values, strict=True)
    return {key: as_bytes(own, dtype) for (key, (dtype, _)), own in arrays}


def decode(features: dict[str, memoryview], schema: Schema) -> Views:
    dtype = FEATURE_DTYPES[schema.feature_dtype]
    return Views(
        vectors={
            key: np.frombuffer(own, dtype).reshape(-1, view.width)
            for n, (key, view) in enumerate(schema.views.items())
            if (own := features[f"view{n}"])
        },
        ids={
            key: np.frombuffer(own, _INTEGER)
            for n, key in enumerate(schema.ids)
            if (own := features[f"ids{n}"])
        },
        labels={
            key: np.frombuffer(features[f"labels{n}"], _INTEGER)
            for n, key in enumerate(schema.labels)
            if features["labelled"][n]
        },
    )


def counts(record: Views) -> tuple[int, ...]:
    return (0,) * 6


def true_classes(record: Views, schema: Schema, key: str) -> np.ndarray:
    return record.labels[key]


def _within(numbers: np.ndarray, count: int) -> bool:
    return all(0 <= number < count for number in numbers.tolist())
