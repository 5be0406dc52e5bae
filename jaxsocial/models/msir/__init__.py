"""MSIR: group activity from interactions between sub-groups of several sizes."""

import numpy as np

from jaxsocial.models.backbone import fine_tuning_stages, pretrained_groups
from jaxsocial.models.contract import LabelCounts, Model
from jaxsocial.models.msir.config import MSIRConfig
from jaxsocial.models.msir.network import network
from jaxsocial.models.msir.shown import explain


def _sampler(config: MSIRConfig, labels: LabelCounts) -> np.ndarray | None:
    """By the first label group, which is the clips' own where they have one."""
    counts = next(iter(labels.values()))
    return counts @ (1 / np.maximum(counts.sum(0), 1)) if config.balance else None


def _group_of(name: str) -> str:
    if name.startswith(("appearance", "geometry")):
        return "inputs"
    return name.partition("_")[0] if name.startswith(("teams_", "head_")) else name


MODEL = Model(
    MSIRConfig,
    network,
    groups=("backbone", "inputs", "teams", "individuals", "sub_groups", "head"),
    group_of=_group_of,
    levels=("clip", "person"),
    stages=lambda config: fine_tuning_stages(config.backbone),
    reads_features=lambda config: config.inputs != "geometry",
    sampler=_sampler,
    reads_pixels=lambda config: bool(config.backbone.name),
    pretrained=lambda config: pretrained_groups(backbone=config.backbone),
    explain=explain,
)
