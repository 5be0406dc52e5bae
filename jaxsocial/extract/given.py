"""Builds and edits scenes whose boxes do not come from the detector. It does not import JAX."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int32
from numpy.typing import ArrayLike

from jaxsocial.core.boxes import union_box
from jaxsocial.data.records import Scene
from jaxsocial.errors import UserError
from jaxsocial.extract.config import MAX_BOXES
from jaxsocial.extract.decode import Clip
from jaxsocial.extract.sampling import Size

PERSON = 1  # COCO's number, which the default detector gives too
BOX_COLUMNS = ("frame", "boxes", "is_person", "category", "track", "score")
_ASPECT_TOLERANCE = 1.05


class Boxed(NamedTuple):
    """A clip with all the boxes of its video, which stand in for the detector's."""

    clip: Clip
    boxes: Scene  # its `source_frames` are those that have boxes


def given_scene(
    size: Size,
    source_frames: ArrayLike,
    frame: ArrayLike,
    boxes: ArrayLike,
    *,
    track: ArrayLike | None = None,
    is_person: ArrayLike | None = None,
    category: ArrayLike | None = None,
    score: ArrayLike | None = None,
    pairs: ArrayLike | None = None,
    labels: dict[str, np.ndarray] | None = None,
) -> Scene:
    """Returns a `Scene` of these fields, converted to its types.

    By default the boxes are untracked people. A `size` of (0, 0) stands for that of the picture.
    """
    frame = np.asarray(frame, np.int32)

    def column(values: ArrayLike | None, default: ArrayLike, dtype: type) -> np.ndarray:
        return np.full(len(frame), default, dtype) if values is None else np.asarray(values, dtype)

    is_person = column(is_person, True, bool)
    return Scene(
        size=(int(size[0]), int(size[1])),
        source_frames=np.asarray(source_frames, np.int32),
        frame=frame,
        boxes=np.asarray(boxes, np.float32).reshape(-1, 4),
        is_person=is_person,
        category=column(category, np.where(is_person, PERSON, 0), np.int32),
        track=column(track, -1, np.int32),
        score=column(score, 1, np.float32),
        labels=labels or {},
        pairs=np.asarray(() if pairs is None else pairs, np.int32).reshape(-1, 2),
    )


def at_frames(scene: Scene, numbers: Int32[np.ndarray, " frames"]) -> Scene:
    """Returns the boxes of these source frames, without labels or pairs.

    A frame may be named twice, or have no boxes.
    """
    bounds = (np.searchsorted(scene.source_frames, numbers, side) for side in ("left", "right"))
    starts, stops = (np.searchsorted(scene.frame, bound.astype(np.int32)) for bound in bounds)
    rows = np.concatenate([np.arange(*span) for span in zip(starts, stops, strict=True)])
    columns = {key: getattr(scene, key)[rows] for key in BOX_COLUMNS}
    columns["frame"] = np.repeat(np.arange(len(numbers), dtype=np.int32), stops - starts)
    return Scene(scene.size, numbers, **columns)


def check_shape(where: object, stated: Size, shown: Size) -> None:
    """Refuses a picture that was turned or cropped since its boxes were drawn. Scaling is fine."""
    ratio = stated[0] * shown[1] / (stated[1] * shown[0]) if min(stated) else 1
    if max(ratio, 1 / ratio) > _ASPECT_TOLERANCE:
        raise UserError(
            f"{where} is shown at {shown[0]}x{shown[1]}, but its boxes were drawn on "
            f"{stated[0]}x{stated[1]}. Give the picture that they were drawn on."
        )


def shown_at(where: object, scene: Scene, size: Size) -> Scene:
    """Returns the scene with its boxes scaled to a picture of `size`."""
    check_shape(where, scene.size, size)
    scale = np.divide(size, scene.size) if min(scene.size) else (1, 1)
    return replace(scene, size=size, boxes=scene.boxes * np.tile(scale, 2).astype(np.float32))


def with_objects(scene: Scene, other: Scene, rows: np.ndarray) -> Scene:
    """Returns the scene with the boxes `rows` of `other` added, as untracked objects."""
    added = {key: getattr(other, key)[rows] for key in BOX_COLUMNS}
    added |= {"is_person": np.zeros(len(rows), bool), "track": np.full(len(rows), -1, np.int32)}
    order = np.argsort(np.concatenate([scene.frame, added["frame"]]), kind="stable")
    columns: dict[str, Any] = {
        key: np.concatenate([getattr(scene, key), added[key]])[order] for key in BOX_COLUMNS
    }
    return replace(scene, pairs=np.argsort(order).astype(np.int32)[scene.pairs], **columns)


def with_all_pairs(where: object, scene: Scene) -> Scene:
    """Returns the scene with a pair for every two people of a frame."""
    people = np.flatnonzero(scene.is_person)
    frames = np.split(people, np.flatnonzero(np.diff(scene.frame[people])) + 1)
    if (largest := max(map(len, frames))) > MAX_BOXES:
        raise UserError(
            f"{where}: {largest} people in a frame are too many to pair. Give {MAX_BOXES}."
        )
    pairs = [rows[np.transpose(np.triu_indices(len(rows), 1))] for rows in frames]
    return replace(scene, pairs=np.concatenate(pairs).astype(np.int32))


def unions(scene: Scene) -> Float32[np.ndarray, "pairs 4"]:
    """Returns the smallest box around the two people of each pair."""
    return union_box(scene.boxes[scene.pairs[:, 0]], scene.boxes[scene.pairs[:, 1]])
