"""The `data` section of a config."""

from dataclasses import dataclass
from typing import Literal

from jaxsocial.settings import naming, setting

MOST_FRAMES = 16_384  # times the frames of the longest clip, it must fit in 32 bits


@dataclass(frozen=True)
class DataConfig:
    fold: str | None = naming(per_run=True)  # the group to test on
    # The share of training groups to validate on, where the dataset has no validation split.
    validation: float = setting(0.1, low=0, high=0.9, traced=True)
    train_on_validation: bool = False  # once settings are chosen; the last checkpoint is tested
    labels: tuple[str, ...] | None = naming()  # label groups to learn; None: all
    # Frames a clip, and slots a frame. None: as in the dataset.
    frames: int | None = setting(None, low=1, high=MOST_FRAMES)
    people: int | None = setting(None, low=1, high=1000)
    objects: int | None = setting(None, low=0, high=1000)
    short_clips: Literal["mask", "resample"] = "mask"
    mirror: bool = False  # flip the boxes, frames and sided labels of half of the training clips
    # Each training clip is scaled and moved at random, but never so that a box leaves the frame.
    zoom: float = setting(0.0, low=0, high=3)  # by a factor of up to 1 + zoom, in or out
    shift: float = setting(0.0, low=0, high=1)  # by up to this share of the frame
    colour: float = setting(0.0, low=0, high=1)  # the most change of light, contrast, saturation
    placement: Literal["auto", "device", "sharded", "stream"] = "auto"
