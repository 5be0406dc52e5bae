"""Dual-Glance: the social relation of two people in a photo, from the pair and its context."""

from typing import Any

from jaxsocial.data.layout import Layout
from jaxsocial.graph.target import Target
from jaxsocial.models.backbone import pretrained_groups
from jaxsocial.models.contract import Model
from jaxsocial.models.dual_glance import results, sampling
from jaxsocial.models.dual_glance.config import (
    FIRST_GROUPS,
    SECOND_GROUPS,
    DualGlanceConfig,
    backbones,
    check,
    stages,
)
from jaxsocial.models.dual_glance.inputs import first_parts
from jaxsocial.models.dual_glance.network import DualGlance


def _network(
    config: DualGlanceConfig, layout: Layout, target: Target, sources: Any = None
) -> DualGlance:
    check(config)
    return DualGlance(config, layout, target, first_parts(config, layout))


MODEL = Model(
    DualGlanceConfig,
    _network,
    groups=FIRST_GROUPS + SECOND_GROUPS,
    levels=("pair",),
    stages=stages,
    fit=lambda config, layout, labels, records: sampling.class_weights(config, labels),
    sampler=sampling.image_weights,
    reads_pixels=lambda config: bool(backbones(config)),
    pretrained=lambda config: pretrained_groups(**backbones(config)),
    metrics=results.metrics,
    explain=results.explain,
)
