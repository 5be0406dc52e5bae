"""Scenes from the padded arrays of an .npz file."""

import itertools
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxsocial.data.records import FEATURE_DTYPES, Scene, Schema
from jaxsocial.data.store import codec
from jaxsocial.errors import UserError, unknown
from jaxsocial.sources.common.npz import Npz

# A clip's arrays. A file of many clips has an axis of clips in front.
AXES = {
    "box_features": ("frames", "slots", "box_width"),
    "boxes": ("frames", "slots", "4"),
    "frame_features": ("frames", "frame_width"),
    "mask": ("frames", "slots"),
    "frame_mask": ("frames",),
    "is_person": ("frames", "slots"),
    "category": ("frames", "slots"),
    "track": ("frames", "slots"),
    "score": ("frames", "slots"),
    "size": ("2",),
}
INPUTS = ("box_features", "boxes", "frame_features")
TEXTS = ("name", "split", "group")
LABELS = re.compile(r"(labels|classes)(?:_(.+))?")

_PER_SLOT = {"is_person": True, "category": 0, "track": -1, "score": 1.0}  # with their defaults
_FLAGS = ("mask", "frame_mask", "is_person")
_WHOLE_NUMBERS = ("category", "track", "size")
_NOMINAL_SIZE = (1000, 1000)
_LARGEST_FRACTION = 1.5  # a box may leave the frame a little


class PaddedClips:
    """A file of padded clips. Opening it checks the arrays' names and shapes."""

    def __init__(self, path: Path) -> None:
        self.path, self.npz = path, Npz(path)
        shapes = self.npz.shapes
        for key in shapes:
            if key not in (*AXES, *TEXTS) and not LABELS.fullmatch(key):
                raise unknown("array", key, [*AXES, *TEXTS, "labels", "classes"], str(path))
        self.inputs = [key for key in INPUTS if key in shapes]
        if not self.inputs:
            raise UserError(f"{path}: Expected at least one of the arrays {', '.join(INPUTS)}.")
        self.many = len(shapes[self.inputs[0]]) > len(AXES[self.inputs[0]])
        self.sizes = {"2": 2, "4": 4}
        for key in AXES:
            if key in shapes:
                self._check_array(key)
        if not len(self):
            raise UserError(f"{path} holds no clips.")
        frames, slots = self.sizes["frames"], self.sizes.setdefault("slots", 0)
        codec.check_size(str(path), frames, frames * slots, self.schema("float32"))

    def __len__(self) -> int:
        return self.sizes.get("clips", 1)

    def schema(self, dtype: str) -> Schema:
        """Returns the schema of the features, without labels."""
        return Schema({}, self.sizes.get("box_width", 0), self.sizes.get("frame_width", 0), dtype)

    def texts(self, key: str) -> list[str]:
        """Returns each clip's `name`, `split` or `group`, empty where the file has none."""
        if key not in self.npz.shapes:
            return [""] * len(self)
        if self.npz.shapes[key] not in ((), (len(self),)):
            shape = self.npz.shapes[key]
            raise UserError(f"{self.path}: '{key}' has shape {shape}, expected one value a clip.")
        return as_text(np.broadcast_to(self.npz.read(key), len(self)))

    def names(self) -> list[str]:
        """Returns each clip's name, which by default comes from the file's."""
        name = self.path.name
        return [
            n or (f"{name}[{i}]" if self.many else name) for i, n in enumerate(self.texts("name"))
        ]

    def scenes(self, dtype: str, only: Container[int] | None = None) -> Iterator[Scene]:
        """Yields unchecked scenes without labels or padding, of all clips or `only` of some."""
        columns = {key: self._each_clip(key) for key in AXES if key in self.npz.shapes}
        for clip, name in enumerate(self.names()):
            arrays = {key: next(rows) for key, rows in columns.items()}
            if only is None or clip in only:
                yield _scene(name, arrays, dtype)

    def _axes(self, key: str) -> tuple[str, ...]:
        """Returns an array's axes. One row of slots, or one size, may stand for all clips."""
        if key in (*_PER_SLOT, "size") and len(self.npz.shapes[key]) == 1:
            return AXES[key][-1:]
        return ("clips", *AXES[key]) if self.many else AXES[key]

    def _check_array(self, key: str) -> None:
        axes, shape, dtype = self._axes(key), self.npz.shapes[key], self.npz.dtypes[key]
        if dtype.kind not in "biuf" and dtype != FEATURE_DTYPES["bfloat16"]:
            raise UserError(f"{self.path}: '{key}' must hold numbers, not {dtype}.")
        known = [f"{a}={self.sizes[a]}" if a in self.sizes and not a.isdigit() else a for a in axes]
        sizes = dict(zip(axes, shape, strict=False)) | self.sizes
        if len(shape) != len(axes) or shape != tuple(sizes[axis] for axis in axes):
            raise UserError(
                f"{self.path}: '{key}' has shape {shape}, expected ({', '.join(known)})."
            )
        self.sizes = sizes

    def _each_clip(self, key: str) -> Iterator[np.ndarray]:
        if "clips" in self._axes(key):
            return self.npz.rows(key)
        return itertools.repeat(self.npz.read(key))


