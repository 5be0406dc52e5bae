"""The `model` section of an MSGRM config."""

from dataclasses import dataclass, field
from typing import Any, Literal

from jaxsocial.config.fields import setting
from jaxsocial.graph import person_object
from jaxsocial.layers.multi_scale import Propagation
from jaxsocial.layers.pooling import Pooling
from jaxsocial.models.fine_tuning import BackboneConfig


@dataclass(frozen=True)
class MSGRMConfig:
    """MSGRM's settings. docs/msgrm.md explains each."""

    name: str = "msgrm"
    width: int = setting(512, low=1, high=16_384)
    # What describes a box. Without appearance features in the dataset, geometry stands in.
    inputs: Literal["appearance", "geometry", "both", "none"] = "appearance"
    blind: bool = False  # a box's geometry says nothing of the other boxes
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    changes: bool = False  # read how appearance changes within a clip, and not what it is
    feature_dropout: float = setting(0.0, low=0, high=0.99)
    lstm: bool = True

    graph: bool = True  # false: the same layers, with no edges but self-loops
    links: person_object.LinkRule = "different"
    tau: float = setting(0.2, low=0, high=2, traced=True)
    reach: int = setting(1, low=1, high=16)
    builder: str = "person_object"  # or module:Class
    builder_args: dict[str, Any] = field(default_factory=dict)

    operator: str = "gcn"  # one of `OPERATORS`, or module:Class
    operator_args: dict[str, Any] = field(default_factory=dict)
    layers: int = setting(2, low=0, high=64)
    scales: tuple[int, ...] = setting((1, 2, 4), low=1)  # window = frames / scale, rounded up
    overlap: int = setting(1, low=1)  # stride = window / overlap, rounded up
    windows: tuple[int, ...] | None = setting(None, low=1)  # in frames, in place of `scales`
    strides: tuple[int, ...] | None = setting(None, low=1)  # in frames, in place of `overlap`
    propagation: Propagation = "band"  # of gcn

    attention: bool = True
    query: Literal["sequence", "frame"] = "sequence"
    gates: Literal["class", "one"] = "class"

    pooling: Pooling = "mean"
    lstm_in_head: bool = False
    dropout: float = setting(0.0, low=0, high=0.99, traced=True)
