"""Checks a record against its schema, and turns it into bytes and back.

A stored record is a `tf.train.Example` whose features are the raw bytes of arrays. The schema gives
their types and shapes. The public functions take either kind of record; the private ones for scenes
follow them, and those for views come last.
"""

from typing import Any

import numpy as np

from jaxsocial.data.records import FEATURE_DTYPES, Record, Scene, Schema, Views, as_bytes, is_finite
from jaxsocial.data.store import tf_example
from jaxsocial.errors import UserError, unknown

MAX_CLASSES = 10_000
MAX_NUMBERED_CLASSES = 1_000_000  # where a record holds the number of its one class
MAX_FRAMES = 100_000
MAX_BOXES = 1_000_000
MAX_FEATURE_BYTES = 2 * 10**9  # protobuf, which tfds reads records with, stops at 2 GiB

_PER_FRAME, _PER_PAIR = ("source_frames", "frame_features"), ("pairs", "pair_features")
_INTEGER, _REAL, _FLAG = np.dtype(np.int32), np.dtype(np.float32), np.dtype(np.bool_)

Arrays = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]  # type, and shape past the first axis
Features = dict[str, bytes | memoryview]  # the features of a tf.train.Example


def check_classes(group: str, count: int, limit: int = MAX_CLASSES) -> None:
    """Refuses a label group with no classes, or with more than `limit`."""
    if not 1 <= count <= limit:
        raise UserError(f"Label group '{group}' has {count:,} classes; use 1 to {limit:,}.")


def check_schema(schema: Schema) -> None:
    """Refuses a schema with a label group that records cannot hold."""
    for key, group in schema.labels.items():
        numbered = schema.is_views and not group.multi
        check_classes(key, len(group.names), MAX_NUMBERED_CLASSES if numbered else MAX_CLASSES)


def check_size(name: str, frames: int, boxes: int, schema: Schema) -> None:
    """Refuses a clip with more frames, boxes or features than a record can hold."""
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


def check(name: str, record: Record, schema: Schema) -> None:
    """Raises a UserError that names the record, unless it fits the schema and is finite."""
    if isinstance(record, Views) != schema.is_views:
        raise UserError(f"{name}: A dataset holds either scenes or views, as its schema says.")
    if extra := record.labels.keys() - schema.labels.keys():
        raise unknown("label group", min(extra), schema.labels, name)
    if isinstance(record, Views):
        _check_views(name, record, schema)
    else:
        _check_scene(name, record, schema)


def encode(name: str, group: str, record: Record, schema: Schema) -> bytes:
    """Returns the stored form of a record that has passed `check`."""
    texts = {"name": name, "group": group}
    features: Features = {
        key: text.encode(errors="backslashreplace") for key, text in texts.items()
    }
    if isinstance(record, Views):
        return tf_example.encode(features | _encode_views(record, schema))
    return tf_example.encode(features | _encode_scene(record, schema))


def decode(stored: bytes, schema: Schema) -> Record:
    """Returns the record that `encode` stored. Its arrays are read-only views of `stored`."""
    features = tf_example.decode(stored)
    return _decode_views(features, schema) if schema.is_views else _decode_scene(features, schema)


def stored_arrays(schema: Schema) -> Arrays:
    """Returns every array that `encode` writes besides the record's name and group."""
    return _views_arrays(schema) if schema.is_views else _scene_arrays(schema)


def index_counts(record: Record) -> tuple[int, ...]:
    """Returns the record's entries in `Index`, from `frames` to `frame_pairs`."""
    if isinstance(record, Views):
        return 0, 0, 0, 0, 0, 0
    is_person = np.asarray(record.is_person, bool)
    people, objects, frame_pairs = (
        int(np.bincount(record.frame[chosen]).max(initial=0))
        for chosen in (is_person, ~is_person, record.pairs[:, 0])
    )
    return record.num_frames, len(record.frame), people, objects, len(record.pairs), frame_pairs


