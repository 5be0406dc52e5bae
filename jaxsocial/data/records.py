"""The records that datasets hold, and the schema that describes them."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Bool, Float32, Int32, Shaped

SPLITS = ("train", "validation", "test")
LABEL_VECTORS = "label_vectors.{}"  # a label group's table of word vectors, a row a class
Level = Literal["clip", "person", "pair"]  # what a label is said of; a views record is a clip


@dataclass(frozen=True)
class Scene:
    """A clip's frames of boxes, without padding. A photo is a scene of one frame.

    Boxes and pairs are listed frame by frame. Features are float32 or bfloat16.
    """

    size: tuple[int, int]  # width and height as shown, in pixels
    source_frames: Int32[np.ndarray, " frames"]  # where each frame lies in the source video
    frame: Int32[np.ndarray, " boxes"]  # 0 .. frames - 1, ascending
    boxes: Float32[np.ndarray, "boxes 4"]  # x1, y1, x2, y2 in pixels
    is_person: Bool[np.ndarray, " boxes"]
    category: Int32[np.ndarray, " boxes"]
    track: Int32[np.ndarray, " boxes"]  # -1: not tracked
    score: Float32[np.ndarray, " boxes"]
    box_features: Shaped[np.ndarray, "boxes box_width"] | None = None
    frame_features: Shaped[np.ndarray, "frames frame_width"] | None = None
    # An entry for each label group that is known here. A clip's is true or false for each class.
    # That of people or pairs is the class of each box or pair, or -1.
    labels: dict[str, Shaped[np.ndarray, " classes_boxes_or_pairs"]] = field(default_factory=dict)
    # Two people of one frame, by their place in `boxes`.
    pairs: Int32[np.ndarray, "pairs 2"] = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    pair_features: Shaped[np.ndarray, "pairs pair_width"] | None = None
    images: tuple[bytes, ...] = ()  # a JPEG of each frame, stretched to the schema's `image_size`
    # How long a stretch of its source it covers; 0 if unknown. A dataset keeps it in its index.
    seconds: float = 0.0

    @property
    def num_frames(self) -> int:
        return len(self.source_frames)


@dataclass(frozen=True)
class Views:
    """Named vectors and lists of ids. Whatever a sample lacks has no entry."""

    vectors: dict[str, Shaped[np.ndarray, "count width"]] = field(default_factory=dict)
    ids: dict[str, Int32[np.ndarray, " count"]] = field(default_factory=dict)
    labels: dict[str, Int32[np.ndarray, " true"]] = field(default_factory=dict)  # class numbers


Record = Scene | Views


class View(NamedTuple):
    width: int
    most: int = 1  # vectors in a record, such as one for each of a video's key frames


@dataclass(frozen=True)
class LabelGroup:
    """A set of classes. `multi`: a clip has any number of them, and not exactly one."""

    names: tuple[str, ...]
    multi: bool
    level: Level = "clip"
    mirrored: tuple[str, ...] = ()  # what each class is in a mirror; empty: itself


@dataclass(frozen=True)
class Schema:
    """What the records of a dataset share. A run keeps a copy, to read new input alike."""

    labels: dict[str, LabelGroup]
    box_width: int  # 0: no such features
    frame_width: int
    feature_dtype: str  # float32 or bfloat16
    extraction: dict[str, Any] | None = None  # how new input becomes a record; None: it cannot
    pair_width: int = 0
    image_size: tuple[int, int] | None = None  # width and height; None: no encoded frames
    sized: bool = True  # false: the source gave no sizes, and a scene's is its boxes' extent
    views: dict[str, View] = field(default_factory=dict)
    # The most ids in each list of a record. They are rows of the table of that name.
    ids: dict[str, int] = field(default_factory=dict)
    # Arrays of numbers or text that all records share. They are stored beside the JSON.
    tables: dict[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_views(self) -> bool:
        return bool(self.views or self.ids)

    def groups(self, level: Level) -> dict[str, LabelGroup]:
        return {name: group for name, group in self.labels.items() if group.level == level}

    def to_json(self) -> dict[str, Any]:
        # Lists keep their order under any JSON writer.
        groups = [{"group": name, **_given(group)} for name, group in self.labels.items()]
        stored = _given(self) | {"labels": groups, "extraction": self.extraction}
        return stored | ({"views": list(self.views.items())} if self.views else {})

    @classmethod
    def from_json(
        cls, stored: dict[str, Any], tables: dict[str, np.ndarray] | None = None
    ) -> "Schema":
        labels = {
            g["group"]: LabelGroup(
                tuple(g["names"]), g["multi"], g.get("level", "clip"), tuple(g.get("mirrored", ()))
            )
            for g in stored["labels"]
        }
        views = {name: View(*view) for name, view in stored.get("views", ())}
        size = tuple(stored.get("image_size", ())) or None
        typed: dict[str, Any] = {"labels": labels, "views": views, "image_size": size}
        return cls(**stored | typed, tables=tables or {})


def _given(value: Any) -> dict[str, Any]:
    """The fields that are not at their default, so that a new field leaves fingerprints alone."""
    return {
        f.name: own
        for f in fields(value)
        if f.compare
        and (own := getattr(value, f.name))
        != (f.default if f.default_factory is MISSING else f.default_factory())
    }


@dataclass(frozen=True)
class Index:
    """A row for each record of a dataset: enough to split and size it without reading records."""

    name: Shaped[np.ndarray, " records"]  # text, such as the video's path
    split: Shaped[np.ndarray, " records"]  # one of SPLITS
    group: Shaped[np.ndarray, " records"]  # text; empty where the source gave none
    # All zero for views.
    frames: Int32[np.ndarray, " records"]
    boxes: Int32[np.ndarray, " records"]
    people: Int32[np.ndarray, " records"]  # the most in one frame
    objects: Int32[np.ndarray, " records"]  # the most in one frame
    pairs: Int32[np.ndarray, " records"]
    frame_pairs: Int32[np.ndarray, " records"]  # the most in one frame
    seconds: Float32[np.ndarray, " records"]  # 0 where unknown


FEATURE_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
Arrays = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]  # type, and shape past the first axis
Features = dict[str, bytes | memoryview]  # of a tf.train.Example

_BFLOAT16_INFINITY = 0x7F80


def as_bytes(values: Any, dtype: Any) -> memoryview:
    return np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data


def is_finite(array: np.ndarray) -> bool:
    if array.dtype != FEATURE_DTYPES["bfloat16"]:
        return bool(np.isfinite(array).all())
    # NumPy has no vector code for bfloat16. As integers, the largest values of each sign tell.
    positive, negative = array.view(np.int16).max(initial=0), array.view(np.uint16).max(initial=0)
    return bool(positive < _BFLOAT16_INFINITY and negative < 0x8000 | _BFLOAT16_INFINITY)
