"""Computes the digests that are equal for copies of a record, whatever their names and labels."""

import hashlib
from collections.abc import Iterable

import numpy as np
from jaxtyping import UInt64

from jaxsocial.data.records import FEATURE_DTYPES, Record, Scene, Views, as_bytes

# Each record has a digest of its content, and one of the footage that it was extracted from.
# Without footage the second repeats the first. Records that share either are copies.
Digests = UInt64[np.ndarray, "records 2"]


def digest(parts: Iterable[bytes | memoryview]) -> int:
    """Returns 64 bits of the SHA-256 of `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:8], "little")


def content_digest(name: str, record: Record) -> int:
    """Returns a digest of the content by which two records count as copies.

    An empty record, such as a clip with nobody in view, is no copy of other empty ones. It is
    known by its `name`.
    """
    parts = _scene_parts(record) if isinstance(record, Scene) else _views_parts(record)
    return digest(parts or [name.encode(errors="backslashreplace")])


def _scene_parts(scene: Scene) -> list[bytes | memoryview]:
    features = [x for x in (scene.box_features, scene.frame_features) if x is not None and x.size]
    if not (len(scene.boxes) or features or scene.images):
        return []
    return [
        as_bytes(scene.frame, np.int32),
        as_bytes(scene.boxes, np.float32),
        as_bytes(scene.is_person, np.bool_),
        # Rounded, so that a clip is recognised in a dataset of the other precision.
        *(as_bytes(x, FEATURE_DTYPES["bfloat16"]) for x in features),
        *scene.images,
    ]


def _views_parts(record: Views) -> list[bytes | memoryview]:
    parts: list[bytes | memoryview] = []
    for arrays, dtype in ((record.vectors, np.float32), (record.ids, np.int32)):
        for name in sorted(arrays):
            if arrays[name].size:
                parts += [name.encode(errors="backslashreplace"), as_bytes(arrays[name], dtype)]
    return parts
