"""The records that datasets hold, and the schema that describes them."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Float32, Int32, Shaped

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Scene:
    """A clip's frames of boxes, without padding. A photo is a scene of one frame.

    Boxes are listed frame by frame. Features are float32 or bfloat16.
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
    # One entry for each label group that is known for this clip.
    labels: dict[str, Bool[np.ndarray, " classes"]] = field(default_factory=dict)

    @property
    def num_frames(self) -> int:
        return len(self.source_frames)


@dataclass(frozen=True)
class LabelGroup:
    """A set of classes. `multi`: a clip has any number of them, and not exactly one."""

    names: tuple[str, ...]
    multi: bool


@dataclass(frozen=True)
class Schema:
    """What the records of a dataset share. A run keeps a copy, to read new input alike."""

    labels: dict[str, LabelGroup]
    box_width: int  # 0: no such features
    frame_width: int
    feature_dtype: str  # float32 or bfloat16
    extraction: dict[str, Any] | None = None  # None: the records did not come from pixels

    def to_json(self) -> dict[str, Any]:
        # A list keeps the groups' order under any JSON writer.
        groups = [{"group": name, **asdict(group)} for name, group in self.labels.items()]
        return {**asdict(self), "labels": groups}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        labels = {g["group"]: LabelGroup(tuple(g["names"]), g["multi"]) for g in stored["labels"]}
        return cls(**{**stored, "labels": labels})


@dataclass(frozen=True)
class Index:
    """A row for each record of a dataset: enough to split and size it without reading records."""

    name: Shaped[np.ndarray, " records"]  # text, such as the video's path
    split: Shaped[np.ndarray, " records"]  # one of SPLITS
    group: Shaped[np.ndarray, " records"]  # text; empty where the source gave none
    frames: Int32[np.ndarray, " records"]
    boxes: Int32[np.ndarray, " records"]
    people: Int32[np.ndarray, " records"]  # the most in one frame
    objects: Int32[np.ndarray, " records"]  # the most in one frame
