"""The records that datasets hold, and the schema that describes them."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import ml_dtypes
import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int32, Shaped
from numpy.typing import ArrayLike, DTypeLike

SPLITS = ("train", "validation", "test")
LABEL_VECTORS = "label_vectors.{}"  # a label group's table of word vectors, a row a class
Level = Literal["clip", "person", "pair"]  # what is labelled; a views record counts as a clip


@dataclass(frozen=True)
class Scene:
    """A clip as frames of boxes, without padding. A photo is a scene of one frame.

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
    # An entry for each label group that is known here. A clip's label is a flag for each class.
    # A label of people or pairs is the class number of each box or pair, or -1.
    labels: dict[str, Shaped[np.ndarray, " _"]] = field(default_factory=dict)
    # Two people of one frame, by their index in `boxes`.
    pairs: Int32[np.ndarray, "pairs 2"] = field(default_factory=lambda: np.zeros((0, 2), np.int32))
    pair_features: Shaped[np.ndarray, "pairs pair_width"] | None = None
    images: tuple[bytes, ...] = ()  # a JPEG of each frame, stretched to the schema's `image_size`
    # The clip's length; 0 if unknown. A dataset keeps it in its index, and not in the record.
    seconds: float = 0.0

    @property
    def num_frames(self) -> int:
        """The number of frames, including those without boxes."""
        return len(self.source_frames)


@dataclass(frozen=True)
class Views:
    """A sample as named vectors and lists of ids. Whatever it lacks has no entry.

    Attributes:
        vectors: for each view, a `[count, width]` array.
        ids: for each list, rows of the schema's table of that name.
        labels: for each label group, the numbers of the true classes.
    """

    vectors: dict[str, Shaped[np.ndarray, "_ _"]] = field(default_factory=dict)
    ids: dict[str, Int[np.ndarray, " _"]] = field(default_factory=dict)
    labels: dict[str, Int[np.ndarray, " _"]] = field(default_factory=dict)


Record = Scene | Views


class View(NamedTuple):
    """The shape of one view in a `Views` record."""

    width: int
    most: int = 1  # the maximum number of vectors in a record, such as one for each key frame


@dataclass(frozen=True)
class LabelGroup:
    """A set of classes. With `multi`, a clip has any number of them, and otherwise exactly one."""

    names: tuple[str, ...]
    multi: bool
    level: Level = "clip"
    mirrored: tuple[str, ...] = ()  # what each class is in a mirror; empty: itself


@dataclass(frozen=True)
class Schema:
    """A description of what all records of a dataset share: labels, widths and types.

    A run keeps a copy, so that it reads new input in the same way.
    """

    labels: dict[str, LabelGroup]
    box_width: int  # 0: no such features
    frame_width: int
    feature_dtype: str  # float32 or bfloat16
    extraction: dict[str, Any] | None = None  # how new input becomes a record; None: it cannot
    pair_width: int = 0
    image_size: tuple[int, int] | None = None  # width and height; None: no encoded frames
    sized: bool = True  # false: the source gave no sizes, and a scene's is its boxes' extent
    views: dict[str, View] = field(default_factory=dict)
    # The maximum length of each list of ids in a record. Ids are rows of the table of that name.
    ids: dict[str, int] = field(default_factory=dict)
    # Arrays of numbers or text that all records share. They are stored beside the JSON.
    tables: dict[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_views(self) -> bool:
        """Whether the records are `Views`. Otherwise they are `Scene`s."""
        return bool(self.views or self.ids)

    def groups(self, level: Level) -> dict[str, LabelGroup]:
        """Returns the label groups that label each clip, each person or each pair."""
        return {name: group for name, group in self.labels.items() if group.level == level}

    def to_json(self) -> dict[str, Any]:
        """Returns the schema in JSON's types, without its `tables`."""
        # Lists keep their order under any JSON writer.
        groups = [
            {"group": name, **_non_default_fields(group)} for name, group in self.labels.items()
        ]
        stored = _non_default_fields(self) | {"labels": groups, "extraction": self.extraction}
        if self.views:
            stored["views"] = list(self.views.items())
        return stored

    @classmethod
    def from_json(
        cls, stored: dict[str, Any], tables: dict[str, np.ndarray] | None = None
    ) -> "Schema":
        """Returns the schema that `to_json` described, with the `tables` stored beside it."""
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


def _non_default_fields(value: Schema | LabelGroup) -> dict[str, Any]:
    """Returns the fields that differ from their defaults, so a new field changes no fingerprint."""
    changed = {}
    for attribute in fields(value):
        factory = attribute.default_factory
        default = attribute.default if factory is MISSING else factory()
        if attribute.compare and getattr(value, attribute.name) != default:
            changed[attribute.name] = getattr(value, attribute.name)
    return changed


@runtime_checkable
class Records(Protocol):
    """A sequence of records with one schema: a `Dataset`, or new inputs to predict on."""

    schema: Schema

    def __getitem__(self, row: int) -> Record: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Index:
    """A table with a row for each record, to split and size a dataset without reading it."""

    name: Shaped[np.ndarray, " records"]  # text, such as the video's path
    split: Shaped[np.ndarray, " records"]  # one of SPLITS
    group: Shaped[np.ndarray, " records"]  # text; empty where the source gave none
    # All zero for views.
    frames: Int32[np.ndarray, " records"]
    boxes: Int32[np.ndarray, " records"]
    people: Int32[np.ndarray, " records"]  # the maximum in one frame
    objects: Int32[np.ndarray, " records"]  # the maximum in one frame
    pairs: Int32[np.ndarray, " records"]
    frame_pairs: Int32[np.ndarray, " records"]  # the maximum in one frame
    seconds: Float32[np.ndarray, " records"]  # 0 where unknown


FEATURE_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}

_BFLOAT16_INFINITY = 0x7F80


def as_bytes(values: ArrayLike, dtype: DTypeLike) -> memoryview:
    """Returns the raw bytes of `values` as `dtype`, without a copy where possible."""
    return np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data


def is_finite(array: np.ndarray) -> bool:
    """Returns whether an array holds neither NaN nor infinity."""
    if array.dtype != FEATURE_DTYPES["bfloat16"]:
        return bool(np.isfinite(array).all())
    # NumPy has no vector code for bfloat16. As integers, the largest values of each sign tell.
    positive, negative = array.view(np.int16).max(initial=0), array.view(np.uint16).max(initial=0)
    return bool(positive < _BFLOAT16_INFINITY and negative < 0x8000 | _BFLOAT16_INFINITY)


def extent(boxes: Float[np.ndarray, "boxes 4"]) -> tuple[int, int]:
    """Returns the width and height of the smallest picture that holds the boxes."""
    corners = boxes[:, 2:]
    width, height = np.ceil(corners.max(0, where=np.isfinite(corners), initial=1)).tolist()
    return int(width), int(height)


def rank_within_group(groups: Int[np.ndarray, " items"]) -> Int[np.ndarray, " items"]:
    """Returns each item's position among the items of its group. `groups` must be sorted.

    For the frames `[0, 0, 2, 2, 2]` of five boxes, it returns their slots `[0, 1, 0, 1, 2]`.
    """
    return np.arange(len(groups)) - np.searchsorted(groups, groups)
