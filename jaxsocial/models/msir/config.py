"""The `model` section of an MSIR config, and the numbers of its random streams."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from jaxsocial.config.fields import setting
from jaxsocial.models.fine_tuning import BackboneConfig

Cue = Literal["place", "count", "crowd", "sides", "neighbours", "motion"]


class Stream(IntEnum):
    """The random streams of a training step. Stored runs resume on these numbers."""

    NODE_DROPOUT = 0xA510_0000
    JITTER = 0xA510_0001
    SWAY = 0xA510_0002
    WARP = 0xA510_0003
    FRAMES = 0xA510_0004
    CUE_DROPOUT = 0xA510_0005
    GROUP_DROPOUT = 0xA510_0006
    PERSON_DROPOUT = 0xA510_0007


@dataclass(frozen=True)
class MSIRConfig:
    """MSIR's settings. The defaults are the paper's."""

    name: str = "msir"
    width: int = setting(1024, low=1, high=16_384)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    # What describes a person. Without features or a backbone, geometry stands in.
    inputs: Literal["appearance", "geometry", "both"] = "appearance"
    cues: tuple[Cue, ...] = ("place", "count", "crowd", "neighbours", "motion")  # of geometry
    spans: tuple[int, ...] = setting((4, 8), low=1, high=1024)  # frames each way, to measure motion

    scales: tuple[int, ...] = setting((2, 5), low=1, high=64)  # people in a sub-group
    division: Literal["features", "distance"] = "features"
    dilation: int = setting(1, low=1, high=16)
    position_width: int = setting(64, low=1, high=16_384)  # the hidden layer of the centre's MLP

    relations: Literal["both", "geometry", "similarity", "ones"] = "both"
    threshold: float = setting(0.5, low=0, high=1, traced=True)
    node_dropout: float = setting(0.1, low=0, high=0.99, traced=True)
    normalize: bool = True
    reach: float = setting(0.2, low=0, traced=True)  # of the individual graph, in frame widths

    dropout: float = setting(0.3, low=0, high=0.99, traced=True)
    action_weight: float = setting(0.3, low=0, traced=True)

    # Beyond the paper.
    operator: str = "gcn"  # of the individual graph: one of `OPERATORS`, or module:Class
    operator_args: dict[str, Any] = field(default_factory=dict)
    residual: bool = False  # a person's input feature is added to the two branches
    pool_first: bool = False  # the mean over partner sub-groups comes before the ReLU
    team_layers: int = setting(0, low=0, high=8)  # of messages from both halves of the people
    # Over people. soft: the log-sum-exp of their logits.
    pooling: Literal["max", "mean", "soft"] = "max"
    balance: bool = False  # training draws each class of the clips equally often
    train_frames: int | None = setting(None, low=1)  # random frames that a step reads; None: all
    mirror_average: bool = False  # outside training, average over a clip and its mirror image
    # Augmentation of the geometry. It does not move the regions that a backbone pools.
    jitter: float = setting(0.0, low=0, high=0.5, traced=True)  # each edge, in its box's sizes
    sway: float = setting(0.0, low=0, high=1, traced=True)  # each track, in its person's heights
    warp: float = setting(0.0, low=0, high=1, traced=True)  # the stretch and shear of a clip
    cue_dropout: float = setting(0.0, low=0, high=0.99, traced=True)
