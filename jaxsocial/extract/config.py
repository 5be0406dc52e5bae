"""The settings that decide what extraction computes, and the recipes that preset them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxsocial.config.fields import apply, setting
from jaxsocial.errors import UserError

MAX_FRAMES = 4096
MAX_BOXES = 100  # of each kind in a frame: DETR has no more candidates
# Stored only where they are set, so that datasets without them keep their fingerprints.
_OPTIONAL = (
    "tracked",
    "offsets",
    "context",
    "pairs",
    "keep_frames",
    "image_size",
    "fps",
    "sample_rate",
)


@dataclasses.dataclass(frozen=True)
class ExtractionConfig:
    """The settings of an `Extractor`. Make one with `extraction_config`.

    Networks are named by their name on the hub, or by the path of local safetensors.
    """

    recipe: Literal["fast", "pose", "paper"] = "fast"  # the defaults of the other fields
    frames: int = setting(32, low=1, high=MAX_FRAMES)
    # Frames this far apart, about the clip's middle. None: `frames`, spread over the clip.
    offsets: tuple[int, ...] | None = setting(None, low=-(10**6), high=10**6)
    # The frame rate of input that states none: a folder of frames, or boxes without their video.
    fps: float | None = setting(None, low=0.001, high=10_000)
    # Every clip is sampled as if filmed at this rate, in whose frames `offsets` count too.
    # `prepare` sets it to its clips' usual rate. None: each clip's own frames are counted.
    sample_rate: float | None = None
    people: int = setting(3, low=1, high=MAX_BOXES)
    objects: int = setting(5, low=0, high=MAX_BOXES)
    context: int = setting(0, low=0, high=MAX_BOXES)  # proposals of any confidence, as objects
    pairs: bool = False  # list every two people of a frame, and describe the box around them
    tracked: bool = True  # false: the annotated people had no tracks, so a model is shown none
    threshold: float = setting(0.7, low=0, high=1)
    pixels: bool = True  # false: no features
    keep_frames: bool = False  # as JPEG, for training through a backbone
    image_size: tuple[int, ...] = setting((384, 256), low=32, high=4096)  # their width and height
    detector: str = "facebook/detr-resnet-50"
    backbone: str = "timm/resnet50.a1_in1k"
    box_backbone: str | None = None  # None: pool boxes from the one pass of `backbone`
    stage: int | None = setting(None, low=1, high=4)  # of a ResNet `backbone`; None: its last
    bands: int = setting(1, low=1, high=8)  # a box is pooled in this many, from top to bottom
    # A frame is scaled to the area of a square with this side.
    detector_size: int = setting(480, low=32, high=1536)
    backbone_size: int = setting(256, low=32, high=1536)
    crop_size: int = setting(224, low=32, high=512)  # what `box_backbone` sees

    @property
    def frame_size(self) -> int:
        """The size that frames are decoded to: the largest that a network needs."""
        return max(self.detector_size, self.backbone_size if self.pixels else 0)

    @property
    def reads_images(self) -> bool:
        """Whether clips whose boxes are given still need their pixels."""
        return self.pixels or self.keep_frames

    @property
    def kept_size(self) -> tuple[int, int] | None:
        """The width and height of the frames that are stored, or None if none are."""
        return (self.image_size[0], self.image_size[1]) if self.keep_frames else None

    def to_json(self) -> dict[str, Any]:
        """Returns the settings as a dataset's schema stores them."""
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in vars(self).items()
            if key not in _OPTIONAL or value != getattr(ExtractionConfig, key)
        }


RECIPES = {
    "fast": ExtractionConfig(),
    # Limbs show in the middle of a ResNet, and an arm and a leg fall in different bands.
    "pose": ExtractionConfig(recipe="pose", stage=3, bands=2, backbone_size=352),
    "paper": ExtractionConfig(
        recipe="paper",
        frames=128,
        backbone="timm/resnet101.a1_in1k",
        box_backbone="timm/vgg16.tv_in1k",
        backbone_size=224,
    ),
}


def extraction_config(values: Mapping[str, Any]) -> ExtractionConfig:
    """Returns the recipe that `values` names, with its other keys applied and checked.

    The paths of local weights are made absolute.
    """
    config = apply(RECIPES[apply(ExtractionConfig(), values).recipe], values)
    for key in ("detector", "backbone", "box_backbone"):
        name = getattr(config, key)
        if name == "":
            raise UserError(f"'{key}' is empty. Give a hub name or a path to safetensors.")
        if name and (path := Path(name).expanduser()).exists():
            config = apply(config, {key: path.absolute()})
    if config.box_backbone and config.bands > 1:
        raise UserError(
            "'bands' divide boxes pooled from 'backbone'. With 'box_backbone', set bands=1."
        )
    if len(config.image_size) != 2:
        raise UserError("'image_size' must be a width and a height, as in image_size=384,256.")
    if config.offsets:
        offsets = tuple(sorted(config.offsets))
        config = apply(config, {"offsets": offsets, "frames": len(offsets)})
    if not config.keep_frames:
        config = dataclasses.replace(config, image_size=ExtractionConfig.image_size)
    return config