def as_text(values: np.ndarray) -> list[str]:
    """Returns names that were saved as text, bytes or numbers. NaN becomes an empty name."""
    if values.dtype.kind == "f":
        return ["" if np.isnan(value) else f"{value:.15g}" for value in values.ravel()]
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    return [" ".join(str(value).split()) for value in values.ravel().tolist()]


def _scene(name: str, arrays: dict[str, np.ndarray], dtype: str) -> Scene:
    first = next(key for key in INPUTS if key in arrays)
    frames = len(arrays[first])
    grid = (frames, 0 if first == "frame_features" else arrays[first].shape[1])
    if first == "frame_features":  # there are no boxes for the other arrays to describe
        arrays = {key: array for key, array in arrays.items() if "slots" not in AXES[key]}
    kept = _cast(name, "frame_mask", arrays.get("frame_mask", np.ones(frames, bool)))
    mask = np.broadcast_to(arrays.get("mask", True), grid)
    row, slot = np.nonzero(_cast(name, "mask", mask[kept]))
    filled = np.flatnonzero(kept)[row], slot
    per_box: dict[str, Any] = {
        key: _cast(name, key, np.broadcast_to(arrays.get(key, default), grid)[filled])
        for key, default in _PER_SLOT.items()
    }
    with np.errstate(over="ignore"):  # becomes infinity, which the store refuses
        features: dict[str, Any] = {
            key: arrays[key][rows].astype(FEATURE_DTYPES[dtype], copy=False)
            for key, rows in (("box_features", filled), ("frame_features", kept))
            if key in arrays and arrays[key].shape[-1]
        }
        whole_frame = np.tile(np.array([0, 0, 1, 1], np.float32), (len(row), 1))
        boxes = arrays["boxes"][filled].astype(np.float32) if "boxes" in arrays else whole_frame
    width, height = _cast(name, "size", arrays.get("size", np.array(_NOMINAL_SIZE))).tolist()
    if boxes.max(initial=0) <= _LARGEST_FRACTION:
        boxes *= np.array([width, height] * 2, np.float32)
    elif "size" not in arrays and np.isfinite(boxes).all():
        raise UserError(f"{name}: Boxes in pixels need the array 'size': (width, height).")
    return Scene(
        size=(width, height),
        source_frames=np.flatnonzero(kept).astype(np.int32),
        frame=row.astype(np.int32),
        boxes=boxes,
        **per_box,
        **features,
    )


def _cast(name: str, key: str, array: np.ndarray) -> np.ndarray:
    """Casts an array to its stored type, and refuses flags or integers that would change."""
    if key not in _FLAGS + _WHOLE_NUMBERS:
        return array.astype(np.float32)
    with np.errstate(invalid="ignore"):
        cast = array.astype(bool if key in _FLAGS else np.int32)
    if (cast != array).any():
        raise UserError(f"{name}: '{key}' must hold {'0 or 1' if key in _FLAGS else 'integers'}.")
    return cast
