"""Recognises copies of a record, whatever their names and labels."""

import hashlib
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Shaped, UInt64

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
    """Returns a digest of all that a model sees of a record.

    An empty record, such as a clip with nobody in view, is no copy of other empty ones. It is
    known by its `name`.
    """
    parts = _scene_parts(record) if isinstance(record, Scene) else _views_parts(record)
    return digest(parts or [name.encode(errors="backslashreplace")])


def are_among(
    digests: Digests, others: UInt64[np.ndarray, "others 2"]
) -> Bool[np.ndarray, " records"]:
    """Returns which records are copies of one of the `others`."""
    return np.logical_or(*np.isin(digests, others).T)


def merge_copies(
    units: Shaped[np.ndarray, " records"], digests: Digests
) -> Shaped[np.ndarray, " records"]:
    """Joins the units that hold copies of one record, and returns each record's new unit.

    A unit is a name for records that must stay together. Joined units take the first of their
    names in sorted order.
    """
    if all(len(np.unique(column)) == len(column) for column in digests.T):
        return units
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names, unit_nodes = np.unique(units, return_inverse=True)
    distinct, digest_nodes = np.unique(digests.ravel(), return_inverse=True)
    edges = np.repeat(unit_nodes, digests.shape[1]), len(names) + digest_nodes
    graph = coo_array((np.ones(digests.size, bool), edges), (len(names) + len(distinct),) * 2)
    component = connected_components(graph, directed=False)[1][: len(names)]
    _, first, joined = np.unique(component, return_index=True, return_inverse=True)
    return names[first[joined]][unit_nodes]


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