def true_classes(record: Record, schema: Schema) -> list[int]:
    """Returns the class of each of a record's labels, numbered across all label groups."""
    numbers, first = [], 0
    for key, group in schema.labels.items():
        if key in record.labels:
            classes = record.labels[key]
            if isinstance(record, Scene):
                classes = (
                    np.flatnonzero(classes) if group.level == "clip" else classes[classes >= 0]
                )
            numbers += np.add(classes, first).tolist()
        first += len(group.names)
    return numbers


def _scene_fields(schema: Schema) -> Arrays:
    """Returns the arrays that are stored just as the fields of `Scene` hold them."""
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
    return arrays | {
        key: (features, (width,)) for key, width in _feature_widths(schema).items() if width
    }


def _scene_arrays(schema: Schema) -> Arrays:
    arrays: Arrays = {"size": (_INTEGER, ()), "labels": (_FLAG, ()), "labelled": (_FLAG, ())}
    if len(schema.groups("clip")) < len(schema.labels):
        arrays["classes"] = _INTEGER, ()
    if schema.image_size:
        arrays |= {"images": (np.dtype(np.uint8), ()), "image_bytes": (_INTEGER, ())}
    return arrays | _scene_fields(schema)


def _feature_widths(schema: Schema) -> dict[str, int]:
    return {
        "box_features": schema.box_width,
        "frame_features": schema.frame_width,
        "pair_features": schema.pair_width,
    }


def _check_scene(name: str, scene: Scene, schema: Schema) -> None:
    frames, boxes = scene.num_frames, len(scene.frame)
    check_size(name, frames, boxes, schema)
    arrays = _scene_fields(schema)
    for key in _feature_widths(schema):
        if (getattr(scene, key) is None) == (key in arrays):
            has = "no " if key in arrays else ""
            raise UserError(f"{name}: The clip has {has}'{key}', unlike the rest of the dataset.")
    lengths = dict.fromkeys(_PER_FRAME, frames) | dict.fromkeys(_PER_PAIR, len(scene.pairs))
    for key, (dtype, rest) in arrays.items():
        array, shape = getattr(scene, key), (lengths.get(key, boxes), *rest)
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
    _check_scene_labels(name, scene, schema)


def _encode_scene(scene: Scene, schema: Schema) -> Features:
    """Returns a scene's features. Label groups lie end to end, in the schema's order."""
    clip_labels = [
        scene.labels.get(key, [0] * len(g.names)) for key, g in schema.groups("clip").items()
    ]
    features: Features = {
        "size": np.array(scene.size, np.int32).tobytes(),
        "labels": b"".join(np.asarray(label, np.bool_).tobytes() for label in clip_labels),
        "labelled": bytes(key in scene.labels for key in schema.labels),
    }
    if box_groups := [key for key, group in schema.labels.items() if group.level != "clip"]:
        known = [scene.labels[key] for key in box_groups if key in scene.labels]
        features["classes"] = b"".join(as_bytes(label, _INTEGER) for label in known)
    if schema.image_size:
        features["images"] = b"".join(scene.images)
        features["image_bytes"] = as_bytes([len(image) for image in scene.images], _INTEGER)
    for key, (dtype, _) in _scene_fields(schema).items():
        features[key] = as_bytes(getattr(scene, key), dtype)
    return features


def _decode_scene(features: dict[str, memoryview], schema: Schema) -> Scene:
    arrays: dict[str, Any] = {
        key: np.frombuffer(features[key], dtype).reshape(-1, *rest)
        for key, (dtype, rest) in _scene_fields(schema).items()
    }
    # Copies, so that keeping a clip's labels does not keep its features in memory.
    clip_labels: np.ndarray = np.frombuffer(features["labels"], np.bool_).copy()
    labels = {}
    classes = np.frombuffer(features.get("classes", b""), np.int32).copy()
    for (key, group), known in zip(schema.labels.items(), features["labelled"], strict=True):
        if group.level == "clip":
            label, clip_labels = clip_labels[: len(group.names)], clip_labels[len(group.names) :]
        else:
            count = len(arrays["frame" if group.level == "person" else "pairs"]) if known else 0
            label, classes = classes[:count], classes[count:]
        if known:
            labels[key] = label
    if schema.image_size:
        lengths = np.frombuffer(features["image_bytes"], np.int32)
        spans = zip(lengths.tolist(), lengths.cumsum().tolist(), strict=True)
        arrays["images"] = tuple(bytes(features["images"][end - n : end]) for n, end in spans)
    width, height = np.frombuffer(features["size"], np.int32).tolist()
    return Scene(size=(width, height), labels=labels, **arrays)


