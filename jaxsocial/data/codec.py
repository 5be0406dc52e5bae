"""Checks a scene against its schema, and turns it into a stored record and back."""

from typing import Any

import ml_dtypes
import numpy as np

from jaxsocial.data import wire
from jaxsocial.data.records import Scene, Schema
from jaxsocial.errors import UserError, unknown

FEATURE_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
MAX_FRAMES = 100_000
MAX_BOXES = 1_000_000
MAX_CLASSES = 10_000
MAX_FEATURE_BYTES = 2 * 10**9  # protobuf, which tfds reads records with, stops at 2 GiB

Layout = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]

_PER_FRAME = ("source_frames", "frame_features")
_BFLOAT16_INFINITY = 0x7F80


def layout(schema: Schema) -> Layout:
    """The type of each of a scene's arrays, and its shape past the first axis."""
    integer, real, flag = np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.bool_)
    arrays: Layout = {
        "source_frames": (integer, ()),
        "frame": (integer, ()),
        "boxes": (real, (4,)),
        "is_person": (flag, ()),
        "category": (integer, ()),
        "track": (integer, ()),
        "score": (real, ()),
    }
    widths = {"box_features": schema.box_width, "frame_features": schema.frame_width}
    features = FEATURE_DTYPES[schema.feature_dtype]
    return arrays | {key: (features, (width,)) for key, width in widths.items() if width}


def check_classes(group: str, count: int) -> None:
    if not 1 <= count <= MAX_CLASSES:
        raise UserError(f"Label group '{group}' has {count:,} classes; use 1 to {MAX_CLASSES:,}.")


def check_size(name: str, frames: int, boxes: int, schema: Schema) -> None:
    """Refuses a clip past the limits of a record."""
    values = boxes * schema.box_width + frames * schema.frame_width
    size = values * FEATURE_DTYPES[schema.feature_dtype].itemsize
    if frames < 1:
        raise UserError(f"{name}: The clip has no frames.")
    for count, limit, what in (
        (frames, MAX_FRAMES, "frames"),
        (boxes, MAX_BOXES, "boxes"),
        (size, MAX_FEATURE_BYTES, "bytes of features"),
    ):
        if count > limit:
            raise UserError(f"{name}: {count:,} {what} are more than a clip's {limit:,}. Cut it.")


def check(name: str, scene: Scene, schema: Schema) -> None:
    """Raises a UserError that names the clip, unless the scene fits the schema and is finite."""
    frames, boxes = scene.num_frames, len(scene.frame)
    check_size(name, frames, boxes, schema)
    arrays = layout(schema)
    for key in ("box_features", "frame_features"):
        if (getattr(scene, key) is None) == (key in arrays):
            has = "no " if key in arrays else ""
            raise UserError(f"{name}: The clip has {has}'{key}', unlike the rest of the dataset.")
    for key, (dtype, rest) in arrays.items():
        array, shape = getattr(scene, key), (frames if key in _PER_FRAME else boxes, *rest)
        if array.shape != shape:
            raise UserError(f"{name}: '{key}' has shape {array.shape}, expected {shape}.")
        if key.endswith("_features") and array.dtype != dtype:
            raise UserError(f"{name}: '{key}' is {array.dtype}, but the dataset holds {dtype}.")
        if not _is_finite(array):
            raise UserError(f"{name}: '{key}' holds NaN or infinity. Mend or mask those values.")
    if min(scene.size) < 1:
        raise UserError(f"{name}: 'size' must be a positive width and height, got {scene.size}.")
    if boxes and (scene.frame[0] < 0 or scene.frame[-1] >= frames or _descends(scene.frame)):
        raise UserError(f"{name}: 'frame' must ascend within 0 to {frames - 1}.")
    if (scene.boxes[:, 2:] < scene.boxes[:, :2]).any():
        raise UserError(f"{name}: A box ends before it starts. Give corners: x1, y1, x2, y2.")
    _check_labels(name, scene, schema)


def encode(name: str, group: str, scene: Scene, schema: Schema) -> bytes:
    """The record of a checked scene. Label groups lie end to end, in the schema's order."""
    labels = [scene.labels.get(key, [0] * len(g.names)) for key, g in schema.labels.items()]
    features: dict[str, bytes | memoryview] = {
        "name": name.encode(errors="backslashreplace"),
        "group": group.encode(errors="backslashreplace"),
        "size": np.array(scene.size, np.int32).tobytes(),
        "labels": b"".join(np.asarray(hot, np.bool_).tobytes() for hot in labels),
        "labelled": bytes(key in scene.labels for key in schema.labels),
    }
    for key, (dtype, _) in layout(schema).items():
        array = np.ascontiguousarray(getattr(scene, key), dtype)
        features[key] = array.reshape(-1).view(np.uint8).data
    return wire.encode(features)


def decode(record: bytes, schema: Schema) -> Scene:
    """The scene in a record. Its arrays are read-only views of the record."""
    features = wire.decode(record)
    arrays: dict[str, Any] = {
        key: np.frombuffer(features[key], dtype).reshape(-1, *rest)
        for key, (dtype, rest) in layout(schema).items()
    }
    # A copy, so that keeping a clip's labels does not keep its features in memory.
    hot, start, labels = np.frombuffer(features["labels"], np.bool_).copy(), 0, {}
    for (key, group), known in zip(schema.labels.items(), features["labelled"], strict=True):
        if known:
            labels[key] = hot[start : start + len(group.names)]
        start += len(group.names)
    width, height = np.frombuffer(features["size"], np.int32).tolist()
    return Scene(size=(width, height), labels=labels, **arrays)


def _check_labels(name: str, scene: Scene, schema: Schema) -> None:
    for key, hot in scene.labels.items():
        if key not in schema.labels:
            raise unknown("label group", key, schema.labels, name)
        classes = len(schema.labels[key].names)
        if hot.shape != (classes,) or (hot.astype(bool) != hot).any():
            raise UserError(f"{name}: Labels '{key}' must be {classes} values of 0 or 1.")
        if not schema.labels[key].multi and hot.sum() != 1:
            raise UserError(f"{name}: Labels '{key}' need exactly one class, got {hot.sum()}.")


def _descends(values: np.ndarray) -> bool:
    return bool((values[1:] < values[:-1]).any())


def _is_finite(array: np.ndarray) -> bool:
    if array.dtype != FEATURE_DTYPES["bfloat16"]:
        return bool(np.isfinite(array).all())
    # NumPy has no vector code for bfloat16. As integers, the largest values of each sign tell.
    positive, negative = array.view(np.int16).max(initial=0), array.view(np.uint16).max(initial=0)
    return bool(positive < _BFLOAT16_INFINITY and negative < 0x8000 | _BFLOAT16_INFINITY)
