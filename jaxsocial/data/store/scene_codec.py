"""Checks a scene against its schema, and turns it into a record's features and back."""

from typing import Any

import numpy as np

from jaxsocial.data.records import (
    FEATURE_DTYPES,
    Arrays,
    Features,
    Scene,
    Schema,
    as_bytes,
    is_finite,
)
from jaxsocial.errors import UserError

MAX_FRAMES = 100_000
MAX_BOXES = 1_000_000
MAX_FEATURE_BYTES = 2 * 10**9  # protobuf, which tfds reads records with, stops at 2 GiB

_PER_FRAME, _PER_PAIR = ("source_frames", "frame_features"), ("pairs", "pair_features")
_INTEGER, _REAL, _FLAG = np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.bool_)


def layout(schema: Schema) -> Arrays:
    """The type of each of a scene's arrays, and its shape past the first axis."""
    arrays: Arrays = {
        "source_frames": (_INTEGER, ()),
        "frame": (_INTEGER, ()),
        "boxes": (_REAL, (4,)),
        "is_person": (_FLAG, ()),
        "category": (_INTEGER, ()),
        "track": (_INTEGER, ()),
        "score": (_REAL, ()),
    }
    if schema.pair_width or schema.groups("pair"):
        arrays["pairs"] = _INTEGER, (2,)
    features = FEATURE_DTYPES[schema.feature_dtype]
    return arrays | {key: (features, (width,)) for key, width in _widths(schema).items() if width}


def stored_arrays(schema: Schema) -> Arrays:
    """All that `encode` writes."""
    arrays: Arrays = {"size": (_INTEGER, ()), "labels": (_FLAG, ()), "labelled": (_FLAG, ())}
    if len(schema.groups("clip")) < len(schema.labels):
        arrays["classes"] = _INTEGER, ()
    if schema.image_size:
        arrays |= {"images": (np.dtype(np.uint8), ()), "image_bytes": (_INTEGER, ())}
    return arrays | layout(schema)


def _widths(schema: Schema) -> dict[str, int]:
    return {
        "box_features": schema.box_width,
        "frame_features": schema.frame_width,
        "pair_features": schema.pair_width,
    }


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
    for key in _widths(schema):
        if (getattr(scene, key) is None) == (key in arrays):
            has = "no " if key in arrays else ""
            raise UserError(f"{name}: The clip has {has}'{key}', unlike the rest of the dataset.")
    for key, (dtype, rest) in arrays.items():
        rows = frames if key in _PER_FRAME else len(scene.pairs) if key in _PER_PAIR else boxes
        array, shape = getattr(scene, key), (rows, *rest)
        if array.shape != shape:
            raise UserError(f"{name}: '{key}' has shape {array.shape}, expected {shape}.")
        if key.endswith("_features") and array.dtype != dtype:
            raise UserError(f"{name}: '{key}' is {array.dtype}, but the dataset holds {dtype}.")
        if not is_finite(array):
            raise UserError(f"{name}: '{key}' holds NaN or infinity. Mend or mask those values.")
    if min(scene.size) < 1:
        raise UserError(f"{name}: 'size' must be a positive width and height, got {scene.size}.")
    if boxes and (scene.frame[0] < 0 or scene.frame[-1] >= frames or _descends(scene.frame)):
        raise UserError(f"{name}: 'frame' must ascend within 0 to {frames - 1}.")
    if (scene.boxes[:, 2:] < scene.boxes[:, :2]).any():
        raise UserError(f"{name}: A box ends before it starts. Give corners: x1, y1, x2, y2.")
    if len(scene.images) != (frames if schema.image_size else 0):
        raise UserError(f"{name}: The clip has {len(scene.images)} images for {frames} frames.")
    if sum(map(len, scene.images)) > MAX_FEATURE_BYTES:
        raise UserError(f"{name}: The clip's images take over 2 GB. Keep fewer or smaller frames.")
    if len(scene.pairs):
        _check_pairs(name, scene)
    _check_labels(name, scene, schema)