def _check_pairs(name: str, scene: Scene) -> None:
    pairs = scene.pairs
    if pairs.min() < 0 or pairs.max() >= len(scene.frame) or not scene.is_person[pairs].all():
        raise UserError(f"{name}: A pair names a box that is not a person of the clip.")
    first, second = scene.frame[pairs].T
    if (first != second).any() or (pairs[:, 0] == pairs[:, 1]).any() or _descends(first):
        raise UserError(f"{name}: Pairs must join two people of one frame, frame by frame.")


def _check_scene_labels(name: str, scene: Scene, schema: Schema) -> None:
    for key, label in scene.labels.items():
        group = schema.labels[key]
        classes = len(group.names)
        if group.level != "clip":
            count = len(scene.frame if group.level == "person" else scene.pairs)
            if label.shape != (count,) or ((label < -1) | (label >= classes)).any():
                raise UserError(f"{name}: Labels '{key}' must be {count} classes below {classes}.")
        elif label.shape != (classes,) or (label.astype(bool) != label).any():
            raise UserError(f"{name}: Labels '{key}' must be {classes} values of 0 or 1.")
        elif not group.multi and label.sum() != 1:
            raise UserError(f"{name}: Labels '{key}' need exactly one class, got {label.sum()}.")


def _descends(values: np.ndarray) -> bool:
    return bool((values[1:] < values[:-1]).any())


def _views_arrays(schema: Schema) -> Arrays:
    """Returns the arrays of a views record. They are numbered, as names may be in any script."""
    dtype = FEATURE_DTYPES[schema.feature_dtype]
    arrays: Arrays = {"labelled": (np.dtype(np.bool_), ())}
    arrays |= {f"labels{n}": (_INTEGER, ()) for n in range(len(schema.labels))}
    arrays |= {f"ids{n}": (_INTEGER, ()) for n in range(len(schema.ids))}
    return arrays | {f"view{n}": (dtype, (v.width,)) for n, v in enumerate(schema.views.values())}


def _check_views(name: str, record: Views, schema: Schema) -> None:
    for key, vectors in record.vectors.items():
        if key not in schema.views:
            raise unknown("view", key, schema.views, name)
        width, max_count = schema.views[key]
        if vectors.ndim != 2 or vectors.shape[1] != width or len(vectors) > max_count:
            raise UserError(
                f"{name}: '{key}' has shape {vectors.shape}, expected {max_count, width}."
            )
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


def _encode_views(record: Views, schema: Schema) -> Features:
    values = [
        [key in record.labels for key in schema.labels],
        *(record.labels.get(key, ()) for key in schema.labels),
        *(record.ids.get(key, ()) for key in schema.ids),
        *(record.vectors.get(key, ()) for key in schema.views),
    ]
    arrays = zip(_views_arrays(schema).items(), values, strict=True)
    return {key: as_bytes(value, dtype) for (key, (dtype, _)), value in arrays}


def _decode_views(features: dict[str, memoryview], schema: Schema) -> Views:
    dtype = FEATURE_DTYPES[schema.feature_dtype]
    return Views(
        vectors={
            key: np.frombuffer(value, dtype).reshape(-1, view.width)
            for n, (key, view) in enumerate(schema.views.items())
            if (value := features[f"view{n}"])
        },
        ids={
            key: np.frombuffer(value, _INTEGER)
            for n, key in enumerate(schema.ids)
            if (value := features[f"ids{n}"])
        },
        labels={
            key: np.frombuffer(features[f"labels{n}"], _INTEGER)
            for n, key in enumerate(schema.labels)
            if features["labelled"][n]
        },
    )


def _within(numbers: np.ndarray, count: int) -> bool:
    return all(0 <= number < count for number in numbers.tolist())
