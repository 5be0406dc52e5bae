"""The `model` section of an MSGRM config, and the windows that it asks for."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxsocial.config.fields import setting
from jaxsocial.errors import UserError
from jaxsocial.graph import person_object
from jaxsocial.graph.windows import Scale
from jaxsocial.layers.multi_scale import Propagation
from jaxsocial.layers.pooling import Pooling
from jaxsocial.models.fine_tuning import BackboneConfig


@dataclass(frozen=True)
class MSGRMConfig:
    name: str = "msgrm"
    width: int = setting(512, low=1, high=16_384)
    # What describes a box. Without appearance features in the dataset, geometry stands in.
    inputs: Literal["appearance", "geometry", "both", "none"] = "appearance"
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    changes: bool = False  # read how appearance changes within a clip, and not what it is
    feature_dropout: float = setting(0.0, low=0, high=0.99)
    lstm: bool = True

    graph: bool = True  # false: the same layers, but no node hears another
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


def sliding_scales(config: MSGRMConfig, frames: int) -> tuple[Scale, ...]:
    windows = config.windows or [math.ceil(frames / scale) for scale in config.scales]
    strides = config.strides or [math.ceil(window / config.overlap) for window in windows]
    if not windows or len(strides) != len(windows):
        raise UserError(
            f"Give at least one of model.scales, and one of model.strides for each window: got "
            f"windows {list(windows)} and strides {list(strides)}."
        )
    for window, stride in zip(windows, strides, strict=True):
        if stride > window:
            raise UserError(
                f"model.strides: {stride} is longer than its window of {window}, which would skip "
                f"frames. Use at most {window}."
            )
    return tuple(map(Scale, windows, strides))