def encode(scene: Scene, schema: Schema) -> Features:
    """Of a checked scene. Label groups lie end to end, in the schema's order."""
    hot = [scene.labels.get(key, [0] * len(g.names)) for key, g in schema.groups("clip").items()]
    features: Features = {
        "size": np.array(scene.size, np.int32).tobytes(),
        "labels": b"".join(np.asarray(own, np.bool_).tobytes() for own in hot),
        "labelled": bytes(key in scene.labels for key in schema.labels),
    }
    if finer := [key for key, group in schema.labels.items() if group.level != "clip"]:
        known = [scene.labels[key] for key in finer if key in scene.labels]
        features["classes"] = b"".join(as_bytes(own, _INTEGER) for own in known)
    if schema.image_size:
        features["images"] = b"".join(scene.images)
        features["image_bytes"] = as_bytes([len(image) for image in scene.images], _INTEGER)
    for key, (dtype, _) in layout(schema).items():
        features[key] = as_bytes(getattr(scene, key), dtype)
    return features


def decode(features: dict[str, memoryview], schema: Schema) -> Scene:
    """Its arrays are read-only views of the record."""
    arrays: dict[str, Any] = {
        key: np.frombuffer(features[key], dtype).reshape(-1, *rest)
        for key, (dtype, rest) in layout(schema).items()
    }
    # Copies, so that keeping a clip's labels does not keep its features in memory.
    hot: np.ndarray = np.frombuffer(features["labels"], np.bool_).copy()
    labels = {}
    classes = np.frombuffer(features.get("classes", b""), np.int32).copy()
    for (key, group), known in zip(schema.labels.items(), features["labelled"], strict=True):
        if group.level == "clip":
            own, hot = hot[: len(group.names)], hot[len(group.names) :]
        else:
            count = known * len(arrays["frame" if group.level == "person" else "pairs"])
            own, classes = classes[:count], classes[count:]
        if known:
            labels[key] = own
    if schema.image_size:
        lengths = np.frombuffer(features["image_bytes"], np.int32)
        spans = zip(lengths.tolist(), lengths.cumsum().tolist(), strict=True)
        arrays["images"] = tuple(bytes(features["images"][end - n : end]) for n, end in spans)
    width, height = np.frombuffer(features["size"], np.int32).tolist()
    return Scene(size=(width, height), labels=labels, **arrays)


def counts(scene: Scene) -> tuple[int, ...]:
    """The numeric columns of `Index`."""
    is_person = np.asarray(scene.is_person, bool)
    people, objects, pairs = (
        int(np.bincount(scene.frame[chosen]).max(initial=0))
        for chosen in (is_person, ~is_person, scene.pairs[:, 0])
    )
    return scene.num_frames, len(scene.frame), people, objects, len(scene.pairs), pairs


def true_classes(scene: Scene, schema: Schema, key: str) -> np.ndarray:
    own = scene.labels[key]
    return np.flatnonzero(own) if schema.labels[key].level == "clip" else own[own >= 0]


def _check_pairs(name: str, scene: Scene) -> None:
    pairs = scene.pairs
    if pairs.min() < 0 or pairs.max() >= len(scene.frame) or not scene.is_person[pairs].all():
        raise UserError(f"{name}: A pair names a box that is not a person of the clip.")
    first, second = scene.frame[pairs].T
    if (first != second).any() or (pairs[:, 0] == pairs[:, 1]).any() or _descends(first):
        raise UserError(f"{name}: Pairs must join two people of one frame, frame by frame.")


def _check_labels(name: str, scene: Scene, schema: Schema) -> None:
    for key, own in scene.labels.items():
        group = schema.labels[key]
        classes = len(group.names)
        if group.level != "clip":
            count = len(scene.frame if group.level == "person" else scene.pairs)
            if own.shape != (count,) or ((own < -1) | (own >= classes)).any():
                raise UserError(f"{name}: Labels '{key}' must be {count} classes below {classes}.")
        elif own.shape != (classes,) or (own.astype(bool) != own).any():
            raise UserError(f"{name}: Labels '{key}' must be {classes} values of 0 or 1.")
        elif not group.multi and own.sum() != 1:
            raise UserError(f"{name}: Labels '{key}' need exactly one class, got {own.sum()}.")


def _descends(values: np.ndarray) -> bool:
    return bool((values[1:] < values[:-1]).any())
