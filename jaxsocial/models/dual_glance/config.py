"""Dual-Glance's settings, and what follows from them alone."""

from dataclasses import dataclass, field
from typing import Literal

from jaxsocial.config.fields import setting
from jaxsocial.errors import UserError
from jaxsocial.models.fine_tuning import BackboneConfig

Part = Literal["people", "boxes", "union", "image", "scene"]
PAPER_PARTS: tuple[Part, ...] = ("people", "boxes", "union")
# The group whose network sees each part, where the model reads pixels.
BACKBONES = {
    "people": "person_backbone",
    "union": "union_backbone",
    "image": "union_backbone",
    "scene": "scene_backbone",
    "regions": "context_backbone",
}
FIRST_GROUPS = ("first", "person_backbone", "union_backbone", "scene_backbone")
SECOND_GROUPS = ("second", "regions", "context_backbone")


@dataclass(frozen=True)
class DualGlanceConfig:
    """The `model` section of a Dual-Glance config."""

    name: str = "dual_glance"

    first_glance: bool = True
    parts: tuple[Part, ...] | None = None  # what it sees; None: the paper's, if available
    box_width: int = setting(256, low=1, high=16_384)
    width: int = setting(512, low=1, high=16_384)  # of v_top and the regions
    layers: int = setting(1, low=1, high=16)  # that lead to v_top

    second_glance: bool = True
    tau: float = setting(0.7, low=0, high=1, traced=True)  # a context region's IoU is below it
    attention: bool = True
    # Beyond the paper: the relative geometry of the two people, and of each region to both.
    relative: bool = False

    person_backbone: BackboneConfig = field(default_factory=BackboneConfig)
    union_backbone: BackboneConfig = field(default_factory=BackboneConfig)
    scene_backbone: BackboneConfig = field(default_factory=BackboneConfig)
    context_backbone: BackboneConfig = field(default_factory=BackboneConfig)

    first_share: float = setting(0.5, low=0, high=0.99)  # of the steps; 0: both train as one
    pairs: int = setting(1, low=1, high=1024)  # drawn from each training image
    balance: float = setting(1.0, low=0, high=1)  # a pair's weight is its class's count ** -this
    dropout: float = setting(0.0, low=0, high=0.99, traced=True)


def backbones(config: DualGlanceConfig) -> dict[str, BackboneConfig]:
    """Returns the backbones that are in use, by parameter group."""
    parts: list[str] = list(config.parts or PAPER_PARTS) if config.first_glance else []
    if config.second_glance:
        parts.append("regions")
    groups = (BACKBONES[part] for part in parts if part in BACKBONES)
    return {group: getattr(config, group) for group in groups if getattr(config, group).name}


def is_staged(config: DualGlanceConfig) -> bool:
    """Returns whether the two glances train one after the other."""
    return config.first_glance and config.second_glance and config.first_share > 0


def check(config: DualGlanceConfig) -> None:
    """Raises `UserError` for settings that cannot work on any dataset."""
    if not (config.first_glance or config.second_glance):
        raise UserError("Set model.first_glance or model.second_glance to true.")
    scene = config.scene_backbone
    if (
        config.first_glance
        and "scene" in (config.parts or ())
        and not (scene.name and scene.weights)
    ):
        raise UserError(
            "The part 'scene' needs your own weights of a network trained on places. Give "
            "model.scene_backbone.name and model.scene_backbone.weights=FILE."
        )
